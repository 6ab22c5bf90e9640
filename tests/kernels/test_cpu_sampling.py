"""The native sampler chooses the very tokens that the reference does."""

import numpy as np
import pytest
import torch

from pelton_kernels.cpu import CpuOps, instruction_sets
from pelton_kernels.reference import ReferenceOps
from pelton_kernels.types import SAMPLING_ROW
from tests.kernels.processors import add_processors


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def every_ops(dtype):
    return [CpuOps(dtype, threads=3, instruction_set=name) for name in instruction_sets()]


def random_settings(rows):
    random = np.random.default_rng(0)
    settings = np.zeros(rows, SAMPLING_ROW)
    settings["seed"] = random.integers(2**64, size=rows, dtype=np.uint64)
    settings["temperature"] = random.choice([0, 1e-40, 1e-6, 0.6, 1, 1, 2, 50], rows)
    settings["top_p"] = random.choice([0, 0.3, 0.9, 1, 1], rows)
    settings["min_p"] = random.choice([0, 0, 0, 0.05, 1], rows)
    settings["top_k"] = random.choice([0, 0, 1, 3, 40, 2**31 - 1], rows)
    settings["position"] = random.integers(100_000, size=rows)
    settings["slot"] = random.permutation(rows)
    return settings


def sample(ops, logits, processed=False):
    last_tokens, out = torch.full((2, len(logits)), -7, dtype=torch.int32)
    rows = random_settings(len(logits))
    _bitmasks, processors = add_processors(rows, logits.shape[1]) if processed else (None, None)
    settings = torch.from_numpy(rows.view(np.int32).reshape(len(rows), -1))
    ops.sample(logits, settings, last_tokens, out, processors)
    return out.tolist(), last_tokens.tolist(), processed and processors.histories.tolist()


@pytest.mark.parametrize(("rows", "vocab"), [(50, 1), (600, 19), (600, 1003), (40, 49_152)])
@pytest.mark.parametrize("kind", ["plain", "ties", "processed"])
def test_sampling_equals_the_reference(every_ops, dtype, rows, vocab, kind):
    logits = torch.full((rows, vocab + 5), torch.nan, dtype=dtype)[:, :vocab].normal_(std=2)
    if kind == "ties":
        logits.round_()
    if kind == "processed":
        logits[torch.rand(rows, vocab) < 0.2] = -torch.inf
    expected = sample(ReferenceOps(), logits, kind == "processed")
    for ops in every_ops:
        assert sample(ops, logits, kind == "processed") == expected, ops.instruction_set


def test_only_rows_that_are_not_finite_fail(every_ops, dtype):
    logits = torch.randn(4, 100).to(dtype)
    logits[0, 99], logits[1, 0], logits[2] = torch.nan, torch.inf, -torch.inf
    for ops in every_ops:
        assert [token < 0 for token in sample(ops, logits)[0]] == [True, True, True, False]


@pytest.mark.parametrize(("vocab", "count"), [(3, 3), (1003, 0), (49_152, 20)])
def test_log_probabilities_match_the_reference(every_ops, dtype, vocab, count):
    logits = (torch.randn(7, vocab) * 3).to(dtype)
    logits[0, 1], logits[1] = -torch.inf, logits[1].round()
    chosen = torch.tensor([1, -1, 0, 1, 2, 2, vocab - 1], dtype=torch.int32)
    expected = ReferenceOps().log_probabilities(logits, chosen, count)
    for ops in every_ops:
        actual = ops.log_probabilities(logits, chosen, count)
        torch.testing.assert_close(actual, expected)
        alone = ops.log_probabilities(logits[5:6], chosen[5:6], count)
        assert all(torch.equal(one, many[5:6]) for one, many in zip(alone, actual, strict=True))
