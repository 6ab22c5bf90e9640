"""What a vision tower computes and what its tensors are called, as plain data.

An image is cut into patches. They pass the stem, the encoder and the projector, which merges each
square block of patches into one token of the decoder.
"""

from dataclasses import dataclass
from enum import Enum

from pelton_engine.core.vision.image import CHANNELS, ImageRules
from pelton_engine.model.encoder.spec import EncoderSpec

DOWN, ACROSS = 0, 1  # the axes of a patch's place


@dataclass(frozen=True, slots=True)
class Normalize:
    module: str | None  # None has no weight
    size: int
    eps: float
    rms: bool = False  # else it is a LayerNorm
    offset: float = 0.0  # an RMS norm scales by this plus its weight


@dataclass(frozen=True, slots=True)
class Project:
    module: str
    outputs: int
    inputs: int
    bias: bool = True
    activation: str | None = None  # gelu or gelu_tanh
    inputs_first: bool = False  # `module` is a bare tensor of [inputs, outputs]


@dataclass(frozen=True, slots=True)
class Convolve:
    """A filter for each output, as large as a patch."""

    module: str
    outputs: int
    patch: int
    bias: bool = True
    frames: int | None = None  # if it is made for video: an image is repeated so many times

    @property
    def stored_shape(self) -> tuple[int, ...]:
        frames = (self.frames,) if self.frames else ()
        return self.outputs, CHANNELS, *frames, self.patch, self.patch


@dataclass(frozen=True, slots=True)
class GridPositions:
    """Adds a learnt square of embeddings, stretched bilinearly from corner to corner."""

    module: str
    side: int
    size: int


@dataclass(frozen=True, slots=True)
class AxisPositions:
    """Adds a learnt embedding of the patch's column, and one of its row."""

    tensor: str
    count: int  # for each axis
    size: int
    axis_first: bool  # it is [2, count, size]; else [count, 2, size]


@dataclass(frozen=True, slots=True)
class Standardize:
    """(x * gain - bias) * scale, in float32."""

    gain: float
    size: int
    tensors: tuple[str, str] | None = None  # the bias and the scale, if it has them


class Merge(Enum):
    """How a block of patches becomes one row."""

    JOIN = "join"  # patch after patch
    INTERLEAVE = "interleave"  # value by value
    MEAN = "mean"


class Mutual(Enum):
    """In which of the decoder's layers an image's tokens see each other."""

    EVERYWHERE = "everywhere"
    IN_WINDOWS = "in windows"


Step = Normalize | Project | Convolve | GridPositions | AxisPositions | Standardize | Merge


@dataclass(frozen=True, slots=True)
class PatchRope:
    theta: float
    pairs: tuple[tuple[int, float], ...]  # each one's axis, and e for a speed of 1 / theta ** e


@dataclass(frozen=True, slots=True)
class Windows:
    """In most layers, a patch sees only the square of blocks that it lies in."""

    blocks: int  # a side
    full_layers: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class TowerNames:
    roots: tuple[str, ...]  # of its tensors, as respelt
    respelt: tuple[tuple[str, str], ...]
    unused: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class TowerSpec:
    rules: ImageRules
    patch: int  # pixels a side
    stem: tuple[Step, ...]  # it takes a patch's pixels row by row, with their channels together
    encoder: EncoderSpec | None
    projector: tuple[Step, ...]
    names: TowerNames
    centers_pixels: bool = False  # it takes 2x - 1
    rope: PatchRope | None = None
    windows: Windows | None = None
    # Layers of the encoder, each with a projector whose result is added after one of the decoder's
    # first layers.
    deepstack: tuple[tuple[int, tuple[Step, ...]], ...] = ()
    # For each pair of the decoder's RoPE, whether an image's token turns it by the image's position
    # (0), or adds its row (1) or its column (2) to that. Empty: an image has positions as text has.
    rope_axes: tuple[int, ...] = ()
    mutual: Mutual | None = None
    blank_token: int = 0  # whose per-layer embeddings an image's tokens take

    @property
    def block(self) -> int:
        """Patches a side."""
        return self.rules.cell // self.patch

    @property
    def layers(self) -> int:
        """With no encoder, the whole tower counts as one."""
        return self.encoder.layers if self.encoder else 1

    @property
    def step_lists(self) -> dict[str, tuple[Step, ...]]:
        """By the prefix of their keys in the table of parameters."""
        deepstack = {f"deepstack.{layer}": steps for layer, steps in self.deepstack}
        return {"stem": self.stem, "projector": self.projector, **deepstack}
