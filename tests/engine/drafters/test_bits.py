"""What must hold for every row of the table of drafters."""

from pathlib import Path

import pytest
import torch

from pelton_common.errors import StartupError
from pelton_engine.parallel import leader
from pelton_engine.runtime.speculative import recordings
from pelton_kernels.transfer import overwrite
from tests.engine.drafters.rows import DRAFTERS, FAVOURITES, drafted_rows, save_pair
from tests.engine.reference import greedy, make_engine, random_prompt

SHARED = random_prompt(40, seed=99)
PARAMS = [
    greedy(50, logprobs=3, logit_bias=FAVOURITES),
    greedy(50, logprobs=0, logit_bias=FAVOURITES, temperature=0.8, top_p=0.9, seed=3),
    greedy(50, logprobs=1, logit_bias=FAVOURITES, stop_token_ids=[22], min_tokens=25),
    greedy(40, logprobs=1, logit_bias=FAVOURITES, frequency_penalty=0.2, repetition_penalty=1.1),
    greedy(20, logprobs=1, logit_bias=FAVOURITES, temperature=1, regex="[24]+"),
    greedy(20, logprobs=2, prompt_logprobs=2),
]
PROMPTS = [SHARED[: 20 * (i % 3)] + random_prompt(1 + 5 * i, i) for i in range(len(PARAMS))]
QUICK = ("mtp", "eagle3", "dflash")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in DRAFTERS
    ],
)
def pair(request, tmp_path_factory):
    return save_pair(tmp_path_factory.mktemp("pair"), request.param)


def answers(completions):
    return [(c.token_ids, c.logprobs, c.prompt_logprobs, c.end.reason) for c in completions]


def test_no_bit_changes_alone_together_preempted_or_after_cancels(pair, device):
    target, drafter = pair
    plain = make_engine(target, device, speculate="off", prefix_cache=False)
    expected = answers(plain.generate(PROMPTS, PARAMS))

    roomy = make_engine(target, device, speculate=drafter, draft_tokens=15)
    assert (
        answers(roomy.generate([p], own)[0] for p, own in zip(PROMPTS, PARAMS, strict=True))
        == expected
    )
    assert answers(roomy.generate(PROMPTS * 3, PARAMS * 3)) == expected * 3
    accepted, drafted = roomy.drafts
    assert 0 < accepted < drafted

    sizes = {"kv_cache_tokens": 128, "step_tokens": 37, "draft_tokens": 3}
    tight = make_engine(target, device, overlaps=True, speculate=drafter, **sizes)
    for layer in tight.runner.kv:
        layer.fill_(torch.nan)
    steps = tight.stream(PROMPTS, PARAMS)
    for _ in range(12):
        next(steps)
    steps.close()
    assert answers(tight.generate(PROMPTS, PARAMS)) == expected
    assert tight.drafts[0] and tight.preemptions


@pytest.mark.parametrize("length", [37, 700])
def test_rounded_drafters_stay_near_float32(pair, device, length):
    """Each step's first drafts are compared, wherever the two engines have had the same tokens."""
    target, drafter = pair
    prompts = [[*random_prompt(length), index] for index in range(3, 6)]
    params, firsts = greedy(24, temperature=1, logit_bias={20: 30.0, 22: 30.0}), []
    for place, dtype in (("cpu", "float32"), (device, "bfloat16")):
        options = {"draft_tokens": 3, "dtype": dtype, "graphs": False}
        engine = make_engine(target, place, speculate=drafter, **options)
        found = {}
        for prompt in prompts:
            with drafted_rows(engine) as rows:
                [completion] = engine.generate([prompt], params)
            tokens = prompt + completion.token_ids
            found |= {tuple(tokens[:position]): logits for position, logits, _ in rows[::3]}
        firsts.append(found)
    common = firsts[0].keys() & firsts[1].keys()
    assert len(common) > 2 * len(prompts)
    exact, rounded = (torch.stack([each[key] for key in common]) for each in firsts)
    both = exact.isfinite() & rounded.isfinite()
    assert both.sum() > 0.7 * exact.isfinite().sum()
    assert (exact - rounded)[both].norm() < 0.25 * exact[both].norm()


def test_a_drafter_that_has_rested_drafts_as_one_that_has_not(pair, device):
    target, drafter = pair
    found = []
    for rests_until in (0, 21):
        engine = make_engine(target, device, speculate=drafter, draft_tokens=1, graphs=False)
        speculator = engine._loop._scheduler._speculator
        speculator._lengthen_spans = lambda *_: None  # so that both come to every position
        speculator._policy.to_propose = lambda step, *_, n=rests_until: int(
            step.spans[0].start >= n
        )
        with drafted_rows(engine) as rows:
            engine.generate([random_prompt(9)], greedy(20))
        found.append({position: logits for position, logits, _ in rows})
    assert len(found[1]) > 3
    for position, logits in found[1].items():
        assert torch.equal(logits, found[0][position])


def test_a_replayed_drafter_drafts_as_an_eager_one(pair, device, monkeypatch):
    """Also once the cache has moved, and when shapes are forgotten. It rests now and then."""
    monkeypatch.setattr(recordings, "_MOST_SHAPES", 12)
    target, drafter = pair
    prompts, params = [*PROMPTS[:4], random_prompt(700)], [*PARAMS[:4], PARAMS[0]]
    found, replays = [], []
    for graphs in (False, True):
        engine = make_engine(target, device, speculate=drafter, draft_tokens=3, graphs=graphs)
        policy, pending = (
            engine._loop._scheduler._speculator._policy,
            engine.runner._forward.sampler.pending,
        )
        policy.to_propose = lambda step, *_: (3, 0, 2)[step.spans[0].start // 12 % 3]
        drafts = []
        with monkeypatch.context() as patch:
            patch.setattr(recordings, "overwrite", lambda *a: replays.append(overwrite(*a)))
            for count in (1, len(prompts)):
                for _ in engine.stream(prompts[:count], params[:count]):
                    drafts.append(pending.proposed and pending.proposed.by_slot)
                engine.sleep()
                engine.wake()
        found.append(drafts)
        assert bool(replays) == graphs
    assert found[0] == found[1]


@pytest.mark.slow
def test_two_ranks_draft_and_change_no_bit(pair, device, monkeypatch):
    monkeypatch.setattr(leader, "choose_backend", lambda _: "gloo")  # NCCL refuses a shared card
    target, drafter = pair
    if drafter and "assistant" in Path(drafter, "config.json").read_text():
        with pytest.raises(StartupError, match="an assistant reads all of the model's KV"):
            make_engine(target, device, tensor_parallel=2, speculate=drafter)
        return
    plain = make_engine(target, device, tensor_parallel=2, speculate="off")
    drafting = make_engine(target, device, tensor_parallel=2, speculate=drafter, draft_tokens=3)
    assert answers(drafting.generate(PROMPTS, PARAMS)) == answers(plain.generate(PROMPTS, PARAMS))
    assert drafting.drafts[0]
