"""Digests of what decides a model's results: its weights and settings, and the code that runs.

They depend on no path, date or sharding, so that copies of a checkpoint agree. Hashing every byte
would take longer than loading them, so a large tensor is sampled: training changes all of it.
"""

import json
import os
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any

from pelton_common.checkpoint import read_json
from pelton_engine.core.checker import RequestChecker
from pelton_engine.options import EngineOptions

_SAMPLED_BYTES = 8 << 20  # of all tensors together
_PLACES = 4096  # at which they are read; at least two for each tensor, its start and its end
_HEADER_LENGTH_BYTES = 8
_BOOKKEEPING = ("_name_or_path", "transformers_version")
_DEFAULTS = (
    "Sampling(temperature={0.temperature}, top_k={0.top_k}, top_p={0.top_p}, min_p={0.min_p}, "
    "seed=0, repetition_penalty={0.repetition_penalty}, presence_penalty=0.0, "
    "frequency_penalty=0.0, logit_bias={{}}, min_tokens=0, logprobs=None, logprob_token_ids=(), "
    "logprobs_temperature=1.0, prompt_logprobs=None)"
)


def take_fingerprint(
    folder: Path,
    options: EngineOptions,
    checker: RequestChecker,
    device: str,
    dtype: str,
    usual_config: dict[str, Any] | None = None,
) -> str:
    """Call this once the checkpoint is known to be sound. An update's may have no config.json.

    Journals hold the result, so no release may change it. Add to `describe_build` instead.
    """
    config = read_json(folder / "config.json", optional=True) or usual_config or {}
    facts = [
        {key: value for key, value in config.items() if key not in _BOOKKEEPING},
        "random" if options.random_weights else sorted(_tensor_digests(folder)),
        [device, dtype, options.max_context],  # they also name the ranks and any quantization
        [sorted(checker.end_ids), _DEFAULTS.format(checker.defaults)],
    ]
    return "fp_" + sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def describe_build(checker: RequestChecker, device: str) -> str:
    """The release, torch's, a CPU's instruction sets, and the checkpoint's other defaults."""
    from pelton_engine.runtime.build import describe_code

    facts = [*describe_code("cpu" if device.endswith("cpu") else "cuda"), repr(checker.defaults)]
    return sha256(json.dumps(facts).encode()).hexdigest()


def _tensor_digests(folder: Path) -> Iterator[tuple[str, str]]:
    """The safetensors library does not say where a tensor lies, so this reads the headers."""
    names = {"model.safetensors"}
    if not (folder / "model.safetensors").exists():
        names = set(read_json(folder / "model.safetensors.index.json")["weight_map"].values())
    tensors = {name: _read_header(folder / name) for name in names}
    count = sum(map(len, tensors.values()))
    for name, extents in tensors.items():
        with (folder / name).open("rb", buffering=0) as file:
            for tensor, extent in extents.items():
                blocks = _sample(extent, _SAMPLED_BYTES // count, max(2, _PLACES // count))
                read = (os.pread(file.fileno(), len(block), block.start) for block in blocks)
                yield tensor, sha256(b"".join(read)).hexdigest()


def _read_header(path: Path) -> dict[str, range]:
    """Each tensor's bytes in the file."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return {
        tensor: range(*(start + offset for offset in entry["data_offsets"]))
        for tensor, entry in header.items()
    }


def _sample(extent: range, size: int, places: int) -> list[range]:
    if len(extent) <= size:
        return [extent]
    block = size // places
    starts = (place * (len(extent) - block) // (places - 1) for place in range(places))
    return [extent[start : start + block] for start in starts]
