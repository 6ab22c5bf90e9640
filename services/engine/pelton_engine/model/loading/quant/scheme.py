"""What a format's file supplies: the tensors that stand for a matrix, and how to read them."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.loading.parameters import Piece, list_parameters
from pelton_engine.model.loading.quant.tensor import QuantizedTensor, whole_row
from pelton_engine.model.spec import ModelSpec
from pelton_kernels.weights import GROUP_MULTIPLE, Format, split_nibbles

FLOATS = ("BF16", "F16", "F32")
INTEGER_FORMATS = {4: Format.INT4_GROUPS, 8: Format.INT8_GROUPS}
_SCALE_BYTES = {Format.FP8_GROUPS: 4, Format.MXFP4: 1, Format.NVFP4: 1}

Shape = tuple[int, ...]  # a matrix's is [outputs, inputs], after the experts if they are stacked


class Part(NamedTuple):
    """A stored tensor. Axes of length 1 do not count, since each tool saves them its own way."""

    name: str
    shape: Shape
    dtypes: tuple[str, ...]  # as safetensors names them
    optional: bool = False


@dataclass(frozen=True)
class Scheme(ABC):
    """One way to store a matrix."""

    format: Format
    group: int | None  # the inputs that share a scale; None is a whole row
    has_zeros: bool = False

    @abstractmethod
    def parts(self, name: str, shape: Shape) -> dict[str, Part]:
        """By role, for the matrix that would be stored under `name`."""

    @abstractmethod
    def decode(self, parts: Mapping[str, Tensor], shape: Shape) -> QuantizedTensor:
        """Experts that are stored apart are stacked first."""

    def __str__(self) -> str:
        return f"{self.format.value} in {f'groups of {self.group}' if self.group else 'whole rows'}"

    def group_size(self, shape: Shape) -> int:
        row = whole_row(shape[-1])
        return min(self.group or row, row)

    def groups(self, shape: Shape) -> int:
        return -(-shape[-1] // self.group_size(shape))

    def words(self, codes: int) -> int:
        """The 32-bit words that hold them."""
        return -(-codes // (4 * self.format.codes_per_byte))

    def split_words(self, words: Tensor) -> Tensor:
        """A byte for each code, lowest bits first."""
        codes = as_bytes(words)
        return split_nibbles(codes) if self.format.codes_per_byte == 2 else codes

    def unless_middle(self, zeros: Tensor) -> Tensor | None:
        """Symmetric weights are stored with zero points all the same, which need no memory."""
        return zeros if (zeros != self.format.middle).any() else None

    def loaded_bytes(self, shape: Shape, dtype_bytes: int) -> int:
        scale = _SCALE_BYTES.get(self.format, dtype_bytes)
        row_scale = 4 if self.format is Format.NVFP4 else 0
        codes = shape[-1] // self.format.codes_per_byte + row_scale
        return math.prod(shape[:-1]) * (codes + self.groups(shape) * (scale + self.has_zeros))


class Modules(NamedTuple):
    """Those named, and all inside them. There may be one for each of thousands of experts."""

    names: frozenset[str]

    def match(self, module: str) -> bool:
        parts = module.split(".")
        runs = (parts[first:end] for first, end in combinations(range(len(parts) + 1), 2))
        return any(".".join(run) in self.names for run in runs)


class InLanguageModel(NamedTuple):
    """A pattern with the prefix of a multimodal checkpoint, which the loader's names have lost."""

    pattern: re.Pattern[str]

    def match(self, module: str) -> bool:
        spellings = [module]
        if module.startswith(("model.", "lm_head")):
            nested = module.replace("model.", "model.language_model.", 1)
            spellings = [nested, f"language_model.{module}"]
        return any(map(self.pattern.match, spellings))


Pattern = re.Pattern[str] | Modules | InLanguageModel


class Rule(NamedTuple):
    pattern: Pattern  # matched at the start of a module's name
    scheme: Scheme | None  # None leaves the module in 16 bits


class Quantization(NamedTuple):
    """What config.json says. It is the tensors that decide whether a matrix is quantized."""

    method: str
    rules: tuple[Rule, ...]  # the first that matches a module is for it
    fp8_inputs: bool = False  # whether its FP8 matrices are meant to take activations in FP8
    # What a scheme becomes for a matrix that is stored inputs first when plain, if that is known.
    for_transposed: Callable[[Scheme], Scheme] | None = None

    def scheme(self, name: str) -> Scheme | None:
        spellings = _spellings(module_of(name))
        matching = (rule for rule in self.rules if any(map(rule.pattern.match, spellings)))
        return next((rule.scheme for rule in matching), None)

    def scheme_of(self, piece: Piece) -> Scheme | None:
        """For when there are no tensors to ask. Only a matrix that ranks share out is quantized."""
        if piece.sharding is None or len(piece.shape) != 2 + piece.row_axis or "bias" in piece.name:
            return None
        return self.scheme(piece.apart.format(0) or piece.name)

    def matrices(self, spec: ModelSpec) -> list[tuple[Scheme, Shape]]:
        """Those that would stay quantized, which an embedding never does."""
        rows = list_parameters(spec)
        if spec.tied_embeddings:
            del rows["head"]
        pieces = {
            (piece.name, piece.rows): piece
            for key, row in rows.items()
            for piece in row.pieces
            if "embedding" not in key
        }
        return [(scheme, p.shape) for p in pieces.values() if (scheme := self.scheme_of(p))]

    def without_skips(self) -> "Quantization":
        """There can be hundreds, and a checkpoint's tensors show what was skipped."""
        return self._replace(rules=tuple(rule for rule in self.rules if rule.scheme))

    def candidates(self, name: str) -> list[Scheme]:
        """The likeliest first. Rules may spell a module's name differently from its tensors."""
        schemes = (self.scheme(name), *(rule.scheme for rule in self.rules))
        return [scheme for scheme in dict.fromkeys(schemes) if scheme]


AN_EMBEDDING = r".*\b(embed_tokens(_per_layer)?|embeddings)$"
EMBEDDING, HEAD = (Rule(re.compile(pattern), None) for pattern in (AN_EMBEDDING, ".*lm_head$"))
EVERY_MODULE = re.compile("")


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def _spellings(module: str) -> list[str]:
    """transformers renames Nemotron's root as it loads, and tools list the modules as loaded."""
    root, _, rest = module.partition(".")
    return [module, f"model.{rest}"] if root == "backbone" else [module]


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8).view(*tensor.shape[:-1], -1)


def spread_blocks(scales: Tensor, block_rows: int | None, rows: int) -> Tensor:
    """Gives each row the scales of its block. None is a block of all rows."""
    return scales.float().repeat_interleave(block_rows or rows, -2)[..., :rows, :]


def read_group(config: Settings, key: str = "group_size", default: int | None = None) -> int | None:
    size = config.get(key, default)
    if size == -1:
        return None
    if type(size) not in (int, float) or size <= 0 or size % GROUP_MULTIPLE:
        raise config.error(
            f"{key} {size!r} is not supported; use a model with groups of 32, 64, 128 or another "
            f"multiple of {GROUP_MULTIPLE}, or with one scale for each output"
        )
    return int(size)


def read_block(config: Settings, key: str) -> tuple[int, int]:
    block = config.indices(key)
    if len(block) != 2 or min(block) <= 0 or block[1] % GROUP_MULTIPLE:
        raise config.error(
            f"{key} {block} is not supported; use a model with blocks of [128, 128], or of "
            f"another width that is a multiple of {GROUP_MULTIPLE}"
        )
    return block[0], block[1]


def read_names(config: Settings, key: str) -> list[str]:
    names = config.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise config.error(f"{key} is {names!r}, but must be a list of names")
    return names


def read_pattern(config: Settings, pattern: str) -> Pattern:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise config.error(f"{pattern!r} is not a regular expression: {error}") from None
    return InLanguageModel(compiled) if "language_model" in pattern else compiled


def skipping(config: Settings, *keys: str) -> list[Rule]:
    """For lists of modules to leave alone. An entry is some parts of a name, and * is any text."""
    names = [name for key in keys for name in read_names(config, key)]
    wild = (_tail(name) for name in names if "*" in name)
    any_of = "|".join(re.escape(tail.replace(".*", "*")).replace(r"\*", ".*") for tail in wild)
    rules = rules_by_name({name: None for name in names if "*" not in name})
    return [*rules, Rule(re.compile(rf"(.*\.)?({any_of})(\.|$)"), None)] if any_of else rules


def rules_by_name(schemes: Mapping[str, Scheme | None]) -> list[Rule]:
    names: dict[Scheme | None, set[str]] = {}
    for name, scheme in schemes.items():
        names.setdefault(scheme, set()).add(_tail(name))
    return [Rule(Modules(frozenset(each)), scheme) for scheme, each in names.items()]


def _tail(name: str) -> str:
    """Without the prefix of a model that sees, which tools spell in several ways."""
    return name.rpartition("language_model.")[2].strip(".")
