"""The ops of a layer, other than attention. Each is one call of the binding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pelton_kernels.cpu.native import Native
from pelton_kernels.cpu.packing import Packer
from pelton_kernels.deltanet import DeltaRule
from pelton_kernels.lora import LoraWeights, RowAdapters
from pelton_kernels.mamba import MambaRule
from pelton_kernels.recurrence import States, StateWork
from pelton_kernels.types import SILU, Activation, Batch, Experts, Heads, Norm, Pointwise
from pelton_kernels.unfused import Unfused
from pelton_kernels.weights import FORMAT_CODES, Weight


class CpuLayers(Unfused):
    _native: Native

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._packer = Packer()

    def pack(self, weight: Weight) -> Weight:
        return self._packer.pack(weight)

    def is_repeatable(self, weights: Sequence[Weight], most_rows: int) -> bool:
        return True

    def begin_step(
        self, tokens: Tensor, pending: Tensor, table: Weight, scale: float, batch: Batch
    ) -> Tensor:
        lookup = (tokens, pending, _fields(table), scale)
        return self._native.tensor("begin_step", *lookup, batch.tensors, self._dtype)

    def linear(self, x: Tensor, weight: Weight, out: Tensor | None = None) -> Tensor:
        return self._native.tensor("linear", x, _fields(weight), None, Pointwise.IDENTITY, out)

    def gated_linear(self, x: Tensor, weight: Weight, activation: Activation = SILU) -> Tensor:
        return self._native.tensor(
            "linear", x, _fields(weight), activation, Pointwise.IDENTITY, None
        )

    def pointwise_gemm(
        self, x: Tensor, weight: Weight, function: Pointwise, norm: Norm | None = None
    ) -> Tensor:
        return self._native.tensor(
            "linear", self.normed(x, norm), _fields(weight), None, function, None
        )

    def pointwise(self, x: Tensor, function: Pointwise) -> Tensor:
        self._native("pointwise", x, function)
        return x

    def add_rms_norm(
        self,
        residual: Tensor,
        pending: Tensor | None,
        norm: Norm | None,
        post_norm: Norm | None = None,
        scale: Tensor | None = None,
    ) -> Tensor:
        return self._native.tensor("add_rms_norm", residual, pending, post_norm, scale, norm)

    def gate_ple(
        self, gate: Tensor, projected: Tensor, looked_up: Tensor, norm: Norm, activation: Activation
    ) -> Tensor:
        return self._native.tensor("gate_ple", gate, projected, looked_up, norm, activation)

    def copy_rows(self, source: Tensor, out: Tensor, scale: float) -> None:
        self._native("copy_rows", source, out, scale)

    def cap_logits(self, logits: Tensor, cap: float) -> None:
        self._native("cap_logits", logits, cap)

    def rope_and_cache(self, qkv: Tensor, heads: Heads, kv: Tensor, batch: Batch) -> Tensor:
        return self._native.tensor("rope_and_cache", qkv, heads, kv, batch.tensors)

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return self._native.tensor("activate", gate_up, activation)

    def lora_linear(
        self, x: Tensor, weight: Weight, factors: LoraWeights, rows: RowAdapters
    ) -> Tensor:
        product = self.linear(x, weight)
        self._native("add_lora", product, x, *factors, *rows)
        return product

    def moe(
        self,
        x: Tensor,
        experts: Experts,
        batch: Batch,
        extra: Tensor | None = None,
        routed: Tensor | None = None,
    ) -> Tensor:
        """A replay skips the rows that pad it, so the kernel needs no batch to tell them apart."""
        weights = map(_fields, (experts.router, experts.gate_up, experts.down))
        routing = (experts.count, experts.chosen, experts.renormalizes)
        own = experts.activation
        activation = (None, own) if isinstance(own, Pointwise) else (own, Pointwise.IDENTITY)
        rest = (x if routed is None else routed, experts.gains, experts.score_bias)
        return self._native.tensor("moe", x, *weights, *routing, extra, *activation, *rest)

    def gated_delta_rule(
        self, x: Tensor, rates: Tensor, rule: DeltaRule, states: States, work: StateWork
    ) -> Tensor:
        return self._native.tensor("gated_delta_rule", x, rates, rule[1:], states, work)

    def mamba2(self, x: Tensor, rule: MambaRule, states: States, work: StateWork) -> Tensor:
        return self._native.tensor("mamba2", x, rule[1:], states, work)

    def sigmoid_gate(self, x: Tensor, gates: Tensor, per_row: bool = False) -> Tensor:
        return self._native.tensor("sigmoid_gate", x, gates, per_row)


def _fields(weight: Weight) -> tuple[object, ...]:
    groups = (weight.group, FORMAT_CODES.get(weight.format, 0), weight.zeros, weight.order)
    return weight.values, weight.scales, weight.bias, *groups, weight.row_scales
