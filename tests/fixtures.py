"""Servers that tests share. Imports are late, so that tests which use none pay for none."""

from contextlib import contextmanager

import pytest


@pytest.fixture(scope="session")
def vocabulary_folder(tmp_path_factory):
    from tests.vocabularies import save_vocabulary

    return save_vocabulary(tmp_path_factory.mktemp("vocabulary"))


@pytest.fixture(scope="session")
def spell(vocabulary_folder):
    """The IDs of each text in turn, by the tokenizers library alone."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(vocabulary_folder / "tokenizer.json"))
    return lambda *texts: [
        id for text in texts for id in tokenizer.encode(text, add_special_tokens=False).ids
    ]


@contextmanager
def serve_scripted(folder, *flags, vocab_size=512, **settings):
    """`pelton tokenizer` in front of `.engine`, a ScriptedEngine."""
    from tests.scripted_engine import ScriptedEngine
    from tests.server import Server

    with ScriptedEngine(vocab_size, **settings) as engine:
        flags = ("--model", folder, "--served-name", "m", "--engine", engine.address, *flags)
        with Server(*flags, "--workers", 1, command="tokenizer").ready() as server:
            server.engine = engine
            yield server
            assert "Traceback" not in server.output


@pytest.fixture(scope="session")
def scripted_server(vocabulary_folder):
    with serve_scripted(vocabulary_folder) as server:
        yield server


@pytest.fixture(scope="session")
def scripted_client(scripted_server):
    with scripted_server.client() as client:
        yield client


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random float32 model whose chat template shows tools."""
    from tests.checkpoints import save_checkpoint, torch
    from tests.vocabularies import save_vocabulary

    folder = save_checkpoint(tmp_path_factory.mktemp("tiny"), dtype=torch.float32)
    config = (folder / "config.json").read_text()
    save_vocabulary(folder)
    (folder / "config.json").write_text(config)
    return folder


@pytest.fixture(scope="session")
def tiny_server(tiny_folder):
    """`pelton serve` on the tiny model, in float32 on the CPU, with a context of 1,024."""
    from tests.server import Server

    flags = ["--model", tiny_folder, "--served-name", "m", "--device", "cpu", "--dtype", "float32"]
    flags += ["--max-context", 1024, "--workers", 2]
    with Server(*flags, env={"OMP_NUM_THREADS": "1"}).ready() as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture(scope="session")
def smollm_server():
    """`pelton serve` with its defaults: a real model, downloaded."""
    from tests.server import Server

    with Server().ready() as server:
        yield server
