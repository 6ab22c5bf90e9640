"""The GPU's graphs and their padding, run on the CPU kernels."""

from collections import Counter

import pytest
import torch

from pelton_engine.engine import SamplingParams
from pelton_engine.runtime import device
from pelton_kernels.cpu import CpuOps
from pelton_kernels.cuda.attention_plans import AttentionPlanner
from pelton_kernels.cuda.attention_routes import KernelLimits
from pelton_kernels.cuda.graphs import STEP_SHAPES
from tests.engine.pictures import Illustrated, answers, illustrated
from tests.engine.reference import greedy, make_engine, random_prompt
from tests.towers import TOWERS, save_tower


class GraphsAsOnGpu(CpuOps):
    """A replay runs every row, those that pad it too."""

    shapes, drafted_shapes = STEP_SHAPES, ()

    def __init__(self, dtype, threads):
        super().__init__(dtype, threads=threads)
        self.graphs, self.replayed = self, Counter()

    def planner(self, kind):
        return AttentionPlanner(
            2, KernelLimits(128, 64, 16, 16, 2048), least_saving=0, window=kind.window
        )

    def capture(self, step):
        def replay(live_rows):
            self.replayed[live_rows] += 1
            step()

        return replay


@pytest.mark.parametrize("options", [{}, {"step_tokens": 50}, {"speculate": "ngram"}], ids=str)
def test_every_step_is_a_replay_with_the_bits_of_an_eager_one(tiny_model, monkeypatch, options):
    shared = random_prompt(280)
    prompts = [random_prompt(n, seed=n) for n in (1, 3, 17, 90)] + [[5, 6] * 20]
    prompts += [[*shared, token] for token in range(3, 9)]
    params = [
        SamplingParams(max_tokens=4 + 2 * i, seed=i, temperature=1, logprobs=2, ignore_eos=True)
        for i in range(len(prompts))
    ]
    expected = make_engine(tiny_model, graphs=False).generate(prompts, params)

    made = []
    monkeypatch.setattr(
        device, "CpuOps", lambda *a, **k: made.append(GraphsAsOnGpu(*a, **k)) or made[0]
    )
    engine = make_engine(tiny_model, overlaps=True, **options)
    launch, plans = engine.runner.launch, []
    monkeypatch.setattr(engine.runner, "launch", lambda plan: plans.append(plan) or launch(plan))
    found = engine.generate(prompts, params)
    assert [(c.token_ids, c.logprobs) for c in found] == [
        (c.token_ids, c.logprobs) for c in expected
    ]
    assert made[0].replayed == Counter(sum(len(s.tokens) for s in plan.spans) for plan in plans)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4 with clipped matrices"])
def test_images_and_later_text_share_graphs(tmp_path, monkeypatch, name):
    folder, params = save_tower(tmp_path, name), greedy(5, logprobs=2)
    prompts = [illustrated(folder, TOWERS[name].sizes), Illustrated(random_prompt(90), [])]
    eager = make_engine(folder, graphs=False)

    ops = GraphsAsOnGpu(torch.float32, threads=1)
    monkeypatch.setattr(device, "CpuOps", lambda *_, **__: ops)
    engine = make_engine(folder, overlaps=True, step_tokens=50)
    monkeypatch.setattr(engine.runner, "_run_eagerly", None)
    for prompt in prompts:
        assert answers(engine, [prompt], params) == answers(eager, [prompt], params)
