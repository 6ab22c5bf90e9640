"""Hugging Face names are looked up on a stand-in for the hub, with a cache of their own."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint, read_json
from pelton_common.errors import CheckpointError

FILES = {
    "config.json": "{}",
    "tokenizer.json": "{ }",
    "model.safetensors.index.json": json.dumps({"weight_map": {"w": "a.st", "b": "b.st"}}),
    "a.st": "a",
    "b.st": "b",
    "consolidated.safetensors": "the same weights again",
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        repository, name = self.path.split("/")[2], self.path.split("/")[-1]
        content, headers = b"", {}
        if repository != "model":
            gated = repository == "gated"
            status, headers = 401, {"X-Error-Code": "GatedRepo" if gated else "RepoNotFound"}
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
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        url = f"http://127.0.0.1:{server.server_port}"
        layout = "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + layout)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_needed_files_are_fetched_and_only_once(hub):
    folder = find_checkpoint("owner/model", TOKENIZER_FILES)
    assert {file.name for file in folder.iterdir()} == {"config.json", "tokenizer.json"}
    assert find_checkpoint("owner/model", weights=True) == folder
    assert {file.name for file in folder.iterdir()} == FILES.keys() - {"consolidated.safetensors"}
    hub.paths.clear()
    assert find_checkpoint("owner/model", TOKENIZER_FILES, weights=True) == folder
    assert hub.paths == []


def test_offline_a_cached_model_is_found_and_another_is_explained(hub, monkeypatch):
    folder = find_checkpoint("owner/model", ["tokenizer.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_checkpoint("owner/model", TOKENIZER_FILES) == folder
    with pytest.raises(CheckpointError, match="not cached and cannot be downloaded"):
        find_checkpoint("owner/other")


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
