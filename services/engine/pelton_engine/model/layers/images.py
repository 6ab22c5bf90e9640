"""The parts that let a vision tower's features into the stream. Text passes them untouched."""

from pelton_engine.model.layers.stream import Part, Stream
from pelton_engine.model.step import StepInputs


class ImageEmbeddings(Part):
    """Before the first layer. Per-layer embeddings are then looked up for `blank_token`."""

    needs_every_row = True

    def __init__(self, size: int, blank_token: int) -> None:
        self._size, self._blank_token = size, blank_token

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        if step.images:
            stream.values.index_copy_(0, step.images.indices, step.images.values[:, : self._size])
            step.tokens.index_fill_(0, step.images.indices, self._blank_token)


class DeepStack(Part):
    """Adds some columns of the features after a layer."""

    needs_every_row = True

    def __init__(self, columns: slice) -> None:
        self._columns = columns

    def __call__(self, stream: Stream, step: StepInputs) -> None:
        if step.images:
            stream.settled()[step.images.indices] += step.images.values[:, self._columns]
