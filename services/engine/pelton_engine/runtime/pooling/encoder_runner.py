"""Runs step plans on a model such as BERT, which keeps nothing between steps.

The scheduler cuts a request's tokens anywhere, as it does any prompt's. A text cannot be cut, so it
runs whole in the step that has its last token.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from pelton_engine.core.plan import Capacity, StepPlan
from pelton_engine.core.request import Request
from pelton_engine.model.encoder.text import Inputs, TextEncoder, Texts
from pelton_engine.runtime.pooling.readout import Gathered, PooledStep, Readout, Share
from pelton_kernels.ops import GraphCapturer
from pelton_kernels.transfer import overwrite, upload
from pelton_kernels.types import Ints

# Launched eagerly, a smaller step would take the host longer than the device.
GRAPH_ROWS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072)
_GRAPH_TEXTS = 256


class EncoderRunner:
    def __init__(
        self,
        model: TextEncoder,
        readout: Readout,
        capacity: Capacity,
        device: torch.device,
        capturer: GraphCapturer | None,
    ) -> None:
        self.capacity, self.copier = capacity, None
        self._model, self._readout, self._device = model, readout, device
        self._running: dict[int, _Running] = {}  # by slot
        self._graphs: list[_Graph] = []
        for rows in reversed(GRAPH_ROWS) if capturer else ():  # the others reuse the first's memory
            assert capturer
            self._graphs.insert(0, _Graph(model, rows, device, capturer))

    def launch(self, plan: StepPlan) -> PooledStep:
        for admission in plan.admissions:
            self._running[admission.slot] = _Running(admission.request)
        shares, parts = [], []
        for span in plan.spans:
            running = self._running[span.slot]
            parts.append(texts := running.ending_in(span.start, span.start + len(span.tokens)))
            shares.append(Share(running.gathered, len(texts.lengths), bool(span.logit_rows)))
        texts = Texts(*map(np.concatenate, zip(*parts, strict=True)))
        features = (
            self._run(self._model.lay_out(texts)) if len(texts.lengths) else torch.empty(0, 0)
        )
        return PooledStep(features, shares, self._readout)

    def _run(self, inputs: Inputs[Ints]) -> Tensor:
        index = bisect_left(GRAPH_ROWS, len(inputs.tokens))
        if index < len(self._graphs) and len(inputs.first_rows) <= _GRAPH_TEXTS:
            return self._graphs[index].run(inputs)
        return self._model(Inputs(*upload(inputs, self._device)))


class _Running:
    def __init__(self, request: Request) -> None:
        assert request.pooling
        lengths, second_starts, skipped, _ = request.pooling
        self.gathered = Gathered(request)
        self._tokens = np.asarray(request.prompt_ids, np.int32)
        self._bounds = [0, *accumulate(lengths)]
        columns = [lengths, second_starts or lengths, [skipped] * len(lengths)]
        self._columns = np.minimum(columns, lengths).astype(np.int32)

    def ending_in(self, start: int, end: int) -> Texts:
        first, last = (bisect_right(self._bounds, position) - 1 for position in (start, end))
        tokens = self._tokens[self._bounds[first] : self._bounds[last]]
        return Texts(tokens, *self._columns[:, first:last])


class _Graph:
    def __init__(
        self, model: TextEncoder, rows: int, device: torch.device, capturer: GraphCapturer
    ) -> None:
        sizes = [rows, rows, model.plan_room(rows), *[min(rows, _GRAPH_TEXTS)] * 2]
        self._starts: Sequence[int] = [0, *accumulate(sizes[:-1])]
        self._words = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        inputs = Inputs(*self._words.split_with_sizes(sizes))

        def step() -> None:
            self._features = model(inputs)

        self._replay: Callable[[int], None] = capturer.capture(step)

    def run(self, inputs: Inputs[Ints]) -> Tensor:
        staged = np.zeros(len(self._words), np.int32)
        for start, words in zip(self._starts, inputs, strict=True):
            staged[start : start + len(words)] = words
        overwrite(self._words, [staged])
        self._replay(len(inputs.tokens))
        return self._features[: len(inputs.first_rows)]
