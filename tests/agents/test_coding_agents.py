"""Codex and opencode, told only the address and the model's name, finish a scripted session."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from pelton_engine.core.plan import PAGE_TOKENS
from tests.agents.puppet import Puppet
from tests.chat.families import XML
from tests.chat.templates import SOURCES, needs_trl
from tests.server import GRANITE, TIMEOUT, Server, wait_for

pytestmark = [pytest.mark.slow, needs_trl]

CONTEXT = 24_000  # less than the max_tokens that opencode sends
TASK = "Mend the greeting."
FAILING = "cat no-such-file"
DONE = "The greeting is mended."


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    for name in ("package.json", "package-lock.json"):
        shutil.copy(Path(__file__).with_name(name), folder)
    subprocess.run(["npm", "ci", "--silent", "--no-audit"], cwd=folder, check=True)
    yield folder / "node_modules" / ".bin"
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Random weights, with Granite's tokenizer and Qwen3-Coder's template."""
    from tests.checkpoints import save_checkpoint

    granite = find_checkpoint(GRANITE, TOKENIZER_FILES)
    config = json.loads((granite / "config.json").read_text())
    sizes = {key: config[key] for key in ("vocab_size", "eos_token_id")}
    folder = tmp_path_factory.mktemp("model")
    save_checkpoint(folder, num_hidden_layers=1, max_position_embeddings=CONTEXT, **sizes)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(granite / name, folder / name)
    template = SOURCES["qwen3_coder"]
    (folder / "chat_template.jinja").write_text(template)
    flags = ["--model", folder, "--served-name", "m"]
    with Server("--model", folder, "--device", "cpu", command="engine") as engine:
        wait_for(lambda: engine.address in engine.output or engine.process.poll() is not None)
        with Puppet(engine.address, folder, sizes["eos_token_id"]) as puppet:
            flags += ["--engine", puppet.address, "--workers", 1, "--log-format", "json"]
            with Server(*flags, command="tokenizer").ready() as server:
                server.engine = puppet
                yield server


def codex(url, home, work):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(f"""
        model = "m"
        model_provider = "pelton"
        check_for_update_on_startup = false
        analytics.enabled = false
        features.plugins = false  # which it would fetch

        [model_providers.pelton]
        name = "pelton"
        base_url = "{url}/v1"
    """)
    patch = "*** Update File: hello.txt\n@@\n-helo\n+hello"
    edit = f"apply_patch <<'END'\n*** Begin Patch\n{patch}\n*** End Patch\nEND"
    calls = [
        ("exec_command", {"cmd": edit}),
        ("exec_command", {"cmd": FAILING, "yield_time_ms": 30_000}),
        ("view_image", {"path": str(work / "shot.png")}),
        ("exec_command", {"cmd": "cat hello.txt", "yield_time_ms": 30_000}),
    ]
    # Its own sandbox needs namespaces, which a container may not have.
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", TASK]
    return command, {}, calls


def opencode(url, home, work):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {"m": {}},
    }
    settings = {"model": "pelton/m", "provider": {"pelton": provider}}
    (work / "opencode.json").write_text(json.dumps(settings))
    path = str(work / "hello.txt")
    calls = [
        ("read", {"filePath": path, "limit": 10}),
        ("edit", {"filePath": path, "oldString": "helo", "newString": "hello"}),
        ("bash", {"command": FAILING, "description": "Shows a file"}),
        ("read", {"filePath": str(work / "shot.png")}),
        ("bash", {"command": "cat hello.txt", "description": "Shows the greeting"}),
    ]
    off = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE")
    environment = {f"OPENCODE_DISABLE_{name}": "1" for name in off} | {"npm_config_offline": "true"}
    return ["opencode", "run", TASK], environment, calls


@pytest.mark.parametrize("agent", [codex, opencode])
def test_a_session_with_an_edit_a_failure_and_a_picture_ends_well_and_stays_cached(
    programs, server, tmp_path, agent
):
    home, work = tmp_path / "home", tmp_path / "work"
    home.mkdir()
    work.mkdir()
    (work / "hello.txt").write_text("helo\n")
    pytest.importorskip("PIL.Image").new("RGB", (32, 32), "red").save(work / "shot.png")
    command, environment, calls = agent(server.url, home, work)
    script = [f"Next.\n\n{XML.call(*call)}" for call in calls] + [DONE]
    script[1] = script[1].replace(XML.opening, "")  # as Qwen3-Coder often does
    prompts = []

    def reply(prompt):
        if "<tools>" not in prompt:  # opencode asks for a title
            return "Greeting"
        prompts.append(prompt)
        return script[min(len(prompts), len(script)) - 1]

    server.engine.reply, earlier = reply, len(server.output)
    environment |= {"HOME": str(home), "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        command,
        cwd=work,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert done.returncode == 0 and DONE in done.stdout, done.stdout + done.stderr
    assert (work / "hello.txt").read_text() == "hello\n"
    assert len(prompts) == len(script) and not server.engine.forbidden
    assert "No such file" in prompts[-1] and "image" in prompts[-1].rpartition("shot.png")[2]

    def requests():
        lines = [line for line in server.output[earlier:].splitlines() if '"outcome"' in line]
        return list(map(json.loads, lines))

    def turns():
        return [each for each in requests() if each["prompt_tokens"] > 2000]  # a title's is short

    wait_for(lambda: len(turns()) == len(script))
    assert {each["outcome"] for each in requests()} == {"ok"}
    for last, turn in zip(turns(), turns()[1:], strict=False):
        assert turn["cached_tokens"] > last["prompt_tokens"] - PAGE_TOKENS
