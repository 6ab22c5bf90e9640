"""What a family's image processor decides, as plain data. It needs only a picture's size."""

from typing import ClassVar, NamedTuple

from pelton_common.errors import CheckpointError
from pelton_tokenizer.media.settings import Channels, ImageSettings

Size = tuple[int, int]  # width and height, in Pillow's order
Box = tuple[int, int, int, int]  # left, top, right and bottom

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers, which the settings use too
LOW_DETAIL_SIDE = 512
ANY_TOKENS = 1 << 30


class Tile(NamedTuple):
    """One input of the vision tower."""

    size: Size
    tokens: int  # image tokens in each run
    runs: int = 1
    box: Box | None = None  # the part of the picture that it shows; None is all


class Detail(NamedTuple):
    """What holds a picture below the size that the settings allow."""

    low: bool = False  # as its sender asked
    most_tokens: int = ANY_TOKENS  # in one tile, as the engine reports


class Layout(NamedTuple):
    text: str  # replaces the template's placeholder. One image token stands for each run of them
    tiles: tuple[Tile, ...]
    resizes: tuple[Size, ...] = ()  # of the whole picture, in turn, before the tiles are cut


class Processor:
    """A family's defaults are those of its processor in transformers."""

    image_token: ClassVar[str]  # the tower's rows replace these
    placeholder: ClassVar[str]  # what a chat template writes for an image
    wrapping: ClassVar[tuple[str, str]] = ("", "")  # and what it writes around that
    markers: ClassVar[tuple[str, ...]] = ()  # the other tokens in a layout's text
    default_resample: ClassVar[int] = BICUBIC
    default_mean: ClassVar[Channels] = (0.48145466, 0.4578275, 0.40821073)  # CLIP's
    default_std: ClassVar[Channels] = (0.26862954, 0.26130258, 0.27577711)
    normalizes: ClassVar[bool] = True

    def __init__(self, settings: ImageSettings) -> None:
        self.resample = settings.get("resample", self.default_resample)
        if self.resample not in range(6):
            raise CheckpointError(f"the image setting resample is {self.resample!r}, not 0 to 5")
        scale = settings.number("rescale_factor", 1 / 255)
        mean = settings.channels("image_mean", self.default_mean)
        std = settings.channels("image_std", self.default_std)
        if not settings.flag("do_rescale", True):
            scale = 1.0
        if not settings.flag("do_normalize", self.normalizes):
            mean, std = (0, 0, 0), (1, 1, 1)
        # In units of a byte, so that pixels travel as bytes.
        self.mean = tuple(value / scale for value in mean)
        self.std = tuple(value / scale for value in std)

    def layout(self, width: int, height: int, detail: Detail) -> Layout:
        """Raises ValueError for a size that the model cannot take."""
        raise NotImplementedError
