import pytest
import torch

from pelton_kernels.cpu import CpuOps, instruction_sets
from pelton_kernels.deltanet import DeltaSizes
from pelton_kernels.mamba import MambaSizes
from pelton_kernels.reference import ReferenceOps
from tests.kernels.recurrences import DeltaNet, Mamba, check_recurrence, check_sigmoid_gate

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def back_ends(dtype):
    yield ReferenceOps()
    for name in instruction_sets():
        yield CpuOps(dtype, threads=2, instruction_set=name)


@DTYPES
@pytest.mark.parametrize(
    "sizes", [(1, 2, 128, 128, 4), (2, 6, 7, 37, 3), (3, 3, 16, 4, 2)], ids=str
)
def test_deltanet_matches_transformers_with_the_same_bits_by_any_path(sizes, dtype):
    for ops in back_ends(dtype):
        check_recurrence(DeltaNet(ops, DeltaSizes(*sizes), dtype))


@DTYPES
@pytest.mark.parametrize(
    ("sizes", "is_bare"),
    [((4, 80, 2, 128, 4), False), ((6, 37, 3, 21, 3), False), ((9, 32, 1, 16, 2), True)],
    ids=str,
)
def test_mamba_matches_transformers_with_the_same_bits_by_any_path(sizes, is_bare, dtype):
    for ops in back_ends(dtype):
        check_recurrence(Mamba(ops, MambaSizes(*sizes), dtype, is_bare=is_bare))


@DTYPES
def test_a_sigmoid_gates_each_value_or_each_row(dtype):
    for ops in back_ends(dtype):
        check_sigmoid_gate(ops, dtype)
