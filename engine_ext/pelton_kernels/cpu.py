"""The ops on the CPU, as kernels from csrc/cpu."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from pelton_kernels import build
from pelton_kernels.cpu_packing import Packer
from pelton_kernels.cpu_threads import default_threads
from pelton_kernels.ops import Ops
from pelton_kernels.types import Batch, Heads, Ints, LogProbabilities, Norm, Residual, Spans

_native = torch.ops.pelton_cpu


def instruction_sets() -> list[str]:
    """The vector code that this processor can run, slowest first."""
    build.load("cpu")
    return list(_native.instruction_sets())


class CpuOps(Ops):
    """Within a page, keys lie transposed, so only these ops can read the pool that they write."""

    graph_sizes = (16, 64, 256, 1024)  # few will do, since a replay skips the rows that pad it

    def __init__(
        self,
        dtype: torch.dtype,
        *,
        quantize: bool = False,
        threads: int | None = None,
        instruction_set: str | None = None,
    ) -> None:
        runnable = instruction_sets()
        self.instruction_set = instruction_set or runnable[-1]
        self.threads = threads or default_threads()
        self._dtype = dtype
        self._packer = Packer(quantize)
        self._backend = _native.open_backend(self.instruction_set, self.threads)
        self._work: tuple[Tensor, ...] = ()  # of the latest step

    def pack(self, weight: Tensor) -> Tensor:
        return self._packer.pack(weight)

    def is_repeatable(self, weights: Sequence[Tensor]) -> bool:
        return True

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """`step` may compute only through these ops. Recording it runs nothing."""
        _native.start_recording(self._backend)
        try:
            step()
        finally:
            recording = _native.finish_recording(self._backend)
        (live_rows,) = self._work

        # The recording has only addresses: `step` keeps their tensors alive.
        def replay(_owner: object = step) -> None:
            _native.replay(self._backend, recording, int(live_rows))

        return replay

    def plan_recorded_attention(self, spans: Spans | None) -> tuple[Ints, ...]:
        """The kernel divides its own work. A replay needs only the count of rows to run."""
        return (np.array([0 if spans is None else spans.lengths.sum()], np.int32),)

    def begin_step(
        self, tokens: Tensor, last_tokens: Tensor, table: Tensor, batch: Batch
    ) -> Tensor:
        self._work = batch.attention_work
        return self._run("begin_step", tokens, last_tokens, table, _tensors(batch), self._dtype)

    def linear(self, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        return self._run("linear", x, weight, False, out)

    def add_rms_norm(self, stream: Residual, norm: Norm) -> Tensor:
        pending, stream.pending = stream.pending, None
        return self._run("add_rms_norm", stream.values, pending, norm.weight, norm.eps)

    def rope_and_cache(self, qkv: Tensor, heads: Heads, kv: Tensor, batch: Batch) -> Tensor:
        norms = (*_optional(heads.query_norm), *_optional(heads.key_norm))
        arguments = (qkv, heads.turns, heads.bias, *norms, kv, _tensors(batch))
        return self._run("rope_and_cache", *arguments)

    def attention(self, q: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        return self._run("attention", q, kv, _tensors(batch))

    def sample(
        self,
        logits: Tensor,
        settings: Tensor,
        last_tokens: Tensor,
        out: Tensor,
        allowed: Tensor | None = None,
    ) -> None:
        _native.sample(self._backend, logits, settings, last_tokens, out, allowed)

    def log_probabilities(self, logits: Tensor, chosen: Tensor, count: int) -> LogProbabilities:
        return LogProbabilities(*_native.log_probabilities(self._backend, logits, chosen, count))

    def project_gated(self, stream: Residual, norm: Norm, weight: Tensor) -> Tensor:
        return self._run("linear", self.add_rms_norm(stream, norm), weight, True, None)

    def _run(self, op: str, *arguments: object) -> Tensor:
        result: Tensor = getattr(_native, op)(self._backend, *arguments)
        return result


def _tensors(batch: Batch) -> list[Tensor]:
    return [batch.positions, batch.slots, batch.cache_rows, batch.block_tables]


def _optional(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, norm.eps)
