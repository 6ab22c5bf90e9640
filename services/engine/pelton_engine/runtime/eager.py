"""Runs a step eagerly: one that no recording fits, or that scores a prompt."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from pelton_engine.model.step import Wanted
from pelton_engine.runtime.batch import Rows
from pelton_engine.runtime.cache.store import Store, bind_all
from pelton_engine.runtime.forward import Forward
from pelton_engine.runtime.sampling.sampler import LogprobReport, Sampler
from pelton_engine.runtime.transfer import upload
from pelton_kernels.types import Batch, Flags, Ints, Residual


class EagerRunner:
    def __init__(
        self, forward: Forward, sampler: Sampler, block_tables: Tensor, stores: Sequence[Store]
    ) -> None:
        self._stores = stores
        self._forward = forward
        self._sampler = sampler
        self._block_tables = block_tables

    def run(
        self, rows: Rows, indices: Ints | None, wanted: Rows, scored: Flags, settings: Ints
    ) -> list[LogprobReport]:
        """Scores the `wanted` rows that are `scored`, and samples the others."""
        if not len(wanted.tokens):  # the ops take at least one row
            indices, wanted = rows.last()
        inputs = self._inputs(rows, rows.tokens, False)
        narrowed = None if indices is None else Wanted(*self._inputs(wanted, indices, True))
        stream, reports = self._forward.decode(*inputs, narrowed), []
        if scored.any():
            reports = self._score(stream, wanted, _where(scored))
            stream = stream.take(*self._upload(_where(~scored)))
        if len(settings):
            self._forward.sample(stream, *self._upload(settings))
        return reports

    def _inputs(
        self, rows: Rows, extra: Ints, narrowed: bool
    ) -> tuple[Tensor, Batch, dict[str, Any]]:
        words, kernels = self._forward.ops.plan_attention(rows.spans, rows.prefixes)
        stored = [store.words(rows, len(rows.tokens), narrowed) for store in self._stores]
        uploaded = self._upload(extra, rows.positions, rows.slots, rows.cache_rows, *stored, words)
        device_extra, positions, slots, cache_rows, *device_stored, work = uploaded
        batch = Batch(positions, slots, cache_rows, self._block_tables, work, kernels)
        return device_extra, batch, bind_all(self._stores, device_stored, batch)

    def _score(self, stream: Residual, rows: Rows, scored: Ints) -> list[LogprobReport]:
        """In slices, so that scoring a prompt needs no more logits than a decode step."""
        reports, spans, most = [], rows.span_of_row(), len(self._forward.logits)
        for first in range(0, len(scored), most):
            part = scored[first : first + most]
            slots = rows.slots[part]
            targets = self._sampler.next_prompt_tokens(slots, rows.positions[part])
            indices, chosen = self._upload(part, targets)
            logits = self._forward.project(stream.take(indices))
            reports += self._sampler.report(logits, chosen, slots, spans[part], prompt=True)
        return reports

    def _upload(self, *arrays: Ints) -> list[Tensor]:
        return upload(arrays, self._block_tables.device)


def _where(mask: Flags) -> Ints:
    return np.flatnonzero(mask).astype(np.int32)
