import time

import numpy as np
import pytest
import torch

from pelton_engine.grammar.bitmasks import Bitmasks, Stamp
from pelton_kernels.types import LATE, SAMPLING_ROW, LogitsProcessors
from tests.kernels.cuda.inputs import REFERENCE, cuda_ops, ints, randn
from tests.kernels.processors import add_processors, host_tensors

pytestmark = pytest.mark.gpu

FILTERS = [
    {"temperature": 0},
    {},
    {"temperature": 0.6, "top_p": 0.9},
    {"top_p": 0.3},
    {"top_p": 0},
    {"top_k": 1},
    {"top_k": 5},
    {"top_k": 300},
    {"top_k": 2000},
    {"min_p": 0.2},
    {"temperature": 1.4, "top_k": 40, "top_p": 0.8, "min_p": 0.02},
]


def rows_for(filters, seeds):
    rows = np.zeros(len(filters), SAMPLING_ROW)
    for index, chosen in enumerate(filters):
        for name, value in ({"temperature": 1, "top_p": 1} | chosen).items():
            rows[name][index] = value
    rows["seed"], rows["position"], rows["slot"] = seeds, 17, np.arange(len(rows))[::-1]
    return rows


def on_device(rows):
    return ints(rows.view(np.int32).reshape(len(rows), -1))


def settings_for(filters, seeds):
    return on_device(rows_for(filters, seeds))


def sample(ops, logits, settings, processors=None):
    out, last_tokens = ints([-7] * len(logits)), ints([-7] * len(logits))
    ops.sample(logits, settings, last_tokens, out, processors)
    assert out.equal(last_tokens.flip(0))
    return out.tolist()


@pytest.mark.parametrize("vocab_size", [7, 509, 4097, 128_256, 262_208])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("processed", [False, True])
def test_each_row_gets_the_token_of_the_reference(vocab_size, dtype, processed):
    filters = FILTERS * 4
    logits = (2 * torch.randn(len(filters), vocab_size, device="cuda")).to(dtype)
    rows = rows_for(filters, np.arange(len(filters), dtype=np.uint64) * (2**58 + 1))
    if not processed:
        expected = sample(REFERENCE, logits, on_device(rows))
        assert sample(cuda_ops(), logits, on_device(rows)) == expected
        return
    bitmasks, ours = add_processors(rows, vocab_size, "cuda")
    _pinned = cuda_ops().share(torch.from_numpy(bitmasks.words))
    theirs, before = ours._replace(histories=ours.histories.clone()), logits.clone()
    expected = sample(REFERENCE, logits, on_device(rows), theirs)
    assert sample(cuda_ops(), logits, on_device(rows), ours) == expected
    assert LATE in expected and ours.histories.equal(theirs.histories) and logits.equal(before)


@pytest.mark.parametrize(
    ("chosen", "kept"),
    [
        ({}, 8),
        ({"temperature": 0.5}, 8),
        ({"top_k": 3}, 3),
        ({"top_p": 0.8}, 4),
        ({"min_p": 0.1}, 5),
        ({"top_k": 4, "top_p": 0.7}, 2),
    ],
)
def test_frequencies_match_the_exact_distribution(chosen, kept):
    draws, logits = 20_000, -0.5 * torch.arange(8, device="cuda")
    settings = settings_for([chosen] * draws, np.arange(draws))
    counts = np.bincount(sample(cuda_ops(), logits.repeat(draws, 1), settings), minlength=8)
    expected = draws * (logits[:kept] / chosen.get("temperature", 1)).softmax(0).cpu().numpy()
    assert not counts[kept:].any()
    critical = {2: 10.83, 3: 13.82, 4: 16.27, 5: 18.47, 8: 24.32}[kept]  # chi-square, p = 0.001
    assert ((counts[:kept] - expected) ** 2 / expected).sum() < critical


def test_ties_tiny_temperatures_and_logits_that_are_not_finite():
    inf, nan = torch.inf, torch.nan
    cases = [
        ([1, 5, 5], {"temperature": 0}, 1),
        ([29, 30, -5], {"temperature": 1e-6, "top_p": 0.5}, 1),
        ([29, 30, -5], {"temperature": 1e-40, "top_p": 0.5}, 1),
        ([-inf, -inf, -80], {"top_k": 2}, 2),
        ([1, nan, 2], {"temperature": 0}, -1),
        ([1, inf, 2], {"top_p": 0.5}, -1),
        ([-inf, -inf, -inf], {}, -1),
    ]
    logits, filters, expected = zip(*cases, strict=True)
    logits = torch.tensor(logits, device="cuda").bfloat16()
    assert sample(cuda_ops(), logits, settings_for(filters, 3)) == list(expected)


@pytest.mark.parametrize("temperature", [1e-40, 1e-7, 1e-3, 0.7, 50])
@pytest.mark.parametrize("spread", [0, 0.02, 4])
def test_skipping_tokens_that_cannot_win_changes_no_rows_token(temperature, spread):
    """A large batch has long slices, which skip the most. bf16 makes many logits equal."""
    rows = 300
    logits = 9 + randn(rows, 40_000, scale=spread)
    settings = settings_for([{"temperature": temperature}] * rows, np.arange(rows))
    together = sample(cuda_ops(), logits, settings)[::20]
    settings[:, SAMPLING_ROW.fields["slot"][1] // 4] = 0
    alone = [(logits[i : i + 1], settings[i : i + 1]) for i in range(0, rows, 20)]
    assert [sample(cuda_ops(), *row)[0] for row in alone] == together
    if temperature > 0.1:  # below it, float32 has ties where the reference has none
        assert [sample(REFERENCE, *row)[0] for row in alone] == together


def test_a_mask_that_is_posted_while_the_kernel_waits_arrives_whole():
    vocab_size = 128_256
    bitmasks, logits = Bitmasks(1, vocab_size), randn(1, vocab_size)
    _pinned = cuda_ops().share(torch.from_numpy(bitmasks.words))
    processors = LogitsProcessors(ints([[0]]), ints([[[0, 0]]]), *host_tensors(bitmasks))
    rows, out = rows_for([{"has_mask": 1, "mask_wait_ns": 2 * 10**9}], 0), ints([0])
    for position, token in enumerate(range(5, vocab_size, 6000), 1):
        rows["position"] = position
        cuda_ops().sample(logits, on_device(rows), ints([0]), out, processors)
        time.sleep(0.002)
        bitmasks.post(0, Stamp(0, position), (1 << token).to_bytes(bitmasks.masks.nbytes, "little"))
        assert out.item() == token


@pytest.mark.parametrize(("vocab_size", "count"), [(20, 20), (509, 0), (49_152, 5), (128_256, 20)])
def test_log_probabilities_match_the_reference(vocab_size, count):
    logits = randn(9, vocab_size, scale=3)
    logits[1, 8:16] += 20  # neighbours, which one thread holds
    logits[2, 3:] = -torch.inf
    chosen = ints([0, 9, 1, vocab_size - 1, 4, 5, 6, 7, -1])
    actual = cuda_ops().log_probabilities(logits, chosen, count)
    expected = REFERENCE.log_probabilities(logits, chosen, count)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-6)
    unranked = cuda_ops().log_probabilities(logits[:3], chosen[:3], 0)
    assert unranked[0].equal(actual[0][:3])
