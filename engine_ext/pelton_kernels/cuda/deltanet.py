"""The gated delta rule, and the gates that come with it. Their work is listed on the device."""

import torch
from torch import Tensor

from pelton_kernels.build import KernelError
from pelton_kernels.cuda.native import empty, kernels
from pelton_kernels.deltanet import DeltaRule, DeltaSizes, States, StateWork

_HEAD_SIZE = 128
_TAPS = 4


class CudaDeltaNet:
    def gated_delta_rule(
        self, x: Tensor, rates: Tensor, rule: DeltaRule, states: States, work: StateWork
    ) -> Tensor:
        sizes, rows = rule.sizes, len(x)
        updates = x.new_empty(rows, sizes.update_floats + sizes.keys, dtype=torch.float32)
        out = empty(rows, sizes.values)
        kernels.gated_delta_rule((x, rates, rule[1:], states, work, updates, out), rows)
        return out

    def sigmoid_gate(self, x: Tensor, gates: Tensor, per_row: bool = False) -> Tensor:
        out = torch.empty_like(x)
        kernels.sigmoid_gate(x, gates, per_row, out)
        return out


def check_deltanet(sizes: DeltaSizes) -> None:
    if (sizes.key_size, sizes.value_size, sizes.taps) != (_HEAD_SIZE, _HEAD_SIZE, _TAPS):
        raise KernelError(
            f"the GPU kernels take recurrent heads of {_HEAD_SIZE} by {_HEAD_SIZE} with a "
            f"convolution of {_TAPS}, not {sizes.key_size} by {sizes.value_size} with "
            f"{sizes.taps}; this model runs with --device cpu"
        )
