import pytest
import torch

from pelton_kernels.deltanet import DeltaSizes
from tests.kernels.cuda.inputs import cuda_ops
from tests.kernels.recurrences import check_deltanet, check_sigmoid_gate

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("heads", [(1, 1), (2, 6), (16, 32)], ids=str)
def test_the_recurrence_matches_transformers_with_the_same_bits_by_any_path(heads):
    check_deltanet(cuda_ops(), DeltaSizes(*heads, 128, 128, 4), torch.bfloat16, "cuda")


def test_a_sigmoid_gates_each_value_or_each_row():
    check_sigmoid_gate(cuda_ops(), torch.bfloat16, "cuda")
