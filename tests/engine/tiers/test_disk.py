"""What the disk tier's files serve, and what becomes of a folder that is not as it was left."""

import errno
import os
import shutil
import stat
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from pelton_common.errors import StartupError
from pelton_engine.runtime.cache.tiers import folder as folders
from pelton_engine.runtime.cache.tiers import host
from tests.adapters import save_adapter
from tests.engine.reference import edit_json, edit_weights, make_engine, random_prompt
from tests.engine.tiers.trips import PROMPT, answer, hits, push_out
from tests.families import save_family

WHOLE = 224  # of the prompt's tokens, those in full pages


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def start(model, tmp_path, device):
    settings = {"kv_cache_tokens": 512, "kv_host_gb": 0, "kv_disk": str(tmp_path / "kv")}
    return lambda **options: make_engine(model, device, **settings | options)


def files(tmp_path):
    return sorted((tmp_path / "kv").iterdir())


def change_a_row(tensors):
    tensors["model.layers.0.mlp.up_proj.weight"][37] *= 2


def test_engines_that_share_a_folder_find_each_others_pages(start, tmp_path):
    first, second = start(), start()
    expected, _ = answer(first)
    assert answer(second) == answer(start(step_tokens=48)) == (expected, WHOLE)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in [tmp_path / "kv", *files(tmp_path)]}
    assert modes == {0o700, 0o600}


def test_other_weights_or_numerics_miss(start, model, device):
    answer(start())
    if device == "cpu":
        assert answer(start(dtype="bfloat16"))[1] == 0
    assert answer(start(quantize="int8" if device == "cpu" else "fp8"))[1] == 0
    edit_weights(model, change_a_row)
    assert answer(start())[1] == 0
    edit_json(model / "config.json", rms_norm_eps=1e-3)
    assert [answer(start())[1] for _ in range(2)] == [0, WHOLE]


@pytest.mark.parametrize("kv_host_gb", [0, 0.1])
def test_pages_follow_the_weights_through_updates_and_sleep(start, model, kv_host_gb):
    engine, tensors = start(kv_host_gb=kv_host_gb), load_file(model / "model.safetensors")
    expected, _ = answer(engine)
    changed = {name: tensor.clone() for name, tensor in tensors.items()}
    change_a_row(changed)
    engine.update_weights(changed)
    other, cached = answer(engine)
    assert other != expected and not cached
    engine.update_weights(tensors)
    assert answer(engine) == (expected, WHOLE)
    engine.sleep()
    engine.wake()
    assert answer(engine) == (expected, WHOLE)


def test_an_adapters_pages_are_its_own(start, model, tmp_path):
    lora = [{"a": str(save_adapter(tmp_path / f"{seed}", model, seed=seed))} for seed in (0, 1)]
    expected, _ = answer(start(lora=lora[0]), adapter="a")
    other = start(lora=lora[1])
    assert answer(other)[1] == answer(other, adapter="a")[1] == 0
    assert answer(start(lora=lora[0]), adapter="a") == (expected, WHOLE)


def flip_a_bit(path, other):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "cut": lambda path, _: os.truncate(path, 100),
    "longer": lambda path, _: path.write_bytes(path.read_bytes() + b"\0"),
    "another page's": lambda path, other: shutil.copy(other, path),
    "a pipe": lambda path, _: path.unlink() or os.mkfifo(path),
    "gone": lambda path, _: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_and_is_written_again(start, tmp_path, damage):
    expected, _ = answer(start())
    DAMAGE[damage](*files(tmp_path)[:2])
    found, cached = answer(start())
    assert found == expected and cached < WHOLE
    assert answer(start()) == (expected, WHOLE)


def test_another_users_file_is_a_miss(start, monkeypatch):
    expected, _ = answer(start())
    monkeypatch.setattr(folders.os, "geteuid", lambda: os.getuid() + 1)
    assert answer(start()) == (expected, 0)


def test_the_folder_keeps_the_latest_within_its_limit_and_leaves_other_files(start, tmp_path):
    answer(start())
    limit = 40 * files(tmp_path)[0].stat().st_size
    (notes := tmp_path / "kv" / "notes.kv").write_text("mine")
    engine = start(kv_disk_gb=limit / 2**30)
    for seed in range(1, 8):
        answer(engine, random_prompt(230, seed))
        assert sum(path.stat().st_size for path in files(tmp_path) if path != notes) <= limit
    assert [answer(start(), random_prompt(230, seed))[1] for seed in (7, 1)] == [WHOLE, 0]
    assert notes.read_text() == "mine" and engine._loop.load.tiers[-1].evicted_bytes > limit


def test_a_full_disk_costs_hits_and_one_line(start, tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    engine = start()
    with monkeypatch.context() as patch:
        patch.setattr(folders.os, "replace", refuse)
        expected, _ = answer(engine)
    assert not files(tmp_path) and caplog.text.count("No space left") == 1
    shutil.rmtree(tmp_path / "kv")
    assert answer(engine) == answer(start()) == (expected, WHOLE)


def test_the_host_tier_stops_growing_when_the_machine_runs_short(start, monkeypatch):
    monkeypatch.setattr(host, "_CHUNK_BYTES", 3 << 20)
    engine = start(kv_disk=None, kv_host_gb=1)
    answer(engine, PROMPT[:100])
    monkeypatch.setattr(
        host.psutil, "virtual_memory", lambda: SimpleNamespace(available=1, total=99)
    )
    while engine._loop.load.tiers[1].capacity_bytes > 3 << 20:
        push_out(engine)
    expected, _ = answer(engine, PROMPT[::-1])
    answer(engine, random_prompt(500))
    assert answer(engine, PROMPT[::-1]) == (expected, WHOLE) and hits(engine)["host"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_host_gb": 1e6}, "more than the .* GiB of host memory"),
        ({"kv_host_gb": 1e-9}, "too small for this model"),
        ({"prefix_cache": False}, "--no-prefix-cache contradicts --kv-disk"),
        ({"kv_disk": __file__}, "cannot be made a folder"),
    ],
)
def test_a_tier_that_cannot_be_had_stops_the_start(start, options, cause):
    with pytest.raises(StartupError, match=cause):
        start(**options)
