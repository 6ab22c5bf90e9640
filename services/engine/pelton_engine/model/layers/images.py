"""The parts that let a vision tower's features into the stream. Text passes them untouched."""

import torch

from pelton_engine.model.layers.stream import Part, Stream
from pelton_engine.model.step import StepInputs


class ImageEmbeddings(Part):
    """Before the first layer. Any per-layer embeddings are then looked up for `blank_token`."""

    needs_every_row = True

    def __init__(self, size: int, blank_token: int | None) -> None:
        self._size, self._blank_token = size, blank_token

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        if not step.images:
            return
        is_image, features = (each[: len(stream.values)] for each in step.images)
        torch.where(is_image, features[:, : self._size], stream.values, out=stream.values)
        if self._blank_token is not None:
            step.tokens.masked_fill_(is_image[:, 0], self._blank_token)


class DeepStack(Part):
    """Adds some columns of the features after a layer."""

    needs_every_row = True

    def __init__(self, columns: slice) -> None:
        self._columns = columns

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        if not step.images:
            return
        values = stream.settled()
        is_image, features = (each[: len(values)] for each in step.images)
        torch.where(is_image, values + features[:, self._columns], values, out=values)
