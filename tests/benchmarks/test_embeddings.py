import re

import pytest

from benchmarks import embeddings
from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tokenizer():
    return find_checkpoint(embeddings.MINILM, TOKENIZER_FILES) / "tokenizer.json"


def test_texts_have_the_tokens_that_they_are_counted_as(tokenizer):
    texts, ids = embeddings.passages(tokenizer, [8, 100, 256] * 20)
    assert [each.ids for each in embeddings.load_tokenizer(tokenizer).encode_batch(texts)] == ids
    assert list(map(len, ids)) == [8, 100, 256] * 20


def test_every_way_in_is_measured_on_a_tiny_shape(tokenizer, monkeypatch, capsys):
    tiny = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2}
    monkeypatch.setattr(embeddings, "BERT_BASE", embeddings.BERT_BASE | tiny)
    embeddings.measure_gpu(tokenizer, 128, 1)
    output = capsys.readouterr().out
    assert len(re.findall(r"[1-9][\d,]* texts/s", output)) == 3 and output.count(" ms") == 2
