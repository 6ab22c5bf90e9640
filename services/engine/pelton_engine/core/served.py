"""Which weights and adapters an engine has, and the commands that change that."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, NamedTuple

from pelton_engine.core.checker import InvalidRequest
from pelton_engine.core.request import Request

MAX_NAME_LENGTH = 256


class UnknownAdapter(InvalidRequest):
    pass


class NoLoraSlot(InvalidRequest):
    """As many adapters are loaded as there is memory for."""


class Adapter(NamedTuple):
    folder: str
    rank: int
    digest: str  # of all that decides its results
    lora_slot: int  # in the runner's memory


@dataclass(frozen=True, slots=True)
class Served:
    checkpoint: str = ""  # a digest of the weights and settings, the same in every release
    build: str = ""  # whatever else decides the bits
    version: int = 0
    weight_dir: str = ""  # that the last update came from
    # The one with an empty name was given as the model, and serves requests that name none.
    adapters: Mapping[str, Adapter] = field(default_factory=dict)
    lora_slots: int = 0
    max_rank: int = 0

    def bind(self, request: Request, name: str = "") -> Request:
        """Gives a request its adapter, and a salt under which it finds only pages that suit it."""
        if name or name in self.adapters:
            _, _, digest, lora_slot = self.adapter(name)
            request = replace(request, adapter=lora_slot)
        else:
            digest = ""
        return replace(request, cache_salt=f"{digest} {request.cache_salt}")

    def fingerprint_with(self, name: str = "") -> str:
        """Of all that decides the results of a request with this adapter."""
        digest = self.adapters[name].digest if name in self.adapters else ""
        return "fp_" + sha256(f"{self.checkpoint} {self.build} {digest}".encode()).hexdigest()[:16]

    def adapter(self, name: str) -> Adapter:
        if name not in self.adapters:
            loaded = ", ".join(repr(each) for each in self.adapters if each) or "none"
            raise UnknownAdapter(f"there is no adapter {name!r:.300}; loaded: {loaded}")
        return self.adapters[name]

    def lora_slot_for(self, name: str, replaces: bool, busy: Collection[int] = ()) -> int:
        """Where to load an adapter. It is a `busy` slot, or the name's own, only if it must be."""
        if not self.lora_slots:
            raise NoLoraSlot("the engine has no memory for adapters: start it with --max-loras N")
        check_name(name)
        if name in self.adapters and not replaces:
            raise InvalidRequest(f"an adapter {name!r} is already loaded; unload or replace it")
        holders = {adapter.lora_slot: holder for holder, adapter in self.adapters.items()}
        lora_slots = [
            lora_slot
            for lora_slot in range(self.lora_slots)
            if holders.get(lora_slot, name) == name
        ]
        if not lora_slots:
            raise NoLoraSlot(
                f"{self.lora_slots} adapters are loaded, which is the limit (--max-loras); "
                "unload one"
            )
        return min(lora_slots, key=lambda lora_slot: lora_slot in busy or lora_slot in holders)


def check_name(name: str) -> None:
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise InvalidRequest(
            f"an adapter's name is {name!r:.300}, but must be 1 to {MAX_NAME_LENGTH} printable "
            "characters"
        )


@dataclass(frozen=True, slots=True)
class UpdateWeights:
    """For a loop that is idle."""

    weights: str | Mapping[str, Any]  # a folder, or tensors by name
    version: int | None = None  # None is one more than the last


@dataclass(frozen=True, slots=True)
class LoadAdapter:
    name: str
    folder: str
    lora_slot: int  # which no unfinished request uses


@dataclass(frozen=True, slots=True)
class UnloadAdapter:
    """Only the name goes, so that its requests can finish."""

    name: str


@dataclass(frozen=True, slots=True)
class Freeze:
    frozen: bool  # whether the loop launches no more steps


@dataclass(frozen=True, slots=True)
class Sleep:
    """For a loop that is idle."""

    asleep: bool  # whether the KV pool's memory is given up


ControlCommand = UpdateWeights | LoadAdapter | UnloadAdapter | Freeze | Sleep
