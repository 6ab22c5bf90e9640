"""Makes engines for tests, and judges their output against transformers in float32."""

import gc
import json
import os
import random
import re
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

from pelton_engine.core.plan import Capacity
from pelton_engine.engine import Engine, SamplingParams
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import startup
from tests.checkpoints import load_reference
from tests.quantized import PROJECTIONS

# PELTON_TEST_MODEL names a copy, or its first layers, for a machine with no network.
SMOLLM2 = os.environ.get("PELTON_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")

STORY = (
    "The miller lived at the bottom of a narrow valley, where the river fell over a ledge of grey "
    "rock and turned his wheel by day and by night. Every morning he walked to the village with a "
    "cart full of flour, and every evening he came home with news. One day he heard that"
)

_reference = lru_cache(maxsize=2)(load_reference)


def make_engine(folder, device="cpu", overlaps=False, **options):
    """float32 on the CPU, where tokens can be compared exactly, and bfloat16 on a GPU.

    It drafts only if `speculate` is given, and then a fixed count, so no step follows the clock.
    """
    drafts = options.setdefault("speculate", "off") != "off"
    options.setdefault("draft_tokens", 7 if drafts else None)
    options.setdefault("self_test", False)
    dtype = "float32" if device == "cpu" else "bfloat16"
    settings = {"dtype": dtype, "kv_cache_tokens": 8192, "max_running": 32} | options
    # With `overlaps` the CPU is scheduled as a GPU is: a step is launched with its tokens unread.
    as_on_gpu = {"overlaps": True, "row_cost": startup._ROW_COST["cuda"]} if overlaps else {}
    with patch.object(startup, "Capacity", lambda *a, **sizes: Capacity(*a, **sizes | as_on_gpu)):
        return Engine(EngineOptions(model=str(folder), device=device, **settings))


def greedy(max_tokens, **params):
    settings = {"temperature": 0, "ignore_eos": True, "seed": 0} | params
    return SamplingParams(max_tokens=max_tokens, **settings)


def random_prompt(length, seed=0, vocab_size=512):
    return random.Random(seed).choices(range(3, vocab_size), k=length)


def forget_references():
    _reference.cache_clear()
    gc.collect()


def _round_inputs(_, inputs):
    scales = inputs[0].float().abs().amax(-1, keepdim=True) / 448
    return ((inputs[0] / scales).to(torch.float8_e4m3fn).float() * scales).to(inputs[0].dtype)


@torch.no_grad()
def reference_logits(folder, token_ids, dtype=torch.float32, fp8_activations=False, **inputs):
    """Row i holds the logits for the token after token_ids[i]."""
    if (dequantized := Path(folder, "dequantized")).exists():  # see tests/quantized.py
        folder = dequantized
    model = _reference(folder, dtype)
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if fp8_activations and re.match(PROJECTIONS, name):
                hooks.enter_context(module.register_forward_pre_hook(_round_inputs))
        inputs = {k: v.to(dtype) if k == "pixel_values" else v for k, v in inputs.items()}
        return model(torch.tensor([token_ids]), **inputs).logits[0].float()


def assert_greedy(dtype_name, logits, token_ids):
    """In float32 each token is the reference's; in bfloat16 it is, or nearly ties with it."""
    if dtype_name.startswith("float32"):
        assert token_ids == logits.argmax(1).tolist()
    else:
        chosen = logits.gather(1, torch.tensor(token_ids)[:, None])[:, 0]
        assert (logits.amax(1) - chosen).max() < 0.5


def assert_greedy_as_reference(engine, folder, prompt, completion):
    logits = reference_logits(folder, prompt + completion.token_ids)
    assert_greedy(engine.runner.dtype_name, logits[len(prompt) - 1 : -1], completion.token_ids)


def prompt_scores(engine, prompt):
    [completion] = engine.generate([prompt], SamplingParams(max_tokens=0, prompt_logprobs=0))
    return torch.tensor([entry.logprob for entry in completion.prompt_logprobs])


def assert_scores_as_reference(engine, folder, prompt):
    assert_scores(engine.runner.dtype_name, prompt_scores(engine, prompt), folder, prompt)


def assert_scores(dtype_name, found, folder, prompt, **inputs):
    """In bfloat16 the error may be 1.5 times that of transformers' own, with like activations."""

    def scores(dtype):
        in_fp8 = dtype == torch.bfloat16 and "fp8 activations" in dtype_name
        logprobs = reference_logits(folder, prompt, dtype, in_fp8, **inputs)[:-1].log_softmax(1)
        return logprobs.gather(1, torch.tensor(prompt[1:])[:, None])[:, 0]

    expected = scores(torch.float32)
    errors = (found - expected).abs()
    if dtype_name.startswith("float32"):
        assert errors.max() < 1e-3
    else:
        assert errors.mean() <= 1.5 * (scores(torch.bfloat16) - expected).abs().mean()


def assert_same_bits_alone_and_together(engine, vocab_size=512):
    prompts = [random_prompt(n, n, vocab_size) for n in (70, 33, 9, 2, 1)]

    def answers(prompts):
        return [(c.token_ids, c.logprobs) for c in engine.generate(prompts, greedy(4, logprobs=3))]

    assert engine.runner.repeatable
    assert answers(prompts) == [answers([prompt])[0] for prompt in prompts]


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: content[key] for key in content if key not in drop}))


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    path.unlink()  # an engine may still have it mapped
    save_file(tensors, path, metadata={"format": "pt"})
