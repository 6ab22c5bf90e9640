import pytest
import torch

from pelton_kernels.cpu import CpuOps, instruction_sets


@pytest.fixture(params=["portable", "avx2", "avx512", "avx512_bf16"])
def instruction_set(request):
    if request.param not in instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])
def dtype(request):
    return request.param


@pytest.fixture
def ops(instruction_set, dtype):
    return CpuOps(dtype, threads=3, instruction_set=instruction_set)
