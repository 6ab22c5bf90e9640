"""New weights in a running engine, which must then have the bits of one started on them."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pelton_engine.core.served import UpdateWeights
from pelton_engine.engine import InvalidRequest, SamplingParams
from pelton_engine.parallel import leader
from pelton_engine.runtime import graphs
from pelton_kernels.cpu.packing import Packer
from tests.adapters import EVERY_FAMILY
from tests.checkpoints import load_reference, save_checkpoint
from tests.engine.reference import greedy, make_engine, random_prompt
from tests.families import save_family

PROMPTS = [random_prompt(length, seed=length) for length in (70, 20, 1)]
QUERIES = "model.layers.1.self_attn.q_proj.weight"


def answers(engine):
    params = SamplingParams(max_tokens=6, seed=1, logprobs=2, ignore_eos=True)
    return [(c.token_ids, c.logprobs) for c in engine.generate(PROMPTS, params)]


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [save_checkpoint(tmp_path_factory.mktemp("weights"), seed=seed) for seed in (0, 1)]


def test_an_update_tells_of_each_tensor_both_as_it_is_checked_and_as_it_is_written(folders):
    """The watchdog takes a load that says nothing for a stall."""
    control, signs = make_engine(folders[0])._control, []
    checked = control.check(UpdateWeights(str(folders[1])), lambda: signs.append("check"))
    tensors, while_checking = len(tensors_of(folders[1])), len(signs)
    control.commit(checked)
    assert while_checking >= tensors and len(signs) - while_checking >= tensors


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_every_family_has_the_bits_of_a_fresh_start(family, tmp_path, device, monkeypatch):
    old, new = (save_family(tmp_path / str(seed), family, seed=seed) for seed in (0, 1))
    engine, fresh = (make_engine(each, device, dtype="bfloat16") for each in (old, new))
    before, expected = answers(engine), answers(fresh)  # which also fills the prefix cache
    with monkeypatch.context() as patch:
        patch.delattr(graphs, "_Graph")
        engine.update_weights(load_reference(new).state_dict())
    assert answers(engine) == expected != before
    engine.sleep()
    engine.update_weights(tensors_of(old))
    engine.wake()
    assert (answers(engine), engine.weights_version) == (before, 2)


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int8"},
        {"random_weights": True, "speculate": "ngram", "overlaps": True},
        pytest.param({"device": "cuda", "quantize": "fp8"}, marks=pytest.mark.gpu),
        pytest.param({"tensor_parallel": 2, "quantize": "int8"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_an_update_and_a_sleep_keep_to_the_engines_options(folders, options, monkeypatch):
    monkeypatch.setattr(leader, "choose_backend", lambda _: "gloo")
    engine = make_engine(folders[0], **options)
    before = answers(engine)
    engine.sleep()
    engine.update_weights(tensors_of(folders[1]))
    engine.wake()
    fresh = make_engine(folders[1], **options | {"random_weights": False})
    assert answers(engine) == answers(fresh) != before


def test_the_engine_keeps_no_part_of_the_trainers_tensors(folders):
    engine, model = make_engine(folders[0]), load_reference(folders[1])
    engine.update_weights((f"module._orig_mod.{n}", p) for n, p in model.named_parameters())
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert answers(engine) == answers(make_engine(folders[1]))


@pytest.fixture(scope="module")
def engine(folders):
    return make_engine(folders[0])


def with_last(value):
    def change(tensor):
        changed = tensor.clone()
        changed[-1, -1] = value
        return changed

    return change


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (QUERIES, None, f"lacks {QUERIES}"),
        ("lm_head.weight", None, "lacks lm_head.weight"),
        (QUERIES, lambda tensor: tensor.T, r"has shape \(128, 256\).* is \(256, 128\)"),
        (QUERIES, with_last(float("nan")), "q_proj.weight holds values that are not finite"),
        ("lm_head.weight", with_last(-float("inf")), "not finite"),
        (QUERIES, lambda tensor: tensor.char(), "is torch.int8"),
        (QUERIES, lambda tensor: tensor.to("meta"), "does not hold its own values"),
        (QUERIES, lambda tensor: tensor.tolist(), "is a list"),
        ("score.weight", lambda _: torch.ones(2), "has no score.weight"),
    ],
)
def test_a_bad_update_leaves_the_old_weights(engine, folders, name, change, message):
    before, tensors = answers(engine), tensors_of(folders[1])
    tensor = tensors.pop(name, None)
    with pytest.raises(InvalidRequest, match=message):
        engine.update_weights(tensors | ({name: change(tensor)} if change else {}))
    assert (answers(engine), engine.weights_version) == (before, 0)


def test_a_tied_model_refuses_a_head_of_its_own(folders, tmp_path):
    engine = make_engine(save_checkpoint(tmp_path, tie_word_embeddings=True))
    engine.update_weights(load_reference(tmp_path).state_dict())
    with pytest.raises(InvalidRequest, match="ties the two"):
        engine.update_weights(tensors_of(folders[1]))


def test_nothing_changes_under_an_open_stream(engine, folders):
    stream = engine.stream(PROMPTS, greedy(8))
    next(stream)
    for change in (engine.sleep, lambda: engine.update_weights(tensors_of(folders[1]))):
        with pytest.raises(RuntimeError, match="still streaming"):
            change()
    stream.close()


def test_an_interrupted_update_serves_nothing_until_the_next(folders, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    engine = make_engine(folders[0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pelton_engine.model.weights._overwrite", interrupt)
        engine.update_weights(tensors_of(folders[1]))
    with pytest.raises(RuntimeError, match="cut short"):
        answers(engine)
    engine.update_weights(tensors_of(folders[1]))
    assert answers(engine) == answers(make_engine(folders[1]))


def test_an_update_needs_none_of_the_first_files(folders, tmp_path):
    engine = make_engine(shutil.copytree(folders[0], tmp_path / "first"))
    shutil.rmtree(tmp_path / "first")
    engine.update_weights(tensors_of(folders[1]))
    assert answers(engine) == answers(make_engine(folders[1]))


def test_updates_take_no_more_memory_for_matrices_than_the_first(folders, monkeypatch):
    addresses, allocate = [], Packer._allocate

    def noting(self, size):
        addresses.append((memory := allocate(self, size)).data_ptr())
        return memory

    monkeypatch.setattr(Packer, "_allocate", noting)
    make_engine(folders[0]).update_weights(tensors_of(folders[1]))
    assert len(set(addresses[len(addresses) // 2 :])) == 1


def memory_taken(device):
    if device == "cuda":
        return torch.cuda.memory_reserved()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_sleep_gives_the_pools_memory_back(folders, device):
    engine = make_engine(folders[0], device, kv_cache_tokens=65_536)
    before = answers(engine)
    pool_bytes = sum(layer[len(layer) // 8 :].zero_().nbytes for layer in engine.runner.kv)
    awake = memory_taken(device)
    engine.sleep()
    engine.sleep()
    assert awake - memory_taken(device) > 0.75 * pool_bytes
    with pytest.raises(RuntimeError, match="asleep"):
        answers(engine)
    engine.wake()
    assert answers(engine) == before, "no page from before the sleep is hit"
