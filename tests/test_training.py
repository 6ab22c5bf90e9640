"""Trainers, and what they call, against the real engine."""

import re
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.calls import complete, fetch, joined
from tests.checkpoints import load_reference
from tests.server import TIMEOUT, Server, metric, wait_for

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[1] / "examples/grpo.py"
PROMPT = [*range(60, 100)]
ENDLESS = {"max_tokens": 1000, "ignore_eos": True}


@torch.no_grad()
def logprobs_of(model, prompt, output, temperature=1):
    logits = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(1)[range(len(output)), output].tolist()


def nudge(model):
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter += 0.05 * torch.randn_like(parameter)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("weights")


@pytest.fixture(scope="module")
def server(tiny_folder, root):
    flags = ["--model", tiny_folder, "--served-name", "m", "--device", "cpu", "--dtype", "float32"]
    flags += ["--max-context", 1100, "--workers", 2, "--resume-timeout", TIMEOUT]
    flags += ["--weights-root", root, "--max-loras", 3, "--max-lora-rank", 8]
    flags += ["--default-logprobs", "after-temperature"]
    with Server(*flags, env={"OMP_NUM_THREADS": "1"}).ready() as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture
def model(server, tiny_folder, root):
    """The server has its weights, as version 0."""
    shutil.copytree(tiny_folder, root / "first", dirs_exist_ok=True)
    body = {"weight_dir": "first", "weights_version": 0}
    assert fetch(server, "/update_weights", body).status == 200
    torch.manual_seed(0)
    return load_reference(tiny_folder, torch.float32)


def test_each_round_of_grpo_samples_from_the_trainers_latest_weights(tiny_folder, tmp_path):
    pytest.importorskip("trl")
    trainer = runpy.run_path(str(EXAMPLE))["make_trainer"](str(tiny_folder), 3, str(tmp_path))
    trainer.args.learning_rate, rollouts = 0.01, trainer.rollout_func
    untrained, drifts = load_reference(tiny_folder, torch.float32), []

    def checked(chats, trainer):
        made = rollouts(chats, trainer)
        prompt, output, found = (each[-1] for each in made.values())
        now, before = (
            logprobs_of(model, prompt, output, trainer.args.temperature)
            for model in (trainer.model, untrained)
        )
        assert found == pytest.approx(now, abs=1e-3)
        drifts.append(found != pytest.approx(before, abs=0.01))
        return made

    trainer.rollout_func = checked
    trainer.train()
    assert drifts == [False, True, True]


def test_the_example_runs_on_its_own_model():
    pytest.importorskip("trl")
    output = subprocess.check_output([sys.executable, EXAMPLE, "--steps=2"], text=True)
    rewards = re.search(r"Mean reward: ([\d.]+) .*, ([\d.]+) in the last", output).groups()
    assert all(0 < float(reward) < 1 for reward in rewards)


def test_trls_client_publishes_each_policy_as_its_async_trainer_does(server, model, root):
    peft, trl = pytest.importorskip("peft"), pytest.importorskip("trl")
    from accelerate import PartialState
    from trl.generation.async_vllm_client import AsyncVLLMClient
    from trl.trainer.async_grpo_trainer import select_adapter_sync

    PartialState(cpu=True)  # its logger needs one
    policy = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    config = trl.AsyncGRPOConfig(str(root), max_staleness=1, use_cpu=True, bf16=False)
    client = AsyncVLLMClient(server.url, TIMEOUT)
    client.wait_for_server_ready()
    assert (client.get_max_model_len(), client.get_dtype()) == (1100, "torch.float32")
    assert select_adapter_sync(client.get_server_info(), policy, config)

    for version in range(1, 5):
        nudge(policy)
        client.pause()
        policy.save_pretrained(root / f"v{version}")
        client.load_lora_adapter(f"policy-v{version}", str(root / f"v{version}"))
        client.resume()
        client.unload_lora_adapter(f"policy-v{version - 2}")
        body = {"model": f"policy-v{version}", "temperature": 0.7, "top_k": 0, "logprobs": 0}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        for seed in range(4):  # each on a new connection, which either worker may get
            [choice] = complete(server, PROMPT, seed=seed, **body).json["choices"]
            expected = logprobs_of(policy, PROMPT, choice["token_ids"], 0.7)
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
    names = [card["id"] for card in fetch(server, "/v1/models").json["data"]]
    assert names == ["m", "policy-v3", "policy-v4"]
    assert complete(server, model="policy-v1").status == 404


def test_an_update_changes_every_later_score_and_no_running_stream(server, model, root):
    def scored(cached_tokens, version):
        reply = complete(server, PROMPT, echo=True, logprobs=0, max_tokens=0).json
        scores = reply["choices"][0]["logprobs"]["token_logprobs"][1:]
        assert scores == pytest.approx(logprobs_of(model, PROMPT[:1], PROMPT[1:]), abs=1e-3)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached_tokens
        assert reply["weights_version"] == version
        return scores

    assert scored(0, version=0) == scored(32, version=0)
    with server.client() as client:
        options = {"max_tokens": 200, "ignore_eos": True, "seed": 1}
        undisturbed = joined(client.generate("hi", **options))
        pieces = client.generate("hi", **options)
        first = next(pieces)
        nudge(model)
        model.save_pretrained(root / "second")
        assert client.update_weights(root / "second").weights_version == 1
        whole = joined([first, *pieces])
    assert (whole.token_ids, whole.end.weights_version) == (undisturbed.token_ids, 0)
    assert scored(0, version=1) == scored(32, version=1)


def test_a_pause_holds_new_requests_until_it_ends(server, model):
    with server.client() as client, ThreadPoolExecutor() as threads:
        assert client.pause().paused
        held = threads.submit(complete, server, max_tokens=1)
        wait_for(lambda: metric(server.url, "pelton_requests_waiting") == 1)
        assert not held.done() and fetch(server, "/health").status == 200
        assert not client.resume().paused
        assert held.result().status == 200


def test_a_request_outlives_a_restart_on_updated_weights(server, model, root):
    nudge(model)
    model.save_pretrained(root / "third")
    with server.client() as client:
        client.update_weights("third", version=7)
        undisturbed = joined(client.generate("hi", seed=1, **ENDLESS))
        [front] = server.listeners(server.ports[2])
        pieces = client.generate("hi", seed=1, **ENDLESS)
        first = next(pieces)
        front.kill()
        whole = joined([first, *pieces])
    assert (whole.token_ids, whole.end.weights_version) == (undisturbed.token_ids, 7)
