"""Each family's rules for sizes and placeholder tokens.

Sizes must equal those of transformers to the pixel, so each rounds where that does.
"""

import math

from pelton_tokenizer.media.processor import (
    BILINEAR,
    LANCZOS,
    LOW_DETAIL_SIDE,
    Box,
    Detail,
    Layout,
    Processor,
    Size,
    Tile,
)
from pelton_tokenizer.media.settings import ImageSettings

_HALVES = (0.5, 0.5, 0.5)


class Qwen(Processor):
    """The picture keeps its size, to the nearest token, within a range of areas."""

    image_token = placeholder = "<|image_pad|>"
    wrapping = ("<|vision_start|>", "<|vision_end|>")
    _MAX_RATIO = 200

    def __init__(self, settings: ImageSettings) -> None:
        super().__init__(settings)
        self._unit = settings.count("patch_size", 14) * settings.count("merge_size", 2)
        self._least = settings.count("min_pixels", settings.edge("size", "shortest_edge", 3136))
        self._most = settings.count("max_pixels", settings.edge("size", "longest_edge", 1_003_520))

    def layout(self, width: int, height: int, detail: Detail) -> Layout:
        sides, unit = (width, height), self._unit
        if max(sides) > self._MAX_RATIO * min(sides):
            raise ValueError(f"one side may be at most {self._MAX_RATIO} times the other")
        most = min(self._most, LOW_DETAIL_SIDE**2 if detail.low else detail.most_tokens * unit**2)
        columns, rows = (round(side / unit) for side in sides)
        if columns * rows * unit**2 > most:
            excess = math.sqrt(width * height / most)
            columns, rows = (max(1, math.floor(side / excess / unit)) for side in sides)
        elif columns * rows * unit**2 < min(self._least, most):
            growth = math.sqrt(min(self._least, most) / (width * height))
            columns, rows = (math.ceil(side * growth / unit) for side in sides)
        return Layout(self.image_token, (Tile((columns * unit, rows * unit), columns * rows),))


class Gemma3(Processor):
    """One square. With "pan and scan", crops along the picture's longer side follow it."""

    image_token, placeholder = "<image_soft_token>", "<start_of_image>"
    markers = ("<end_of_image>",)
    default_resample, default_mean, default_std = BILINEAR, _HALVES, _HALVES

    def __init__(self, settings: ImageSettings) -> None:
        super().__init__(settings)
        size = settings.edge("size", "width", 224), settings.edge("size", "height", 224)
        self._tile = Tile(size, settings.count("image_seq_length", 256))
        self._crops = settings.flag("do_pan_and_scan", False)
        self._least_side = settings.count("pan_and_scan_min_crop_size", 256)
        self._most_crops = settings.count("pan_and_scan_max_num_crops", 4)
        self._least_ratio = settings.number("pan_and_scan_min_ratio_to_activate", 1.2)

    def layout(self, width: int, height: int, detail: Detail) -> Layout:
        one = f"\n\n{self.placeholder}{self.image_token}{self.markers[0]}\n\n"
        boxes = self._boxes(width, height) if self._crops and not detail.low else []
        if not boxes:
            return Layout(one, (self._tile,))
        text = f"Here is the original image {one} and here are some crops to help you see better "
        crops = (self._tile._replace(box=box) for box in boxes)
        return Layout(text + " ".join([one] * len(boxes)), (self._tile, *crops))

    def _boxes(self, width: int, height: int) -> list[Box]:
        short, long = sorted((width, height))
        count = min(math.floor(long / short + 0.5), long // self._least_side)
        count = min(max(count, 2), self._most_crops)
        step = math.ceil(long / count)
        if long / short < self._least_ratio or min(step, short) < self._least_side:
            return []
        spans = [(index * step, min((index + 1) * step, long)) for index in range(count)]
        return [(a, 0, b, height) if width >= height else (0, a, width, b) for a, b in spans]


class Gemma4(Processor):
    """The picture grows or shrinks until it just fits a budget of tokens."""

    image_token = placeholder = "<|image|>"
    markers = ("<|image>", "<image|>")
    default_mean, default_std, normalizes = (0, 0, 0), (1, 1, 1), False
    _LOW_DETAIL_TOKENS = 70  # the smallest budget that it was trained with

    def __init__(self, settings: ImageSettings) -> None:
        super().__init__(settings)
        self._unit = settings.count("patch_size", 16) * settings.count("pooling_kernel_size", 3)
        self._budget = settings.count("max_soft_tokens", 280)

    def layout(self, width: int, height: int, detail: Detail) -> Layout:
        unit = self._unit
        budget = min(self._budget, self._LOW_DETAIL_TOKENS if detail.low else detail.most_tokens)
        scale = math.sqrt(budget * unit**2 / (width * height))
        columns, rows = (math.floor(scale * side / unit) for side in (width, height))
        if not rows:
            columns, rows = min(width // height, budget), 1
        elif not columns:
            columns, rows = 1, min(height // width, budget)
        text = self.image_token.join(self.markers)
        return Layout(text, (Tile((columns * unit, rows * unit), columns * rows),))


class Pixtral(Processor):
    """Mistral's. The picture only shrinks, and a break token ends each row of tokens."""

    image_token = placeholder = "[IMG]"
    markers = ("[IMG_BREAK]", "[IMG_END]")

    def __init__(self, settings: ImageSettings) -> None:
        super().__init__(settings)
        patch = settings.edge("patch_size", "height", 16)
        self._unit = patch * settings.count("spatial_merge_size", 1)
        self._longest = settings.edge("size", "longest_edge", settings.edge("size", "height", 1024))

    def layout(self, width: int, height: int, detail: Detail) -> Layout:
        unit = self._unit
        allowed = LOW_DETAIL_SIDE if detail.low else math.isqrt(detail.most_tokens) * unit
        longest = min(self._longest, allowed)
        excess = max(1, width / longest, height / longest)
        columns, rows = (math.ceil(max(1, int(side / excess)) / unit) for side in (width, height))
        row_break, end = self.markers
        text = row_break.join([self.image_token] * rows) + end
        return Layout(text, (Tile((columns * unit, rows * unit), columns, rows),))


class SmolVlm(Processor):
    """The picture is stretched over a grid of square tiles, which a thumbnail follows."""

    image_token = placeholder = "<image>"
    markers = ("<fake_token_around_image>",)
    default_resample, default_mean, default_std = LANCZOS, _HALVES, _HALVES
    _MAX_SIDE = 4096

    def __init__(self, settings: ImageSettings) -> None:
        super().__init__(settings)
        side = settings.edge("max_image_size", "longest_edge", 364)
        self._tile = Tile((side, side), settings.count("image_seq_len", 169))
        self._longest = min(settings.edge("size", "longest_edge", 4 * 364), self._MAX_SIDE)
        self._resizes = settings.flag("do_resize", True)
        self._splits = settings.flag("do_image_splitting", True)

    def layout(self, width: int, height: int, detail: Detail) -> Layout:
        [fence], side = self.markers, self._tile.size[0]
        whole = f"{fence}<global-img>{self.image_token}{fence}"
        size = (width, height)
        if self._resizes:
            size = _with_longer_side(size, self._longest, multiple=2)
        if detail.low or not self._splits:
            return Layout(whole, (self._tile,), (size,))
        grid = _with_longer_side(size, math.ceil(max(size) / side) * side, multiple=side)
        grid = (max(grid[0], side), max(grid[1], side))
        if grid == self._tile.size:
            return Layout(whole, (self._tile,), (size,))
        text, tiles = "", []
        for row, top in enumerate(range(0, grid[1], side), 1):
            for column, left in enumerate(range(0, grid[0], side), 1):
                text += f"{fence}<row_{row}_col_{column}>{self.image_token}"
                tiles.append(self._tile._replace(box=(left, top, left + side, top + side)))
            text += "\n"
        return Layout(f"{text}\n{whole}", (*tiles, self._tile), (size, grid))


def _with_longer_side(size: Size, longer: int, multiple: int) -> Size:
    """The shorter side keeps its proportion, rounded up to a multiple."""
    ratio = size[0] / size[1]
    shorter = int(longer / ratio if ratio >= 1 else longer * ratio)
    shorter = max(1, math.ceil(shorter / multiple) * multiple)
    return (longer, shorter) if ratio >= 1 else (shorter, longer)


# By config.json's model_type.
FAMILIES: dict[str, type[Processor]] = {
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen),
    "gemma3": Gemma3,
    **dict.fromkeys(("gemma4", "gemma4_unified"), Gemma4),
    "mistral3": Pixtral,
    **dict.fromkeys(("idefics3", "smolvlm"), SmolVlm),
}
