"""Mixtures of experts."""

import torch
from torch import Tensor

from pelton_kernels.reference.gemm import ReferenceGemm
from pelton_kernels.types import Batch, Experts, Pointwise


class ReferenceMoe(ReferenceGemm):
    def moe(
        self,
        x: Tensor,
        experts: Experts,
        batch: Batch,
        extra: Tensor | None = None,
        routed: Tensor | None = None,
    ) -> Tensor:
        chosen, weights = route(
            self.linear(x if routed is None else routed, experts.router), experts
        )
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, places = torch.where(chosen == expert)
            gate_up = experts.gate_up.expert(expert, experts.count)
            if isinstance(experts.activation, Pointwise):
                gated = self.pointwise_gemm(x[rows], gate_up, experts.activation)
            else:
                gated = self.gated_linear(x[rows], gate_up, experts.activation)
            y = self.linear(gated, experts.down.expert(expert, experts.count))
            total[rows] += weights[rows, places, None] * y.float()
        return (total if extra is None else total + extra.float()).to(x.dtype)


def route(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each row's experts, likeliest first, and their weights."""
    logits, bias = logits[:, : experts.count].float(), experts.score_bias
    ranked, order = (logits if bias is None else logits.sigmoid() + bias).sort(
        dim=1, descending=True, stable=True
    )
    chosen = order[:, : experts.chosen]
    if bias is None:
        weighed = ranked[:, : experts.chosen] if experts.renormalizes else ranked
        weights = weighed.softmax(1)[:, : experts.chosen]
    else:
        weights = logits.gather(1, chosen).sigmoid()
        weights /= weights.sum(1, keepdim=True) + 1e-20 if experts.renormalizes else 1
    return chosen, weights if experts.gains is None else weights * experts.gains[chosen]
