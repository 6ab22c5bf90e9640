"""Mixtures of experts. The routing stays on the device, so launches do not depend on it."""

import torch
from torch import Tensor

from pelton_kernels.build import KernelError
from pelton_kernels.cuda.native import Epilogue, empty, kernels, norm_fields
from pelton_kernels.cuda.projection_plans import Product, plan_experts
from pelton_kernels.cuda.projections import CudaProjections
from pelton_kernels.types import SILU, Batch, Experts, Norm, Residual
from pelton_kernels.weights import Format, Weight

_MAX_EXPERTS = 512
_MAX_CHOSEN = 32
_CHOICE_WORDS, _TILE_WORDS = 3, 2


class CudaExperts(CudaProjections):
    def __init__(self) -> None:
        super().__init__()
        self._tallies = torch.zeros(_MAX_EXPERTS + 1, dtype=torch.int32, device="cuda")

    def mix_experts(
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

    def project_experts(
        self,
        stream: Residual,
        norm: Norm,
        experts: Experts,
        batch: Batch,
        extra: Tensor | None = None,
    ) -> None:
        if self._fuses_norm(stream, norm):
            results = self._run_experts(stream.values, norm, experts, batch)
        else:
            results = self._run_experts(self.add_rms_norm(stream, norm), None, experts, batch)
        kernels.combine_rows(*results, extra, True, stream.values)

    def _run_experts(
        self,
        x: Tensor,
        norm: Norm | None,
        experts: Experts,
        batch: Batch,
        routed: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        """The choices, where each expert's pairs start, each pair's result, biases and gains."""
        if experts.count > _MAX_EXPERTS or experts.chosen > _MAX_CHOSEN:
            raise KernelError(
                f"the GPU kernels take up to {_MAX_CHOSEN} of {_MAX_EXPERTS} experts, not "
                f"{experts.chosen} of {experts.count}; this model runs with --device cpu"
            )
        (rows, hidden), width = x.shape, experts.down.values.shape[1]
        pairs, fp8 = rows * experts.chosen, experts.down.format is Format.FP8
        product = Product(rows, 2 * width, hidden, norm is not None, fp8)
        plans = plan_experts(self.card, product, experts.count, experts.chosen)
        new = self._tallies.new_empty
        routing = new(rows, experts.chosen, _CHOICE_WORDS), new(experts.count)
        tiles = new(plans.most_tiles, _TILE_WORDS)
        sources = None if norm else new(pairs)  # a product that norms has one row for every pair
        gates = experts.activation == SILU and experts.gate_up.bias is None  # in the product

        def multiply(x: Tensor, weight: Weight, plan: tuple[int, ...], first: bool) -> Tensor:
            epilogue = Epilogue.GATE if first and gates else Epilogue.STORE
            out = empty(pairs, (width if gates else 2 * width) if first else hidden)
            operands = (
                x,
                weight.values,
                weight.scales,
                *norm_fields(norm if first else None),
                plan,
            )
            groups = (tiles, not first, sources if first else None, experts.count)
            kernels.project_groups(*operands, epilogue, out, *groups)
            return out

        if norm:
            logits = empty(rows, experts.router.values.shape[0])
            self.project_logits(Residual(x), norm, experts.router, logits)
        else:
            logits = self.linear(x if routed is None else routed, experts.router)
        router = (logits, experts.renormalizes, batch.slots, batch.padding_slot, self._tallies)
        kernels.route_rows(*routing, *router, tiles, plans.tile_rows)
        if sources is not None:
            kernels.place_rows(*routing, sources)
        x = multiply(x, experts.gate_up, plans.gate_up, first=True)
        if not gates:
            gate_up, x = x, empty(pairs, width)
            kernels.activate_pairs(*routing, gate_up, experts.gate_up.bias, experts.activation, x)
        results = multiply(x, experts.down, plans.down, first=False)
        return *routing, results, experts.down.bias, experts.gains
