import pytest
import torch

from pelton_kernels.cpu import CpuOps, instruction_sets
from pelton_kernels.deltanet import DeltaSizes
from pelton_kernels.reference import ReferenceOps
from tests.kernels.recurrences import check_deltanet, check_sigmoid_gate

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def back_ends(dtype):
    yield ReferenceOps()
    for name in instruction_sets():
        yield CpuOps(dtype, threads=2, instruction_set=name)


@DTYPES
@pytest.mark.parametrize(
    "sizes", [(1, 2, 128, 128, 4), (2, 6, 7, 37, 3), (3, 3, 16, 4, 2)], ids=str
)
def test_the_recurrence_matches_transformers_with_the_same_bits_by_any_path(sizes, dtype):
    for ops in back_ends(dtype):
        check_deltanet(ops, DeltaSizes(*sizes), dtype)


@DTYPES
def test_a_sigmoid_gates_each_value_or_each_row(dtype):
    for ops in back_ends(dtype):
        check_sigmoid_gate(ops, dtype)
