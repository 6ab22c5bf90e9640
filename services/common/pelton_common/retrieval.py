"""What a checkpoint that embeds or reranks does, from the files of sentence-transformers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pelton_common.checkpoint import MODULES, read_any_json, read_json
from pelton_common.errors import CheckpointError

GENERATE, EMBED, RERANK = "generate", "embed", "rerank"
_MODEL, _TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
_ENCODER = re.compile(r"(?i)\w*berta?(Model|ForMaskedLM|ForPreTraining|ForSequenceClassification)")
_POOLINGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_lasttoken": "lasttoken",
}
_SIGMOID, _IDENTITY = "torch.nn.modules.activation.Sigmoid", "torch.nn.modules.linear.Identity"
_ACTIVATIONS = (_SIGMOID, "torch.nn.Sigmoid", _IDENTITY, "torch.nn.Identity")


@dataclass(frozen=True, slots=True)
class Retrieval:
    task: str  # EMBED or RERANK
    pooling: str  # cls, mean or lasttoken
    normalizes: bool = False
    dimensions: int = 0  # that a vector is cut to, unless a request says otherwise
    sigmoid: bool = True  # of a score
    score_tokens: tuple[int, ...] = ()  # a score is the first one's logit, less the second one's
    max_tokens: int | None = None
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True
    lowercases: bool = False
    uses_template: bool = False  # its inputs are messages for the chat template
    adds_generation_prompt: bool = False


def read_retrieval(folder: Path) -> Retrieval | None:
    """None for a model that generates. Any setting that pelton would not follow is refused."""
    config = _Settings(folder / "config.json")
    architecture = next(iter(config.take("architectures", (list, str), [])), "")
    classifies = str(architecture).endswith("ForSequenceClassification")
    if (folder / MODULES).exists():
        found = _read_modules(folder, classifies)
        found = _with_transformer(found, _Settings(folder / _TRANSFORMER))
    elif _ENCODER.fullmatch(str(architecture)):
        found = Retrieval(RERANK, "cls") if classifies else Retrieval(EMBED, "mean")
    else:
        return None
    tokenizer = _Settings(folder / "tokenizer_config.json")
    tokenizer.choose("truncation_side", "right")
    most = int(min(tokenizer.take("model_max_length", (int, float), 0), 2**31))
    found = replace(found, max_tokens=found.max_tokens or (most if most > 0 else None))
    return _with_model(found, _Settings(folder / _MODEL), config)


class _Settings:
    """A JSON object, which remembers the keys that nobody has asked for."""

    def __init__(self, path: Path, values: dict[str, Any] | None = None) -> None:
        self.path = path
        self._left = dict(read_json(path, optional=True) if values is None else values)

    def take(self, key: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
        value = self._left.pop(key, None)
        if value is not None and not isinstance(value, kind):
            raise self.unsupported(key, value)
        return default if value is None else value

    def count(self, key: str, least: int = 1) -> int | None:
        value: int | None = self.take(key, int)
        if value is not None and (value < least or isinstance(value, bool)):
            raise self.unsupported(key, value)
        return value

    def choose(self, key: str, *choices: object, default: Any = None) -> Any:
        if (value := self.take(key, object)) is not None and value not in choices:
            raise self.unsupported(key, value, " or ".join(map(repr, choices)))
        return default if value is None else value

    def section(self, key: str) -> "_Settings":
        return _Settings(self.path, self.take(key, dict, {}))

    def refuse_rest(self, *harmless: str) -> None:
        for key, value in self._left.items():
            if key not in harmless and value:
                raise self.unsupported(key, value)

    def unsupported(self, key: str, value: object, instead: str = "") -> CheckpointError:
        cure = f"with {instead}" if instead else "without it"
        return CheckpointError(
            f"{self.path}: {key} {value!r:.80} is not supported; use a model {cure}"
        )


def _modules(path: Path) -> list[tuple[str, str]]:
    """Each module's class, and its folder."""
    try:
        modules = [(each["type"], each["path"]) for each in read_any_json(path)]
        if all(re.fullmatch(r"(\w[\w.-]*)?", folder) for _, folder in modules):
            return [(re.sub(r"^sentence_transformers\..*\.", "", t), at) for t, at in modules]
    except (KeyError, TypeError):
        pass
    raise CheckpointError(f"{path}: each module needs a type, and a path that names a subfolder")


def _read_modules(folder: Path, classifies: bool) -> Retrieval:
    match _modules(folder / MODULES):
        case [("Transformer", "")] if classifies:
            return Retrieval(RERANK, "cls")
        case [("Transformer", ""), ("LogitScore", at)]:
            return _logit_score(_required(folder / at / "config.json"))
        case [("Transformer", ""), ("Pooling", at)]:
            return _pooling(_required(folder / at / "config.json"))
        case [("Transformer", ""), ("Pooling", at), ("Normalize", last)]:
            normalize = _Settings(folder / last / "config.json")
            for key in ("module_input_name", "module_output_name"):
                normalize.choose(key, "sentence_embedding")
            normalize.refuse_rest()
            return replace(_pooling(_required(folder / at / "config.json")), normalizes=True)
        case modules:
            raise CheckpointError(
                f"{folder / MODULES}: the modules {', '.join(name for name, _ in modules)} are not "
                "supported; use a model with a Transformer in its top folder, and then Pooling, "
                "Pooling and Normalize, or LogitScore"
            )


def _required(path: Path) -> _Settings:
    return _Settings(path, read_json(path))


def _logit_score(settings: _Settings) -> Retrieval:
    true, false = settings.count("true_token_id", 0), settings.count("false_token_id", 0)
    if true is None:
        raise CheckpointError(f"{settings.path}: true_token_id is missing; download it again")
    settings.choose("module_input_name", "causal_logits")
    settings.refuse_rest()
    return Retrieval(RERANK, "lasttoken", score_tokens=(true,) if false is None else (true, false))


def _pooling(settings: _Settings) -> Retrieval:
    older = [mode for key, mode in _POOLINGS.items() if settings.take(key, bool)]
    given = settings.take("pooling_mode", (str, list), older or "mean")
    modes = [given] if isinstance(given, str) else given
    if len(modes) != 1 or modes[0] not in _POOLINGS.values():
        raise settings.unsupported("pooling_mode", given, "one of cls, mean and lasttoken")
    found = Retrieval(EMBED, modes[0], pools_prompt=settings.take("include_prompt", bool, True))
    settings.refuse_rest("word_embedding_dimension", "embedding_dimension")
    return found


def _with_transformer(found: Retrieval, settings: _Settings) -> Retrieval:
    task, output = "feature-extraction", "token_embeddings"
    if found.task == RERANK:
        task, output = "sequence-classification", "scores"
    if found.score_tokens:
        task, output = "text-generation", "causal_logits"
    settings.choose("transformer_task", task)
    settings.choose("module_output_name", output)
    modalities, processing = map(settings.section, ("modality_config", "processing_kwargs"))
    message, template = modalities.section("message"), processing.section("chat_template")
    message.choose("format", "flat", "auto")
    found = replace(
        found,
        max_tokens=settings.count("max_seq_length"),
        lowercases=settings.take("do_lower_case", bool, False),
        uses_template=bool(message.choose("method", "forward")),
        adds_generation_prompt=template.take("add_generation_prompt", bool, False),
    )
    template.refuse_rest()
    processing.refuse_rest()
    modalities.refuse_rest("text")
    settings.refuse_rest("unpad_inputs")
    return found


def _with_model(found: Retrieval, settings: _Settings, config: _Settings) -> Retrieval:
    settings.choose("model_type", "SentenceTransformer" if found.task == EMBED else "CrossEncoder")
    prompts = {name: text or "" for name, text in settings.take("prompts", dict, {}).items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise settings.unsupported("prompts", prompts, "a text for each")
    if found.task == EMBED:  # every embedder answers to these two names
        document = prompts.get("passage") or prompts.get("corpus", "")
        prompts = {"query": "", "document": document} | prompts
    default = settings.choose("default_prompt_name", *prompts)
    # Releases of sentence-transformers have kept it in three places. The newest wins.
    activation = config.choose("sbert_ce_default_activation_function", *_ACTIVATIONS)
    for each in (config.section("sentence_transformers"), settings):
        activation = each.choose("activation_fn", *_ACTIVATIONS, default=activation)
    dimensions = settings.count("truncate_dim") or 0
    settings.refuse_rest("__version__", "similarity_fn_name", "keep_in_fp32_modules")
    return replace(
        found,
        dimensions=dimensions,
        sigmoid=not str(activation).endswith("Identity"),
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
    )
