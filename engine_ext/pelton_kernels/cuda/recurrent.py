"""The recurrences, and the gates that come with them. Their work is listed on the device."""

import torch
from torch import Tensor

from pelton_kernels.build import KernelError
from pelton_kernels.cuda.native import empty, kernels
from pelton_kernels.deltanet import HEAD_SCALARS, DeltaRule, DeltaSizes
from pelton_kernels.mamba import MambaRule, MambaSizes
from pelton_kernels.recurrence import States, StateWork

_DELTA_SIZE = 128
_STATE_SIZES = (128, 256)
_WARP_COLUMNS, _BLOCK_COLUMNS = 16, 64
_WIDEST_GROUP = 8192
_TAPS = 4


class CudaRecurrent:
    def gated_delta_rule(
        self, x: Tensor, rates: Tensor, rule: DeltaRule, states: States, work: StateWork
    ) -> Tensor:
        sizes, rows = rule.sizes, len(x)
        floats = sizes.channels // 2 + HEAD_SCALARS * sizes.value_heads  # q, k and v are float16
        updates = x.new_empty(rows, floats, dtype=torch.float32)
        out = empty(rows, sizes.values)
        kernels.gated_delta_rule((x, rates, rule[1:], states, work, updates, out), rows)
        return out

    def mamba2(self, x: Tensor, rule: MambaRule, states: States, work: StateWork) -> Tensor:
        rows = len(x)
        updates, out = empty(rows, rule.sizes.update_width), empty(rows, rule.sizes.values)
        kernels.mamba2((x, rule[1:], states, work, updates, out), rows)
        return out

    def sigmoid_gate(self, x: Tensor, gates: Tensor, per_row: bool = False) -> Tensor:
        out = torch.empty_like(x)
        kernels.sigmoid_gate(x, gates, per_row, out)
        return out


def check_recurrence(sizes: DeltaSizes | MambaSizes) -> None:
    _, rows, columns = sizes.matrices
    if sizes.taps != _TAPS:
        problem = f"a recurrent layer's convolution of {_TAPS}, not {sizes.taps}"
    elif isinstance(sizes, DeltaSizes):
        if rows == columns == _DELTA_SIZE:
            return
        problem = f"recurrent heads of {_DELTA_SIZE} by {_DELTA_SIZE}, not {rows} by {columns}"
    elif rows not in _STATE_SIZES:
        problem = f"a Mamba-2 state size of {' or '.join(map(str, _STATE_SIZES))}, not {rows}"
    elif columns % _WARP_COLUMNS or sizes.values // sizes.groups % _BLOCK_COLUMNS:
        problem = (
            f"Mamba-2 heads of a multiple of {_WARP_COLUMNS} in groups of a multiple of "
            f"{_BLOCK_COLUMNS}, not {columns} in {sizes.values // sizes.groups}"
        )
    elif sizes.values > _WIDEST_GROUP * sizes.groups:
        problem = f"Mamba-2 groups of up to {_WIDEST_GROUP}, not {sizes.values // sizes.groups}"
    else:
        return
    raise KernelError(f"the GPU kernels take {problem}; this model runs with --device cpu")
