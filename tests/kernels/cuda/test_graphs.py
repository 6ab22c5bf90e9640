import gc

import pytest
import torch

from tests.kernels.cuda.inputs import cuda_ops

pytestmark = pytest.mark.gpu


def run_out_of_memory():
    torch.empty(2**42, device="cuda")


def refuse():
    raise RuntimeError("no plan fits")


@pytest.mark.parametrize("fail", [run_out_of_memory, refuse])
def test_a_step_that_fails_as_it_is_recorded_leaves_the_gpu_usable(fail):
    ops, count = cuda_ops(), torch.zeros(1, device="cuda")

    def failing():
        count.add_(1)
        if torch.cuda.is_current_stream_capturing():
            fail()

    replay = ops.graphs.capture(lambda: count.add_(1))
    with pytest.raises(RuntimeError, match=r"out of memory|no plan fits"):
        ops.graphs.capture(failing)
    torch.cuda.synchronize()
    count.zero_()
    replay(1)
    assert count.item() == 1


def test_a_recording_outlasts_the_garbage_of_a_dropped_engine():
    ops, count = cuda_ops(), torch.zeros(1, device="cuda")
    ops.graphs.capture(lambda: count.add_(1))  # the first graph is never freed
    dropped = [
        ops.graphs.capture(lambda: count.add_(1)),
        ops.share(torch.zeros(4096, dtype=torch.int32)),
    ]

    def step():
        if torch.cuda.is_current_stream_capturing():
            cycle = [dropped.pop(), dropped.pop()]
            cycle.append(cycle)
            del cycle
            dropped.extend([] for _ in range(50_000))  # enough to set off a collection
        count.add_(1)

    replay = ops.graphs.capture(step)
    count.zero_()
    replay(1)
    assert count.item() == 1 and gc.isenabled()
