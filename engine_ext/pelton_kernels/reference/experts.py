"""Mixtures of experts."""

import torch
from torch import Tensor

from pelton_kernels.types import Batch, Experts
from pelton_kernels.unfused import Unfused
from pelton_kernels.weights import Weight


class ReferenceExperts(Unfused):
    def mix_experts(
        self, x: Tensor, experts: Experts, batch: Batch, extra: Tensor | None = None
    ) -> Tensor:
        chosen, weights = route(self.linear(x, experts.router), experts)
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, places = torch.where(chosen == expert)
            gated = self.gated_linear(x[rows], _part(experts.gate_up, expert, experts.count))
            y = self.linear(gated, _part(experts.down, expert, experts.count))
            total[rows] += weights[rows, places, None] * y.float()
        return (total if extra is None else total + extra.float()).to(x.dtype)


def route(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each row's experts, likeliest first, and their weights."""
    ranked, order = logits[:, : experts.count].float().sort(dim=1, descending=True, stable=True)
    weighed = ranked[:, : experts.chosen] if experts.renormalizes else ranked
    return order[:, : experts.chosen], weighed.softmax(1)[:, : experts.chosen]


def _part(weight: Weight, expert: int, count: int) -> Weight:
    height = len(weight.values) // count
    rows = slice(expert * height, (expert + 1) * height)
    scales = None if weight.scales is None else weight.scales[rows]
    return Weight(weight.values[rows], weight.format, scales)
