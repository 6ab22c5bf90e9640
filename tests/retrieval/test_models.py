"""Each kind of model against sentence-transformers, and what its files may not ask for."""

import os
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from pelton_common.errors import StartupError
from pelton_engine.engine import InvalidRequest, SamplingParams
from pelton_tokenizer.text.vocabulary import Vocabulary
from tests.retrieval.models import (
    CROSS_ENCODER,
    E5,
    MINILM,
    MODELS,
    QUERY,
    TEXTS,
    Local,
    amend,
    assert_as_close_as_bf16,
    assert_same_bits_in_any_batch,
    expected,
    load_reference,
    write,
    write_modules,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MANY = [*TEXTS, *(TEXTS[count % 7][:count] + TEXTS[0] * (count // 4) for count in range(2, 26))]
EXACT = {"device": "cpu", "dtype": "float32"}


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name), tmp_path / name)


@pytest.mark.parametrize("name", MODELS)
def test_float32_matches_the_reference(saved, name):
    model = Local(saved(name), **EXACT)
    reference = load_reference(saved(name), model.reranks)
    texts = TEXTS if name == "qwen3-reranker" else [*TEXTS, "a <|pad|> b <|end|> c"]
    cases = [(QUERY, {}), (QUERY, {"prompt": "Ask: "})]
    for query, options in cases + [("", {}), (TEXTS[-1][:300], {})] * model.reranks:
        found, wanted = model(texts, query, **options), expected(reference, texts, query, **options)
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    "name", ["xlm-roberta", "bert-reranker", "qwen3-embedding", "qwen3-reranker"]
)
def test_a_model_that_the_reference_has_saved_again_matches_it(saved, name, tmp_path):
    reference = load_reference(saved(name), "reranker" in name)
    reference.save(str(tmp_path), create_model_card=False)
    found = Local(tmp_path, **EXACT)(TEXTS)
    np.testing.assert_allclose(found, expected(reference, TEXTS), rtol=1e-4, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_is_close_and_has_the_same_bits_in_any_batch(saved, name, device):
    model = Local(saved(name), device=device)
    assert_as_close_as_bf16(model, saved(name), MANY, device)
    assert_same_bits_in_any_batch(model, MANY)
    strained = Local(saved(name), device=device, step_tokens=37, max_running=3, graphs=False)
    assert strained(MANY).tobytes() == model(MANY).tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [MINILM, E5, CROSS_ENCODER])
def test_real_weights_match_the_reference(name, device):
    """PELTON_TEST_MODELS names a folder that has them, for a machine with no network."""
    if folder := os.environ.get("PELTON_TEST_MODELS"):
        name = f"{folder}/{name.partition('/')[2]}"
    folder = find_checkpoint(name, TOKENIZER_FILES, weights=True)
    model = Local(folder, device=device)
    assert_as_close_as_bf16(model, folder, TEXTS[:-1] + MANY[8:12], device)
    assert_same_bits_in_any_batch(model, TEXTS)
    if device == "cpu":
        wanted = expected(load_reference(folder, model.reranks), TEXTS)
        np.testing.assert_allclose(Local(folder, **EXACT)(TEXTS), wanted, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "XLMRobertaTokenizer"},
        {"tokenizer_class": "BertTokenizer"},
        {"tokenizer_class": "BertTokenizer", "do_lower_case": False},
        {"tokenizer_class": "BertTokenizerFast", "strip_accents": False},
    ],
)
def test_the_class_of_a_tokenizer_outranks_its_file_as_in_transformers(tmp_path, settings):
    if "Bert" in settings["tokenizer_class"]:
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "é", "É", "e"]
        tokenizer = Tokenizer(models.WordPiece({w: i for i, w in enumerate(words)}))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", "▁é", "▁É"]
        tokenizer = Tokenizer(models.Unigram([(word, -1.0) for word in words], 3))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, "tokenizer_config.json", settings)
    wanted = AutoTokenizer.from_pretrained(tmp_path).encode("É  é ", add_special_tokens=False)
    assert len(wanted) == 2 and Vocabulary(tmp_path).encode_each(["É  é "]) == [wanted]


def test_a_decoder_reuses_the_query_that_its_documents_share(saved):
    model = Local(saved("qwen3-reranker"), device="cpu")
    query, documents = TEXTS[0] * 2, ["one", "two", "three"]
    uncached = Local(saved("qwen3-reranker"), device="cpu", prefix_cache=False)
    assert model(documents, query).tobytes() == uncached(documents, query).tobytes()
    computed = [each.engine._loop.load.prefilled_tokens for each in (model, uncached)]
    assert computed[0] < 0.7 * computed[1]


def test_old_spellings_load_and_a_weight_that_is_not_finite_fails_only_its_text(saved, copy_of):
    tensors = load_file(path := copy_of("bert") / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][77] = float("inf")
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    for new, spelling in old.items():
        tensors = {name.replace(new, spelling): each.clone() for name, each in tensors.items()}
    save_file({f"bert.{name}": each for name, each in tensors.items()}, path)
    engine, plain = (Local(each, device="cpu").engine for each in (path.parent, saved("bert")))
    with pytest.raises(RuntimeError, match=r"text 1: .* not finite"):
        engine.embed([[5, 6], [5, 77]])
    assert engine.embed([[5, 6]]) == plain.embed([[5, 6]])


def test_the_engine_says_what_its_model_does(saved, tiny_model):
    engine = Local(saved("bert"), device="cpu").engine
    for call, message in [
        (lambda: engine.generate([[1]], SamplingParams()), "does not generate: it embeds"),
        (lambda: engine.score([[1]]), "does not rerank: it embeds"),
        (lambda: engine.embed([[1], []]), "text 1 has 0 tokens"),
        (lambda: engine.embed([[1] * 97]), "text 0 has 97 tokens, but must have from 1 to 96"),
        (lambda: engine.embed([[512]]), "outside the vocabulary"),
        (lambda: engine.embed([[1]], dimensions=129), "from 0 to 128"),
        (engine.sleep, "only pause"),
        (lambda: Local(tiny_model, device="cpu").engine.embed([[1]]), "not embed: it generates"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            call()


POOLING, MODEL = "1_Pooling/config.json", "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"


@pytest.mark.parametrize(
    ("name", "file", "changes", "message"),
    [
        ("bert", POOLING, {"pooling_mode_max_tokens": True}, "pooling_mode_max_tokens True is not"),
        ("bert", POOLING, {"pooling_mode_cls_token": True}, r"pooling_mode \['cls', 'mean'\]"),
        ("bert", POOLING, {"pooling_mode": "weightedmean"}, "'weightedmean' is not supported"),
        ("bert", MODEL, {"model_type": "SparseEncoder"}, "'SparseEncoder' is not supported"),
        ("bert", MODEL, {"default_prompt_name": "nothing"}, "default_prompt_name 'nothing'"),
        ("bert", MODEL, {"prompts": {"query": 3}}, "a text for each"),
        ("bert", TRANSFORMER, {"query_length": 32}, "query_length 32 is not supported"),
        ("bert", TRANSFORMER, {"max_seq_length": "long"}, "max_seq_length 'long'"),
        ("bert", "config.json", {"position_embedding_type": "alibi"}, "'alibi' is not supported"),
        ("bert", "config.json", {"hidden_act": "relu"}, "hidden_act 'relu' is not supported"),
        ("bert", "config.json", {"model_type": "mpnet"}, "'mpnet' cannot embed"),
        ("bert", "config.json", {"num_hidden_layers": 3}, "the weights lack encoder.layer.2"),
        ("bert-reranker", "config.json", {"id2label": {"0": "a", "1": "b"}}, "has 2 labels"),
        ("bert-reranker", MODEL, {"activation_fn": "own.Function"}, "'own.Function' is not"),
        ("qwen3-embedding", POOLING, {"pooling_mode": "mean"}, "only pool its last token"),
        ("qwen3-reranker", "1_LogitScore/config.json", {"true_token_id": 512}, "lacks a token"),
        ("qwen3-reranker", "tokenizer_config.json", {"chat_template": "a"}, "--chat-template"),
    ],
)
def test_a_setting_that_is_not_understood_stops_the_start(copy_of, name, file, changes, message):
    amend(folder := copy_of(name), file, **changes)
    with pytest.raises(StartupError, match=message) as raised:
        Local(folder, device="cpu")
    assert "\n" not in str(raised.value)


def test_modules_and_options_that_are_not_served_stop_the_start(saved, copy_of):
    write_modules(folder := copy_of("bert"), "Pooling", "Dense", "Normalize")
    with pytest.raises(StartupError, match="Transformer, Pooling, Dense, Normalize are not"):
        Local(folder)
    write(folder, "modules.json", [{"type": "Pooling", "path": "../other"}])
    with pytest.raises(StartupError, match="a path that names a subfolder"):
        Local(folder)
    with pytest.raises(StartupError, match="embeds, and cannot be served with --tensor-parallel"):
        Local(saved("bert"), tensor_parallel=2)
