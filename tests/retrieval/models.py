"""Small random models that embed or rerank, in the published layouts, and their reference."""

import json
from functools import partial

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, processors

from pelton.v1.retrieval_pb2 import EmbedRequest, RerankRequest, RetrievalOptions
from pelton_engine.engine import Engine
from pelton_engine.options import EngineOptions
from pelton_tokenizer.text.prompts import PromptBuilder
from tests.checkpoints import END_ID, TINY, _randomize, save_tokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"

LIMIT = 96  # tokens, of the random models
QUERY = "Où tourne la roue à eau?"
TEXTS = [
    "A water wheel turns while the river runs.",
    "",
    " ",
    "Crème brûlée, cre\u0300me, ÅNGSTRÖM and İstanbul",
    "日本語のテキスト, 中文, 한국어",
    "Привет, мир! مرحبا नमस्ते 🌵",
    "  tabs\tand\r\nlines \x00 and a\u200bgap ",
    "the quick brown fox jumps over the lazy dog " * 70,  # too long for any of them
]
_ENCODER = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_attention_heads": 4,
    "vocab_size": 512,
    "max_position_embeddings": LIMIT,
}
_PAIR_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ eos_token }}Relevant?"
)
_PROMPTS = {"prompts": {"query": "Find this: ", "document": ""}, "default_prompt_name": None}


def write(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(content))


def amend(folder, name, **changes):
    path = folder / name
    write(folder, name, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def write_modules(folder, *names):
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{name}" * bool(i), "type": _module_type(name)}
        for i, name in enumerate(["Transformer", *names])
    ]
    write(folder, "modules.json", modules)


def _module_type(name):
    package = "cross_encoder.modules" if name == "LogitScore" else "models"
    return f"sentence_transformers.{package}.{name}"


def _save_model(folder, auto_class, model_type, **config):
    settings = transformers.AutoConfig.for_model(model_type, **config)
    model = auto_class.from_config(settings, dtype=torch.float32)
    _randomize(model, torch.Generator().manual_seed(0))
    transformers.logging.disable_progress_bar()
    model.to(torch.bfloat16).save_pretrained(folder)


def _save_wrapping(folder, single, pair=None, **settings):
    save_tokenizer(folder, 512)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ends = [("<|start|>", 1), ("<|end|>", END_ID)]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, ends)
    tokenizer.save(str(folder / "tokenizer.json"))
    amend(folder, "tokenizer_config.json", pad_token="<|pad|>", **settings)


def _encoder(folder, model_type, auto_class, **config):
    is_bert, opening = model_type == "bert", "<|start|> $A <|end|>"
    if not is_bert:
        config |= {"pad_token_id": 0, "type_vocab_size": 1, "max_position_embeddings": LIMIT + 1}
    _save_model(folder, auto_class, model_type, **_ENCODER | config)
    pair = f"{opening} $B:1 <|end|>:1" if is_bert else f"{opening} <|end|> $B <|end|>"
    names = ["input_ids", "attention_mask", *["token_type_ids"] * is_bert]
    _save_wrapping(
        folder, opening, pair, chat_template=None, model_max_length=LIMIT, model_input_names=names
    )


def _pool(folder, mode, normalizes, width=128, **pooling):
    write_modules(folder, "Pooling", *["Normalize"] * normalizes)
    settings = {"word_embedding_dimension": width, f"pooling_mode_{mode}": True, **pooling}
    write(folder, "1_Pooling/config.json", settings)
    write(folder, "sentence_bert_config.json", {"max_seq_length": LIMIT})
    write(folder, "config_sentence_transformers.json", _PROMPTS)


def _bert(folder):
    _encoder(folder, "bert", transformers.AutoModel)
    _pool(folder, "mean_tokens", normalizes=True)


def _bert_without_prompt(folder):
    _encoder(folder, "bert", transformers.AutoModel, hidden_act="gelu_new")
    _pool(folder, "mean_tokens", normalizes=False, include_prompt=False)
    amend(folder, "config_sentence_transformers.json", default_prompt_name="query")
    amend(folder, "sentence_bert_config.json", do_lower_case=True)


def _xlm_roberta(folder):
    _encoder(folder, "xlm-roberta", transformers.AutoModel, num_attention_heads=2)
    _pool(folder, "cls_token", normalizes=True)


def _cross_encoder(model_type, folder):
    _encoder(folder, model_type, transformers.AutoModelForSequenceClassification, num_labels=1)


def _qwen3_embedding(folder):
    _save_model(folder, transformers.AutoModel, "qwen3", **TINY)
    amend(folder, "config.json", architectures=["Qwen3ForCausalLM"])
    _save_wrapping(folder, "$A <|end|>")
    _pool(folder, "lasttoken", normalizes=True)


def _qwen3_reranker(folder):
    _save_model(folder, transformers.AutoModelForCausalLM, "qwen3", **TINY)
    _save_wrapping(folder, "$A", chat_template=_PAIR_TEMPLATE, model_max_length=LIMIT)
    write_modules(folder, "LogitScore")
    write(folder, "1_LogitScore/config.json", {"true_token_id": 300, "false_token_id": 41})
    call = {"method": "forward", "method_output_name": "logits"}
    settings = {"transformer_task": "text-generation", "module_output_name": "causal_logits"}
    settings["modality_config"] = {"text": call, "message": call | {"format": "flat"}}
    write(folder, "sentence_bert_config.json", settings)
    settings = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.linear.Identity"}
    prompts = {"prompts": {"query": "Judge."}, "default_prompt_name": "query"}
    write(folder, "config_sentence_transformers.json", settings | prompts)


MODELS = {
    "bert": _bert,
    "bert-without-prompt": _bert_without_prompt,
    "roberta-base": partial(
        _encoder, model_type="roberta", auto_class=transformers.AutoModelForMaskedLM
    ),
    "xlm-roberta": _xlm_roberta,
    "bert-reranker": partial(_cross_encoder, "bert"),
    "xlm-roberta-reranker": partial(_cross_encoder, "xlm-roberta"),
    "qwen3-embedding": _qwen3_embedding,
    "qwen3-reranker": _qwen3_reranker,
}


def load_reference(model, reranks, dtype=torch.float32, device="cpu"):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    kind = CrossEncoder if reranks else SentenceTransformer
    return kind(str(model), device=device, model_kwargs={"dtype": dtype})


def expected(reference, texts, query=QUERY, **options):
    if hasattr(reference, "predict"):
        found = reference.predict(
            [(query, text) for text in texts], convert_to_tensor=True, **options
        )
    else:
        found = reference.encode(texts, convert_to_tensor=True, **options)
    return found.float().cpu().numpy()


class Local:
    """The tokenizer service's inputs, and an engine in this process."""

    def __init__(self, folder, **options):
        prompts = PromptBuilder(folder)
        self.reranks, self._inputs = prompts.task == "rerank", prompts.inputs
        self.engine = Engine(EngineOptions(str(folder), **{"kv_cache_tokens": 4096} | options))

    def __call__(self, texts, query=QUERY, **options):
        options, limit = RetrievalOptions(truncate=True, **options), self.engine.max_context
        if self.reranks:
            request = RerankRequest(queries=[query], documents=texts, options=options)
            ids, second_starts = zip(*self._inputs.of_pairs(request, limit), strict=True)
            return np.array(self.engine.score(ids, second_starts), np.float32)
        request = EmbedRequest(texts=texts, options=options)
        ids = [each.ids for each in self._inputs.of_texts(request, limit)]
        skipped = self._inputs.unpooled_tokens(request)
        return np.array(self.engine.embed(ids, skipped_tokens=skipped), np.float32)


def assert_as_close_as_bf16(local, model, texts, device="cpu"):
    """Against float32, the error is at most 1.5 times that of the reference's own bf16."""
    # A score is one number, and those of one query err alike. So a reranker gets many queries.
    queries = [f"{i} {TEXTS[i % 7][:20]}" for i in range(12)] if local.reranks else [QUERY]
    texts = texts[:6] if local.reranks else texts
    dtypes = (torch.float32, torch.bfloat16)
    references = (load_reference(model, local.reranks, dtype, device) for dtype in dtypes)
    found, exact, rounded = (
        np.array([run(texts, query) for query in queries])
        for run in (local, *(partial(expected, each) for each in references))
    )
    error, allowed = np.linalg.norm(found - exact), 1.5 * np.linalg.norm(rounded - exact)
    assert error <= allowed, (error, allowed)


def assert_same_bits_in_any_batch(run, texts):
    together = run(texts)
    assert run(texts[::-1] * 3)[-len(texts) :][::-1].tobytes() == together.tobytes()
    assert b"".join(run([text]).tobytes() for text in texts) == together.tobytes()
