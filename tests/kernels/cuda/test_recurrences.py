import pytest
import torch

from pelton_kernels.deltanet import DeltaSizes
from pelton_kernels.mamba import MambaSizes
from tests.kernels.cuda.inputs import cuda_ops
from tests.kernels.recurrences import DeltaNet, Mamba, check_recurrence, check_sigmoid_gate

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("heads", [(1, 1), (2, 6), (16, 32)], ids=str)
def test_deltanet_matches_transformers_with_the_same_bits_by_any_path(heads):
    check_recurrence(DeltaNet(cuda_ops(), DeltaSizes(*heads, 128, 128, 4), torch.bfloat16, "cuda"))


@pytest.mark.parametrize(("likeness", "scale"), [(0, 1), (3, 1), (0, 0.003), (0, 100)])
def test_deltanet_has_those_bits_in_steps_of_many_rows_too(likeness, scale):
    """Keys that are alike cancel each other's corrections, and float16 has a narrow range."""
    run = DeltaNet(cuda_ops(), DeltaSizes(2, 6, 128, 128, 4), torch.bfloat16, "cuda")
    run.x, run.rates = (run.noise(1100, x.shape[1]).bfloat16() for x in (run.x, run.rates))
    mixed = run.x[:, : run.sizes.channels]
    mixed.copy_((mixed + likeness * mixed[0]) * scale)
    [whole] = run.step((0, 0, 1100))
    run.assert_right(whole)
    assert run.step((1, 0, 301))[0].equal(whole[:301])
    begun, continued = run.step((2, 0, 3), (1, 301, 1000))
    assert begun.equal(whole[:3]) and continued.equal(whole[301:1000])
    decoded, chunk = run.step((1, 1000, 1001), (2, 3, 700))
    assert decoded.equal(whole[1000:1001]) and chunk.equal(whole[3:700])


@pytest.mark.parametrize(
    ("sizes", "is_bare"),
    [
        ((64, 64, 8, 128), False),  # Nemotron 3 Nano
        ((32, 80, 2, 128), False),  # a rank of Nemotron Nano 2
        ((128, 64, 1, 128), False),  # Granite 4 H Small
        ((6, 32, 1, 256), False),
        ((12, 16, 3, 128), True),
    ],
    ids=str,
)
def test_mamba_matches_transformers_with_the_same_bits_by_any_path(sizes, is_bare):
    run = Mamba(cuda_ops(), MambaSizes(*sizes, 4), torch.bfloat16, "cuda", is_bare=is_bare)
    check_recurrence(run)


def test_mamba_has_the_same_bits_in_a_large_step():
    """There a thread takes several rows through the convolution."""
    small, large = (
        Mamba(cuda_ops(), MambaSizes(8, 80, 2, 128, 4), torch.bfloat16, "cuda") for _ in range(2)
    )
    large.padding = 601
    check_recurrence(large)
    large.standing = dict(small.standing)
    assert large.step((0, 0, 70))[0].equal(small.step((0, 0, 70))[0])


def test_a_sigmoid_gates_each_value_or_each_row():
    check_sigmoid_gate(cuda_ops(), torch.bfloat16, "cuda")
