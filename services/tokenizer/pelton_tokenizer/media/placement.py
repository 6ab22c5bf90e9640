"""Puts pictures into a prompt: their text in place of placeholders, then their runs of tokens."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pelton.v1.engine_pb2 import PromptImage
from pelton_common.checkpoint import read_json
from pelton_common.errors import CheckpointError, RequestError
from pelton_tokenizer.media.families import FAMILIES
from pelton_tokenizer.media.picture import Picture
from pelton_tokenizer.media.processor import Detail, Processor
from pelton_tokenizer.media.settings import ImageSettings
from pelton_tokenizer.text.vocabulary import Vocabulary


class PlacedImage(NamedTuple):
    message: PromptImage
    picture: Picture  # of which it is a tile


class ImagePlacer:
    def __init__(self, processor: Processor, image_id: int) -> None:
        self.processor = processor
        self._image_id = image_id

    def spell(self, text: str, pictures: Sequence[Picture]) -> str:
        """`pictures` are in the order of the placeholders."""
        first, *others = text.split(self.processor.placeholder)
        _check_count(len(others), len(pictures))
        return first + "".join(p.layout.text + t for p, t in zip(pictures, others, strict=True))

    def expand(
        self, ids: list[int], pictures: Sequence[Picture]
    ) -> tuple[list[int], list[PlacedImage]]:
        """Of a text from `spell`. Repeating an ID is far cheaper than tokenizing its repeats."""
        runs = sum(tile.runs for picture in pictures for tile in picture.layout.tiles)
        _check_count(ids.count(self._image_id), runs)
        expanded: list[int] = []
        images, done = [], 0
        for picture in pictures:
            for index, tile in enumerate(picture.layout.tiles):
                start = len(expanded) + ids.index(self._image_id, done) - done
                for _ in range(tile.runs):
                    at = ids.index(self._image_id, done)
                    expanded += ids[done:at] + [self._image_id] * tile.tokens
                    done = at + 1
                message = picture.describe(index, start, len(expanded) - start)
                images.append(PlacedImage(message, picture))
        return expanded + ids[done:], images


def load_placer(
    folder: Path, vocabulary: Vocabulary, overrides: Mapping[str, Any]
) -> ImagePlacer | None:
    """None for a model that takes only text. Raises CheckpointError if its files fall short."""
    config = read_json(folder / "config.json", optional=True)
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        return None
    settings = ImageSettings(folder, overrides)
    processor = family(settings)
    if settings.unread:
        raise CheckpointError(f"this model has no image setting {min(settings.unread)!r}")
    tokens = [processor.image_token, processor.placeholder, *processor.markers, *processor.wrapping]
    for token in filter(None, tokens):
        if vocabulary.token_id(token) is None:
            raise CheckpointError(f"{folder / 'tokenizer.json'} has no token {token}")
    image_id = vocabulary.token_id(processor.image_token)
    declared = config.get("image_token_id", config.get("image_token_index"))
    if image_id is None or declared not in (None, image_id):
        raise CheckpointError(
            f"{folder / 'config.json'} gives {declared} as the image token, but "
            f"{processor.image_token} is {image_id}"
        )
    vocabulary.reserve_markers(" ".join([*tokens, processor.layout(64, 64, Detail()).text]), but=())
    return ImagePlacer(processor, image_id)


def _check_count(written: int, expected: int) -> None:
    if written != expected:
        raise RequestError(
            f"the chat template writes {written} image placeholders where {expected} belong: "
            "move the images to a user's message, or start the server with --chat-template FILE"
        )
