import os
import re
import subprocess
import sys

import pytest

from pelton_cli.main import main
from tests.server import TIMEOUT, Server, free_port, is_gone
from tests.vocabularies import save_vocabulary

# Only what a plain install has can be imported: the standard library, grpc and protobuf.
PLAIN_INSTALL = """
import sys
for name in ("torch", "numpy", "tokenizers", "huggingface_hub", "grpc_health", "uvloop", "rich"):
    sys.modules[name] = None
from pelton_cli.main import main
sys.exit(main())
"""


def run(*args, input="", **env):
    command = [sys.executable, "-c", PLAIN_INSTALL, *args]
    return subprocess.run(
        command, input=input, env=os.environ | env, capture_output=True, text=True, timeout=TIMEOUT
    )


def test_generate_and_chat_need_only_the_plain_install(tiny_server):
    def answer(call, prompt):
        return "".join(piece.text for piece in call(prompt, max_tokens=6, seed=1, temperature=0.5))

    def printed(*args, **more):
        flags = ["--max-tokens", "6", "--temperature", "0.5"]
        result = run(*args, *flags, PELTON_ADDRESS=tiny_server.address, PELTON_SEED="1", **more)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.splitlines()

    with tiny_server.client() as client:
        first = answer(client.chat, "hi")
        said = [("user", "hi"), ("assistant", first), ("user", "go")]
        second = answer(client.chat, [{"role": role, "content": text} for role, text in said])
        continued = answer(client.generate, "hi")
    assert printed("generate", "hi") == f"{first}\n".splitlines()
    assert printed("generate", "--raw", "-", input="hi") == f"{continued}\n".splitlines()
    expected = f"{first}\n{second}\n{first}\n".splitlines()
    assert printed("chat", input="hi\n\ngo\n/clear\nhi\n") == expected


def test_a_plain_install_says_which_extra_serves():
    result = run("serve")
    assert result.returncode == 1 and "`server` extra" in result.stderr


def test_generate_says_when_there_is_no_server(capsys):
    assert main(["generate", "--address", f"127.0.0.1:{free_port()}", "hi"]) == 1
    assert "start `pelton serve`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "env", "message"),
    [
        (["serve", "--port", "70000"], {}, "--port: '70000' is not a port"),
        (["serve", "--memory-fraction", "nan"], {}, "--memory-fraction"),
        (["tokenizer", "--engine", "http://engine:1"], {}, "HOST:PORT"),
        (["tokenizer", "--api-key", ""], {}, "--api-key"),
        (["serve"], {"PELTON_PREFIX_CACHE": "maybe"}, "PELTON_PREFIX_CACHE: 'maybe'"),
        (["engine"], {"PELTON_DEVICE": "tpu", "PELTON_MODEL": ""}, "PELTON_DEVICE.*auto, cpu"),
    ],
)
def test_a_bad_option_is_named(args, env, message, monkeypatch, capsys):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="2"):
        main(args)
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize("taken", [0, 1, 2])
def test_a_taken_port_is_refused_not_shared(tiny_server, taken):
    ports = [tiny_server.ports[i] if i == taken else free_port() for i in range(3)]
    with Server(ports=ports) as second:
        assert second.wait() == 1
        assert second.output.startswith(f"pelton: cannot listen on 127.0.0.1:{ports[taken]}")


def test_a_broken_checkpoint_gets_one_line_however_many_workers_find_it(tmp_path):
    pointer = save_vocabulary(tmp_path) / "tokenizer.json"
    pointer.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with Server("--model", tmp_path, "--workers", 2, command="tokenizer") as server:
        assert server.wait() == 1
        [line] = server.output.splitlines()
    assert str(pointer) in line and "git lfs pull" in line


@pytest.mark.slow
def test_a_model_with_no_template_is_warned_of_once_and_still_completes(scripted_server, tmp_path):
    folder = save_vocabulary(tmp_path, chat_template=None)
    flags = ["--model", folder, "--engine", scripted_server.engine.address, "--workers", 2]
    with Server(*flags, command="tokenizer").ready() as server:
        assert server.output.count("no chat template") == 1
        assert "--raw" in run("generate", "--address", server.address, "hi").stderr
        assert run("generate", "--address", server.address, "--raw", "hi").returncode == 0
        processes = server.descendants()
        assert server.stop() == 0 and all(map(is_gone, processes))
