"""Steps that are captured once for each shape, and then replayed on rewritten inputs."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor

from pelton_engine.model.step import ImageFeatures
from pelton_engine.runtime.batch import DeviceBatch, StepBatch, idle_batch
from pelton_engine.runtime.cache.kv_cache import KvCache
from pelton_engine.runtime.forward import Forward
from pelton_engine.runtime.sampling.sampler import NO_SETTINGS
from pelton_kernels.ops import GraphCapturer
from pelton_kernels.types import Ints, StepShape


class _Graph(NamedTuple):
    shape: StepShape
    inputs: DeviceBatch
    replay: Callable[[int], None]


class Graphs:
    def __init__(
        self,
        capturer: GraphCapturer,
        shapes: Sequence[StepShape],
        forward: Forward,
        cache: KvCache,
        images: ImageFeatures | None = None,
    ) -> None:
        """Only graphs for prompts read `images`."""
        self._graphs: list[_Graph] = []
        self._fitting: dict[StepShape, _Graph | None] = {}
        memory = None
        for shape in sorted(shapes, reverse=True):  # so that the others reuse the largest's memory
            inputs = _idle_inputs(forward, cache, shape, memory, images if shape.selects else None)
            memory = inputs.memory
            replay = capturer.capture(partial(forward.run, inputs))
            self._graphs.append(_Graph(shape, inputs, replay))
        # Those that do least come first.
        self._graphs.sort(key=attrgetter("shape.selects", "shape.kernels", "shape.rows"))

    def replay(self, batch: StepBatch, settings: Ints) -> bool:
        """Runs the step if a graph fits it. None does if rows see past their own positions."""
        if batch.all.rows.last_keys:
            return False
        needs = batch.shape
        if needs not in self._fitting:
            self._fitting[needs] = next((g for g in self._graphs if _fits(g.shape, needs)), None)
        if (graph := self._fitting[needs]) is None:
            return False
        graph.inputs.write(batch, settings)
        graph.replay(needs.rows)
        return True


def covering(shapes: Sequence[StepShape], sampled_rows: int, step_tokens: int) -> list[StepShape]:
    """The shapes that steps within these limits can need."""
    kind, needed = attrgetter("kernels", "selects"), []
    for (_, selects), alike in groupby(sorted(shapes, key=kind), key=kind):
        ladder, most = sorted(alike), step_tokens if selects else sampled_rows
        needed += ladder[: bisect_left([shape.rows for shape in ladder], most) + 1]
    return needed


def _idle_inputs(
    forward: Forward,
    cache: KvCache,
    shape: StepShape,
    memory: Tensor | None,
    images: ImageFeatures | None,
) -> DeviceBatch:
    logit_rows, sampler = min(shape.rows, forward.most_logit_rows), forward.sampler
    batch = idle_batch(shape, logit_rows, cache)._replace(images=images)
    return DeviceBatch(cache, sampler, shape.rows, logit_rows, batch, NO_SETTINGS, memory)


def _fits(shape: StepShape, needs: StepShape) -> bool:
    has_kernels = shape.kernels & needs.kernels == needs.kernels
    return shape.rows >= needs.rows and has_kernels and shape.selects >= needs.selects
