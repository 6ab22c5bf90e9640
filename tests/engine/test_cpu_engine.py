"""The whole model on the CPU kernels: its bits, its error and its memory."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks.perplexity import perplexity, text_windows
from pelton_common.checkpoint import find_checkpoint
from pelton_common.errors import StartupError
from pelton_engine.engine import Engine, SamplingParams
from pelton_engine.model.families import read_spec
from pelton_engine.model.spec import Mlp
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import device
from pelton_kernels.cpu import CpuOps, instruction_sets
from tests.checkpoints import load_reference, save_checkpoint

SMOLLM = EngineOptions().model


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    sizes = {"hidden_size": 100, "intermediate_size": 150, "head_dim": 24, "vocab_size": 509}
    heads = {"num_attention_heads": 10, "num_key_value_heads": 2}
    return save_checkpoint(tmp_path_factory.mktemp("awkward"), "qwen3", **sizes, **heads)


@pytest.fixture
def make_engine(monkeypatch):
    def make(model, threads=None, instruction_set=None, **options):
        ops = partial(CpuOps, threads=threads, instruction_set=instruction_set)
        monkeypatch.setattr(device, "CpuOps", ops)
        return Engine(EngineOptions(str(model), "cpu", **options))

    return make


def assert_same_bits_however_scheduled(make):
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(500, [n], generator=generator).tolist() for n in (270, 33, 16, 1)]
    params = SamplingParams(max_tokens=24, seed=3, temperature=1, logprobs=5, ignore_eos=True)

    def run(engine, prompts):
        return [(c.token_ids, c.logprobs) for c in engine.generate(prompts, params)]

    plain = make(threads=1, graphs=False)
    assert plain.runner.repeatable
    alone = [run(plain, [prompt])[0] for prompt in prompts]
    assert run(plain, prompts) == alone, "from the prefix cache"
    assert run(make(threads=3), prompts * 5) == alone * 5, "replayed in a batch"
    tight = make(threads=2, step_tokens=37, kv_cache_tokens=368, prefix_cache=False)
    assert run(tight, prompts) == alone, "chunked and preempted"
    assert tight.preemptions


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_outputs_have_the_same_bits_however_scheduled(make_engine, awkward, dtype, quantize):
    for name in instruction_sets():
        options = {"instruction_set": name, "dtype": dtype, "quantize": quantize}
        assert_same_bits_however_scheduled(partial(make_engine, awkward, **options))


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_no_op_goes_to_mkl_whose_first_result_can_differ_between_starts(
    make_engine, awkward, quantize
):
    racy = [
        "acos",
        "asin",
        "atan",
        "cos",
        "erf",
        "erfc",
        "erfinv",
        "exp",
        "log",
        "log10",
        "log2",
        "sin",
        "sqrt",
        "tan",
        "tanh",
    ]
    steered = {"frequency_penalty": 1, "logit_bias": {5: 1}, "regex": "[a-z]+", "logprobs": 1}
    with torch.profiler.profile() as trace:
        engine = make_engine(awkward, quantize=quantize)
        engine.generate([[3, 4]], SamplingParams(max_tokens=3, prompt_logprobs=1, **steered))
    used = {event.name.removeprefix("aten::").rstrip("_") for event in trace.events()}
    assert "arange" in used and not used.intersection(racy)


def test_real_weights_give_the_same_bits_however_they_are_scheduled(make_engine):
    assert_same_bits_however_scheduled(partial(make_engine, SMOLLM))


@pytest.mark.slow
def test_bf16_errs_at_most_half_as_much_again_as_transformers(make_engine):
    folder, ids = find_checkpoint(SMOLLM, weights=True), text_windows(SMOLLM)[0][:300]

    @torch.no_grad()
    def transformers_scores(dtype):
        logits = load_reference(folder, dtype)(torch.tensor([ids[:-1]])).logits[0]
        return logits.float().log_softmax(1)[range(len(ids) - 1), ids[1:]]

    exact = transformers_scores(torch.float32)
    their_error = (transformers_scores(torch.bfloat16) - exact).abs().mean()
    for name in instruction_sets():
        engine = make_engine(folder, instruction_set=name)
        [scored] = engine.generate([ids], SamplingParams(max_tokens=0, prompt_logprobs=0))
        error = (torch.tensor([e.logprob for e in scored.prompt_logprobs]) - exact).abs().mean()
        print(f"{name}: {error:.4f}, transformers: {their_error:.4f}")
        assert error <= 1.5 * their_error, name


@pytest.mark.slow
def test_int8_raises_perplexity_by_under_two_percent():
    plain, int8 = (perplexity(EngineOptions(device="cpu", quantize=q)) for q in (None, "int8"))
    assert plain != int8
    assert int8 < 1.02 * plain


def test_int8_is_refused_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(StartupError, match="int8 runs only on the CPU"):
        device.choose_device(EngineOptions(quantize="int8"))


def test_a_larger_model_takes_smaller_steps_unless_there_are_more_threads(monkeypatch, awkward):
    small = read_spec(awkward)
    large = replace(small, hidden_size=4096).with_layers(
        [replace(small.layers[0], feed_forward=Mlp(14_336))] * 32
    )
    for config, threads, budgets in (
        (small, 2, (512, 256)),
        (large, 2, (128, 64)),
        (large, 64, (512, 256)),
    ):
        monkeypatch.setattr(device, "default_threads", lambda threads=threads: threads)
        assert device.token_budgets(config, EngineOptions(), torch.device("cpu")) == budgets


MEASURE_GROWTH = """
import sys, psutil
from pelton_engine.engine import Engine, SamplingParams
from pelton_engine.options import EngineOptions

def serve(model):
    engine = Engine(EngineOptions(model, "cpu", quantize=sys.argv[3] or None, kv_cache_tokens=16))
    engine.generate([[5]], SamplingParams(max_tokens=2))
    return engine, psutil.Process().memory_info().rss

(_, small), (engine, large) = serve(sys.argv[1]), serve(sys.argv[2])
print(large - small)
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc").exists(), reason="measures Linux's resident memory")
@pytest.mark.parametrize(("quantize", "share"), [("", 1), ("int8", 0.5)])
def test_memory_holds_one_copy_of_the_weights(awkward, quantize, share):
    folder = find_checkpoint(SMOLLM, weights=True)
    command = [sys.executable, "-c", MEASURE_GROWTH, awkward, folder, quantize]
    growth = int(subprocess.run(command, capture_output=True, check=True).stdout)
    assert growth < 1.3 * share * (folder / "model.safetensors").stat().st_size
