"""Matrix products, and what comes before and after them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pelton_kernels.cpu.native import Native, batch_tensors, norm_fields, weight_fields
from pelton_kernels.cpu.packing import Packer
from pelton_kernels.types import Batch, Heads, Norm, Residual
from pelton_kernels.unfused import Unfused
from pelton_kernels.weights import Weight


class CpuProjections(Unfused):
    _native: Native

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._packer = Packer()

    def pack(self, weight: Weight) -> Weight:
        return self._packer.pack(weight)

    def is_repeatable(self, weights: Sequence[Weight], most_rows: int) -> bool:
        return True

    def begin_step(
        self, tokens: Tensor, last_tokens: Tensor, table: Weight, scale: float, batch: Batch
    ) -> Tensor:
        lookup = (tokens, last_tokens, table.values, table.scales, scale)
        return self._run("begin_step", *lookup, batch_tensors(batch), self._dtype)

    def linear(self, x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor:
        return self._run("linear", x, *weight_fields(weight), False, out)

    def gated_linear(self, x: Tensor, weight: Weight) -> Tensor:
        return self._run("linear", x, *weight_fields(weight), True, None)

    def add_rms_norm(self, stream: Residual, norm: Norm) -> Tensor:
        pending, stream.pending = stream.pending, None
        return self._run("add_rms_norm", stream.values, pending, *norm_fields(norm))

    def rope_and_cache(self, qkv: Tensor, heads: Heads, kv: Tensor, batch: Batch) -> Tensor:
        turns = (heads.query_turns, heads.key_turns)
        norms = (*norm_fields(heads.query_norm), *norm_fields(heads.key_norm))
        arguments = (qkv, *turns, heads.bias, *norms, kv, batch_tensors(batch))
        return self._run("rope_and_cache", *arguments)

    def _run(self, op: str, *arguments: object) -> Tensor:
        result: Tensor = self._native(op, *arguments)
        return result
