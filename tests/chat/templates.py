"""Real chat templates, read from the installed trl."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from tests.replies import Model
from tests.vocabularies import byte_level_tokenizer, save_vocabulary

trl = find_spec("trl")  # importing it would take many seconds
needs_trl = pytest.mark.skipif(not trl, reason="trl is not installed")
FILES = Path(trl.origin).with_name("chat_templates").glob("*.jinja") if trl else []
SOURCES = {path.stem: path.read_text() for path in sorted(FILES)}
CONTROL = re.compile(r"""<[|｜][^<>\s']+>|<\w+\|>|\[/?[A-Z_]{4,}\]""")  # noqa: RUF001


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """With the template's markers as tokens: control tokens, but for Qwen's tags."""
    base = byte_level_tokenizer()

    def folder(name):
        if name not in SOURCES:
            return find_checkpoint(name, TOKENIZER_FILES)
        source, tokenizer = SOURCES[name], base.from_str(base.to_str())
        tokenizer.add_special_tokens(sorted({*CONTROL.findall(source), "<|constrain|>"}))
        tokenizer.add_tokens(["<think>", "</think>"])
        return save_vocabulary(tmp_path_factory.mktemp(name), tokenizer, chat_template=source)

    return cache(folder)


@pytest.fixture(scope="module")
def model_of(folder_of):
    return cache(lambda name: Model(folder_of(name)))
