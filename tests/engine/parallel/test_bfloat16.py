"""Two ranks in bfloat16, on the halves of Llama 3.2 1B's layers. On a GPU they share the card."""

from dataclasses import replace

import pytest
import torch

from benchmarks.shapes import SHAPES
from pelton_engine.engine import SamplingParams
from pelton_engine.parallel import leader
from tests.checkpoints import load_reference, save_shape
from tests.engine.reference import make_engine, random_prompt

VOCAB_SIZE = 32_003  # which no rank's share ends on


@pytest.mark.slow
def test_two_ranks_are_about_as_accurate_as_transformers(device, tmp_path, monkeypatch):
    monkeypatch.setattr(leader, "choose_backend", lambda _: "gloo")  # NCCL refuses a shared card
    save_shape(tmp_path, SHAPES["1B"].with_values(num_hidden_layers=2, vocab_size=VOCAB_SIZE))
    engine = make_engine(tmp_path, device, dtype="bfloat16", tensor_parallel=2, max_context=512)

    # The batch thins out to one row, so the GEMMs run at every size on the way.
    prompts = [random_prompt(n, n, VOCAB_SIZE) for n in (300, *range(1, 19))]
    sampled = SamplingParams(ignore_eos=True, seed=1, logprobs=0, prompt_logprobs=0)
    params = [replace(sampled, max_tokens=24 - i) for i in range(len(prompts))]
    completions = engine.generate(prompts, params)
    ours = torch.tensor([e.logprob for c in completions for e in c.prompt_logprobs + c.logprobs])

    @torch.no_grad()
    def scores(dtype):
        model = load_reference(tmp_path, dtype).to(device)
        for prompt, completion in zip(prompts, completions, strict=True):
            ids = torch.tensor([prompt + completion.token_ids], device=device)
            logprobs = model(ids).logits[0, :-1].float().log_softmax(1)
            yield from logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist()

    exact, theirs = (torch.tensor([*scores(dtype)]) for dtype in (torch.float32, torch.bfloat16))
    errors = [(values - exact).abs().mean().item() for values in (ours, theirs)]
    print(f"two ranks {errors[0]:.4f}, transformers {errors[1]:.4f}")
    assert errors[0] <= 1.5 * errors[1]
