"""Mixtures of experts. The routing stays on the device, so launches do not depend on it."""

from typing import NamedTuple

import torch
from torch import Tensor

from pelton_kernels.build import KernelError
from pelton_kernels.cuda.gemm import quant
from pelton_kernels.cuda.gemm.dense_plans import Card, Gemm, plan_experts
from pelton_kernels.cuda.gemm.launch import CudaGemm
from pelton_kernels.cuda.gemm.operands import Epilogue, Operands, Output, gated_output
from pelton_kernels.cuda.gemm.quant_plans import most_tile_tokens
from pelton_kernels.cuda.native import empty, kernels
from pelton_kernels.types import Activation, Batch, Experts, Norm, Pointwise
from pelton_kernels.weights import Weight

_MAX_EXPERTS = 512
_MAX_CHOSEN = 32
_CHOICE_WORDS, _TILE_WORDS = 3, 2


class _Pairs(NamedTuple):
    """Of a row and an expert, as the routing has listed them on the device."""

    card: Card
    experts: int
    total: int
    tiles: Tensor
    tile_rows: int  # at most

    def multiply(
        self,
        x: Tensor,
        weight: Weight,
        plan: tuple[int, ...],
        activation: Activation | Pointwise | None = None,
        norm: Norm | None = None,
        sources: Tensor | None = None,
        settled: bool = False,
    ) -> Tensor:
        """`Groups` in launchers.h explains `sources` and `settled`.

        Only a gated activation adds the weight's bias.
        """
        if weight.group:
            live = max(min(self.total, self.experts), self.total // self.tile_rows)
            plan = quant.plan(self.card, weight, self.tile_rows, live, self.experts)
        # TMA takes only rows that lie together. One row stands for them all.
        takes_runs = bool(weight.group) and self.card.hopper
        if weight.order is not None or (takes_runs and sources is not None and x.shape[0] > 1):
            gathered = x.new_empty(self.total, weight.shape[1])
            groups = (self.tiles, False, sources)
            kernels.gather_inputs(x, weight.order, groups, self.tile_rows, gathered)
            x, sources, settled = gathered, None, True
        operands, outputs = Operands(x, weight, norm, plan), len(weight.values) // self.experts
        out = x.new_empty(self.total, _width(outputs, activation))
        groups = (self.tiles, settled, None if takes_runs else sources)
        if isinstance(activation, Pointwise):
            return operands.pointwise(out, activation, self.experts, groups)
        output = (
            gated_output(out, activation, weight.bias)
            if activation
            else Output(Epilogue.STORE, out)
        )
        operands.multiply(output, self.experts, groups)
        return out


def check_experts(count: int, chosen: int) -> None:
    if count > _MAX_EXPERTS or chosen > _MAX_CHOSEN:
        raise KernelError(
            f"the GPU kernels take up to {_MAX_CHOSEN} of {_MAX_EXPERTS} experts, not "
            f"{chosen} of {count}; this model runs with --device cpu"
        )


def _width(outputs: int, activation: Activation | Pointwise | None) -> int:
    return outputs // 2 if isinstance(activation, Activation) else outputs


class CudaMoe(CudaGemm):
    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self._tallies = empty(_MAX_EXPERTS + 1, dtype=torch.int32).zero_()

    def moe(
        self,
        x: Tensor,
        experts: Experts,
        batch: Batch,
        extra: Tensor | None = None,
        routed: Tensor | None = None,
    ) -> Tensor:
        out = torch.empty_like(x)
        kernels.combine_rows(*self._run_experts(x, None, experts, batch, routed), extra, False, out)
        return out

    def residual_moe(
        self,
        x: Tensor,
        norm: Norm | None,
        experts: Experts,
        batch: Batch,
        extra: Tensor | None,
        residual: Tensor,
    ) -> None:
        if not self._fuses_norm(x, norm, experts.gate_up):
            x, norm = self.normed(x, norm), None
        kernels.combine_rows(*self._run_experts(x, norm, experts, batch), extra, True, residual)

    def _run_experts(
        self,
        x: Tensor,
        norm: Norm | None,
        experts: Experts,
        batch: Batch,
        routed: Tensor | None = None,
    ) -> tuple[object, ...]:
        """What `combine_rows` takes: the routing, each pair's result, and biases and gains."""
        check_experts(experts.count, experts.chosen)
        rows, hidden = x.shape
        outputs = experts.gate_up.values.shape[0] // experts.count
        pairs = rows * experts.chosen
        gate_up = Gemm(rows, outputs, hidden, norm is not None)
        width = _width(outputs, experts.activation)
        matrices = (each for each in (experts.gate_up, experts.down) if each.group)
        most_rows = min((most_tile_tokens(each.format) for each in matrices), default=rows)
        plans = plan_experts(self.card, gate_up, width, experts.count, experts.chosen, most_rows)
        new = self._tallies.new_empty
        routing = new(rows, experts.chosen, _CHOICE_WORDS), new(experts.count)
        tiles = new(plans.most_tiles, _TILE_WORDS)
        sources = None if norm else new(pairs)  # a GEMM that norms has one row for every pair

        if norm:
            logits = self.norm_gemm(x, norm, experts.router)
        else:
            logits = self.linear(x if routed is None else routed, experts.router)
        padding = (batch.slots, batch.padding_slot)
        weighing = (experts.renormalizes, experts.score_bias)
        router = (logits, experts.count, *weighing, *padding, self._tallies)
        kernels.route_rows(router, routing, (tiles, plans.tile_rows))
        if sources is not None:
            kernels.place_rows(routing, sources)
        listed = _Pairs(self.card, experts.count, pairs, tiles, min(rows, plans.tile_rows))
        x = listed.multiply(x, experts.gate_up, plans.gate_up, experts.activation, norm, sources)
        results = listed.multiply(x, experts.down, plans.down, settled=True)
        return routing, results, (experts.down.bias, experts.gains)
