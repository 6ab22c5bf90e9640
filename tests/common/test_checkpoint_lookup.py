"""Hugging Face names are looked up on a stand-in for the hub, with a cache of their own."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from pelton_common.checkpoint import TOKENIZER_FILES, adapter_given_as, find_checkpoint, read_json
from pelton_common.errors import CheckpointError, StartupError
from pelton_engine.engine import Engine
from pelton_engine.options import EngineOptions
from tests.checkpoints import TINY
from tests.server import TIMEOUT, free_port, wait_for

FILES = {
    "config.json": "{}",
    "tokenizer.json": "{ }",
    "model.safetensors.index.json": json.dumps({"weight_map": {"w": "a.st", "b": "b.st"}}),
    "additional_chat_templates/tool_use.jinja": "T",
    "a.st": "a",
    "b.st": "b",
    "consolidated.safetensors": "the same weights again",
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        repository, name = self.path.split("/")[2], self.path.split("/", 5)[5]
        content, headers = b"", {}
        if name in self.server.faults:
            status, headers = self.server.faults[name], {"X-Error-Message": "Its own reason"}
        elif repository != "model":
            gated = repository == "gated"
            status, headers = 401, {"X-Error-Code": "GatedRepo" if gated else "RepoNotFound"}
        elif self.path.split("/")[4] == "absent":
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif name not in FILES:
            status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        else:
            status, content = 200, FILES[name].encode()
            headers = {"X-Repo-Commit": "c" * 40, "ETag": hashlib.sha1(content).hexdigest()}
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(*header)
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        self.server.flowing.wait(TIMEOUT)
        with suppress(OSError):
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, server.faults, server.flowing = [], {}, threading.Event()
        server.flowing.set()
        url = f"http://127.0.0.1:{server.server_port}"
        layout = "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + layout)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_only_the_needed_files_are_fetched_and_only_once(hub):
    hub.faults["chat_template.jinja"] = 404  # bare, as a mirror answers
    folder = find_checkpoint("owner/model", TOKENIZER_FILES)
    assert files_in(folder) == {"config.json", *FILES.keys() & TOKENIZER_FILES}
    assert find_checkpoint("owner/model", weights=True) == folder
    assert files_in(folder) == FILES.keys() - {"consolidated.safetensors"}
    hub.paths.clear()
    assert find_checkpoint("owner/model", TOKENIZER_FILES, weights=True) == folder
    assert hub.paths == []


@pytest.mark.parametrize("index", [FILES["model.safetensors.index.json"], "cut off", "[]"])
def test_one_file_of_weights_outranks_a_stale_index(hub, monkeypatch, index):
    monkeypatch.setitem(FILES, "model.safetensors.index.json", index)
    monkeypatch.setitem(FILES, "model.safetensors", "all of them")
    folder = find_checkpoint("owner/model", weights=True)
    assert files_in(folder) == {"config.json", "model.safetensors", "model.safetensors.index.json"}


def test_an_index_that_names_that_file_may_add_others(hub, monkeypatch):
    index = {"weight_map": {"w": "model.safetensors", "mtp": "a.st", "lost": "c.st"}}
    monkeypatch.setitem(FILES, "model.safetensors", "most of them")
    monkeypatch.setitem(FILES, "model.safetensors.index.json", json.dumps(index))
    assert files_in(find_checkpoint("owner/model", weights=True)) & {"a.st", "b.st"} == {"a.st"}


def test_tekken_is_fetched_only_in_place_of_the_usual_tokenizer(hub, monkeypatch):
    monkeypatch.setitem(FILES, "tekken.json", "{   }")
    folder = find_checkpoint("owner/model", TOKENIZER_FILES)
    assert "tekken.json" not in files_in(folder)
    (folder / "tokenizer.json").unlink()
    monkeypatch.delitem(FILES, "tokenizer.json")
    assert "tekken.json" in files_in(find_checkpoint("owner/model", TOKENIZER_FILES))


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"intermediate_size": 2**30}, {}, "GB of memory to load"),
        ({}, {"quantize": "fp8"}, "needs a GPU"),
        ({}, {"max_loras": 10**9}, "do not fit"),
        ({}, {"kv_cache_tokens": 10**12}, "does not fit"),
    ],
)
def test_what_the_small_files_tell_is_refused_before_any_weights(
    hub, monkeypatch, changes, options, words
):
    monkeypatch.setitem(FILES, "config.json", json.dumps(TINY | changes | {"model_type": "llama"}))
    with pytest.raises(StartupError, match=words):
        Engine(EngineOptions("owner/model", "cpu", **options))
    assert any(path.endswith("hf_quant_config.json") for path in hub.paths)
    assert not any(path.endswith((".st", ".safetensors")) for path in hub.paths)


def test_a_shape_that_the_gpu_refuses_is_refused_before_any_weights(hub, monkeypatch):
    config = TINY | {"model_type": "llama", "head_dim": 80}
    monkeypatch.setitem(FILES, "config.json", json.dumps(config))
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    with pytest.raises(StartupError, match="not 80; this model runs with --device cpu"):
        Engine(EngineOptions("owner/model", "cuda"))
    assert not any(path.endswith((".st", ".safetensors")) for path in hub.paths)


def test_a_name_may_end_in_a_revision(hub):
    find_checkpoint("owner/model@refs/pr/1", ["tokenizer.json"])
    assert hub.paths[0] == "/owner/model/resolve/refs%2Fpr%2F1/config.json"
    assert hub.paths[-1] == f"/owner/model/resolve/{'c' * 40}/tokenizer.json"
    with pytest.raises(CheckpointError, match="has no branch, tag or commit absent"):
        find_checkpoint("owner/model@absent")


def test_a_full_disk_is_not_blamed_on_the_network(hub, monkeypatch, tmp_path):
    def download(*_, **__):
        Path("/dev/full").write_text("weights")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(CheckpointError, match=f"No space left.*make room in {tmp_path}"):
        find_checkpoint("owner/model")


def test_offline_a_cached_model_is_found_and_another_is_explained(hub, monkeypatch):
    folder = find_checkpoint("owner/model", ["tokenizer.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_checkpoint("owner/model", TOKENIZER_FILES) == folder
    with pytest.raises(CheckpointError, match="not cached and cannot be downloaded"):
        find_checkpoint("owner/other")


def test_with_no_network_a_cached_model_is_found_and_a_line_says_so(hub, monkeypatch, caplog):
    folder = find_checkpoint("owner/model", ["tokenizer.json"])
    nowhere = f"http://127.0.0.1:{free_port()}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", nowhere)
    assert find_checkpoint("owner/model", TOKENIZER_FILES) == folder
    assert caplog.text.count("only the cached files of owner/model") == 1


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(("status", "cure"), [(403, "may read"), (429, "wait"), (503, "later")])
def test_only_a_404_means_that_a_file_is_absent(hub, monkeypatch, name, status, cure):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's retries
    hub.faults[name] = status
    with pytest.raises(CheckpointError, match=f"^{name}.*{status}: Its own reason.*{cure}"):
        find_checkpoint("owner/model", TOKENIZER_FILES)
    hub.faults.clear()
    monkeypatch.setitem(FILES, "generation_config.json", "{  }")
    assert "generation_config.json" in files_in(find_checkpoint("owner/model", TOKENIZER_FILES))


def test_a_stopped_download_leaves_nothing_to_pile_up_and_a_live_one_is_spared(hub, tmp_path):
    def partial_files():
        return list(tmp_path.rglob("*.incomplete"))

    folder = find_checkpoint("owner/model")
    hub.flowing.clear()
    script = "import pelton_common.checkpoint as c; c.find_checkpoint('owner/model', weights=True)"
    env = os.environ | {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], env=env) as download:
        try:
            wait_for(partial_files)
            assert find_checkpoint("owner/model") == folder and partial_files()
        finally:
            download.kill()
    hub.flowing.set()
    assert find_checkpoint("owner/model") == folder and not partial_files()


def test_an_adapter_alone_leads_to_its_base(hub, tmp_path, monkeypatch):
    (base := tmp_path / "base").mkdir()
    settings = json.dumps({"base_model_name_or_path": str(base)})
    (tmp_path / "adapter_config.json").write_text(settings)
    monkeypatch.delitem(FILES, "config.json")
    monkeypatch.setitem(FILES, "adapter_config.json", settings)
    monkeypatch.setitem(FILES, "adapter_model.safetensors", "factors")
    for model in (str(tmp_path), "owner/model"):
        assert find_checkpoint(model, weights=True) == base
    assert (adapter_given_as("owner/model") / "adapter_model.safetensors").read_text() == "factors"
    assert adapter_given_as(str(base)) is None


@pytest.mark.parametrize(
    ("base", "message"),
    [(None, "set its base_model"), ("owner/gone", "adapter for owner/gone, but"), (".", "one too")],
)
def test_an_adapter_without_a_base_is_refused(hub, tmp_path, monkeypatch, base, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    with pytest.raises(CheckpointError, match=message):
        find_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("model", "cure"),
    [
        ("owner/gated", "accept its licence.*HF_TOKEN"),
        ("owner/misspelt", "check the spelling"),
        ("./no/such/folder", "neither a folder"),
        (__file__, "give the folder"),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_line(hub, model, cure):
    with pytest.raises(CheckpointError, match=cure) as caught:
        find_checkpoint(model)
    assert model in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize("content", [b"[]", b'{"a": ', b"\xff\xfe{\x00}\x00"])
def test_a_file_that_is_no_json_object_is_named(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"config\.json"):
        read_json(tmp_path / "config.json")


def test_gguf_is_refused_by_name_with_what_loads(hub, tmp_path):
    (tmp_path / "model-Q4_0.gguf").touch()
    for model in (
        tmp_path,
        tmp_path / "model-Q4_0.gguf",
        "owner/Model-GGUF",
        "owner/M-GGUF:Q4_K_M",
    ):
        with pytest.raises(CheckpointError, match=r"is in GGUF.* safetensors.* AWQ"):
            find_checkpoint(str(model))
    (tmp_path / "model.safetensors").touch()
    assert find_checkpoint(str(tmp_path)) == tmp_path
