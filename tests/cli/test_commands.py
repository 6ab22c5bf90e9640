import os
import pty
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import pelton
from pelton_cli.main import main
from pelton_cli.options.parsing import parse
from tests.server import PELTON, TIMEOUT, Server, free_port, is_gone, wait_for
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
    assert printed("chat", input="hi\n\ngo\n/clear\nhi\n/exit\nhi\n") == expected


@pytest.fixture
def sent(scripted_server, scripted_client, monkeypatch):
    """The requests that reach the engine, and a reader of their prompts."""
    script = scripted_server.engine.script([5, 2])
    monkeypatch.setitem(scripted_server.engine._scripts, "", script)  # the command sends no salt
    monkeypatch.setenv("PELTON_ADDRESS", scripted_server.address)
    return script.starts, lambda start: scripted_client.detokenize(start.prompt_ids)


def test_generate_sends_piped_text_with_its_prompt_and_the_sampling_flags(sent):
    starts, prompt_of = sent
    flags = ["--top-k=3", "--min-p=0.5", "--presence-penalty=-1", "--stop=a", "--stop=b"]
    assert run("generate", "--raw", *flags, "Sum up.", input="\ufeffone\r\ntwo\r\n").returncode == 0
    assert run("generate", "--raw", input="alone").returncode == 0
    assert [prompt_of(start) for start in starts] == ["one\ntwo\n\nSum up.", "alone"]
    params = starts[0].params
    assert (params.top_k, params.min_p, params.presence_penalty) == (3, 0.5, -1)


def test_generate_refuses_a_system_message_that_raw_would_drop(capsys):
    assert main(["generate", "--raw", "--system", "Be brief.", "hi"]) == 1
    assert "no place for --system" in capsys.readouterr().err


def test_chat_takes_a_pasted_paragraph_as_one_message(sent):
    starts, prompt_of = sent
    terminal, theirs = pty.openpty()

    def read_until(text):
        screen = b""
        while text not in screen:
            screen += os.read(terminal, 4096)
        return screen

    with subprocess.Popen([*PELTON, "chat"], stdin=theirs, stdout=theirs) as chat:
        try:
            read_until(b"> ")
            os.write(terminal, b"/hlep\n")
            assert b"/exit" in read_until(b"reply.\r\n> ")
            os.write(terminal, b"one\n\ntwo\nthree\n")
            wait_for(lambda: starts)
            os.write(terminal, b"/exit\n")
            assert chat.wait(TIMEOUT) == 0
        finally:
            chat.kill()
            os.close(terminal)
            os.close(theirs)
    assert len(starts) == 1 and "one\n\ntwo\nthree" in prompt_of(starts[0])


def test_a_url_or_another_of_the_servers_ports_gets_the_cure(tiny_server, capsys):
    cure = "`pelton serve` prints beside gRPC"
    for address in (tiny_server.engine_address, tiny_server.url.removeprefix("http://")):
        assert main(["generate", "--address", address, "hi"]) == 1
        assert cure in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["chat", "--address", f"{tiny_server.url}/v1"])
    assert cure in capsys.readouterr().err
    with pytest.raises(ValueError, match=cure):
        pelton.Client(tiny_server.url)


def test_the_version_is_that_of_the_package(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"pelton {project['version']}\n"


def test_a_misspelt_variable_is_warned_of_and_no_other_is(monkeypatch, capsys):
    # Kubernetes sets the last two for a service named pelton.
    for name in ("MAX_CONTXT", "MAX_NUM_SEQS", "SEED", "GPU", "SERVICE_HOST", "PORT_8000_TCP"):
        monkeypatch.setenv(f"PELTON_{name}", "1")
    parse(["serve"])
    assert capsys.readouterr().err.splitlines() == [
        "pelton: PELTON_MAX_CONTXT is ignored; did you mean PELTON_MAX_CONTEXT?",
        "pelton: PELTON_MAX_NUM_SEQS is ignored; did you mean PELTON_MAX_RUNNING?",
    ]


def test_a_plain_install_says_which_extra_serves():
    result = run("serve")
    assert result.returncode == 1 and "`server` extra" in result.stderr


def test_generate_says_when_there_is_no_server(capsys):
    assert main(["generate", "--address", f"127.0.0.1:{free_port()}", "hi"]) == 1
    assert "start `pelton serve`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "env", "message"),
    [
        (["serv"], {}, "did you mean serve"),
        (["generate", "--temprature", "0", "hi"], {}, "did you mean --temperature"),
        (["generate", "two", "words"], {}, "in quotes"),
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
