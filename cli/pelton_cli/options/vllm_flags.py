"""Turns the flags of a `vllm serve` command into pelton's, or says what to change."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass


class Untranslatable(ValueError):
    """The message says what to change."""


@dataclass(frozen=True, slots=True)
class Alias:
    """The same setting under another name. `convert` may give None, for pelton's default."""

    option: str
    convert: Callable[[str], str | None] = str
    difference: str = ""
    takes_several: bool = False  # values, of which `option` takes one each time


@dataclass(frozen=True, slots=True)
class Needless:
    """Accepted, with any value or only with those named. For another, `cure` applies."""

    why: str
    values: Collection[str] | None = None
    cure: str = ""
    takes_value: bool = True


@dataclass(frozen=True, slots=True)
class Unsupported:
    cure: str


def _tokens(text: str) -> str | None:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", text):
        unit = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]]
        return str(int(float(match[1]) * unit))
    return None if text in ("-1", "auto") else text


def _kv_dtype(text: str) -> str:
    return {"fp8_e4m3": "fp8", "bfloat16": "auto"}.get(text, text)


def _quantization(text: str) -> str | None:
    if re.fullmatch(r"(awq|gptq)(_marlin)?|compressed-tensors|moe_wna16|mxfp4", text):
        return None
    if text != "fp8":
        raise Untranslatable(
            "drop it, since a checkpoint's own format is read from its config.json; "
            "--quantize shrinks one that has none"
        )
    return text


def _speculation(text: str) -> str:
    with suppress(AttributeError, KeyError, ValueError):
        config = json.loads(text)
        method = config.get("method", "draft_model")
        if method == "ngram":
            return "ngram"
        if method.endswith("mtp"):
            return str(config.get("model") or "mtp")
        if method in ("draft_model", "eagle3", "dflash", "dflash2"):
            return str(config["model"])
    raise Untranslatable(
        "use --speculate ngram, mtp, or a drafter: EAGLE-3, DFlash or a small model"
    )


def _origins(text: str) -> str:
    with suppress(TypeError, ValueError):
        if isinstance(origins := json.loads(text), list):
            return ",".join(origins)
    return text


def _logprobs(text: str) -> str:
    if text not in ("raw_logprobs", "processed_logprobs"):
        raise Untranslatable("logits are not reported: use raw_logprobs or processed_logprobs")
    return "raw" if text == "raw_logprobs" else "after-temperature"


def _switch(why: str) -> Needless:
    return Needless(why, takes_value=False)


_FROM_TEMPLATE = "the form of tool calls and reasoning is read from the chat template"
_NO_CODE = "no code from a checkpoint is ever run"
_OWN_GRAPHS = "the kernels are built ahead, and the steps to record are chosen at start"
_KEEPS_IMAGES = "the engine always keeps recent images"
_OWN_FILES = "the files that transformers reads are always used"
_ONE_BACK_END = "there is one back end"
_LOG_LEVEL = "--log-level sets how much is logged"
_OWN_SAMPLING = "use --override-generation-config, or send the sampling fields with each request"
_ONE_COPY = "run a server for each replica, behind a proxy"
_TASK = Needless(
    "the checkpoint's files say whether it generates, embeds or reranks",
    ("auto", "generate", "pooling", "embed", "embedding", "score"),
    "pelton generates, embeds and reranks, as the checkpoint's files say",
)
_EDIT_CONFIG = Unsupported("make the change in the config.json of a local copy of the model")

FLAGS: dict[str, Alias | Needless | Unsupported] = {
    "--max-model-len": Alias("--max-context", _tokens),
    "--served-model-name": Alias("--served-name"),
    "--gpu-memory-utilization": Alias(
        "--memory-fraction", difference="it is a share of the memory that the weights leave free"
    ),
    "--kv-offloading-size": Alias("--kv-host-gb"),
    "--max-num-seqs": Alias("--max-running"),
    "--max-num-queued-reqs": Alias("--max-waiting"),
    "--max-num-batched-tokens": Alias("--step-tokens", _tokens),
    "--tensor-parallel-size": Alias("--tensor-parallel"),
    "--kv-cache-dtype": Alias("--kv-dtype", _kv_dtype),
    "--quantization": Alias(
        "--quantize",
        _quantization,
        "only fp8 counts, since a stored format is read from config.json",
    ),
    "--speculative-config": Alias("--speculate", _speculation, "only its method or model counts"),
    "--logprobs-mode": Alias(
        "--default-logprobs", _logprobs, "of the sampling settings, only temperature applies"
    ),
    "--enable-prefix-caching": Alias("--prefix-cache"),
    "--no-enable-prefix-caching": Alias("--no-prefix-cache"),
    "--enforce-eager": Alias("--no-graphs"),
    "--no-enforce-eager": Alias("--graphs"),
    "--allowed-origins": Alias("--cors-origins", _origins),
    "--ssl-certfile": Alias("--tls-cert"),
    "--ssl-keyfile": Alias("--tls-key"),
    "--api-server-count": Alias("--workers"),
    "--lora-modules": Alias("--lora", takes_several=True),
    "--enable-lora": _switch("--lora or --max-loras makes room for adapters"),
    "--max-cpu-loras": Needless("every loaded adapter is on the device"),
    "--enable-auto-tool-choice": _switch(_FROM_TEMPLATE),
    "--tool-call-parser": Needless(_FROM_TEMPLATE),
    "--enable-reasoning": _switch(_FROM_TEMPLATE),
    "--reasoning-parser": Needless(_FROM_TEMPLATE),
    "--chat-template-content-format": Needless("the form of content is read from the template"),
    "--trust-remote-code": _switch(_NO_CODE),
    "--no-trust-remote-code": _switch(_NO_CODE),
    "--enable-chunked-prefill": _switch("long prompts are always cut into chunks"),
    "--async-scheduling": _switch("on a GPU, a step is always planned while the last one runs"),
    "--enable-prompt-tokens-details": _switch("usage always has the cached tokens"),
    "--enable-request-id-headers": _switch("every reply has x-request-id"),
    "--seed": Needless("each request has a seed of its own"),
    "--swap-space": Needless("a preempted request comes back from the host tier"),
    "--kv-offloading-backend": Needless(_ONE_BACK_END),
    "--block-size": Needless("pages have a fixed size"),
    "--limit-mm-per-prompt": Needless("no memory is set aside for each image"),
    "--mm-encoder-tp-mode": Needless(_ONE_BACK_END),
    "--mm-processor-cache-type": Needless(_KEEPS_IMAGES),
    "--mm-processor-cache-gb": Needless(_KEEPS_IMAGES),
    "--allowed-local-media-path": Unsupported("local paths are never read: send the files"),
    "--compilation-config": Needless(_OWN_GRAPHS),
    "--max-cudagraph-capture-size": Needless(_OWN_GRAPHS),
    "--stream-interval": Needless("a busy server merges a stream's tokens by itself"),
    "--mamba-ssm-cache-dtype": Needless("a recurrent layer's state is always float32"),
    "--tokenizer-mode": Needless(_OWN_FILES),
    "--config-format": Needless(_OWN_FILES),
    "--load-format": Needless(
        _OWN_FILES,
        ("auto", "safetensors", "mistral"),
        "weights are read from safetensors; for dummy, use --random-weights",
    ),
    "--generation-config": Needless(
        "sampling defaults come from the checkpoint", ("auto",), _OWN_SAMPLING
    ),
    "--task": _TASK,
    "--runner": _TASK,
    "--attention-backend": Needless(_ONE_BACK_END),
    "--moe-backend": Needless(_ONE_BACK_END),
    "--guided-decoding-backend": Needless(_ONE_BACK_END),
    "--distributed-executor-backend": Needless(_ONE_BACK_END),
    "--disable-custom-all-reduce": _switch(_ONE_BACK_END),
    "--uvicorn-log-level": Needless(_LOG_LEVEL),
    "--disable-uvicorn-access-log": _switch(_LOG_LEVEL),
    "--enable-log-requests": _switch(_LOG_LEVEL),
    "--disable-log-requests": _switch(_LOG_LEVEL),
    "--disable-log-stats": _switch(_LOG_LEVEL),
    "--pipeline-parallel-size": Needless("1 is the default", ("1",), "use --tensor-parallel"),
    "--data-parallel-size": Needless("1 is the default", ("1",), _ONE_COPY),
    "--enable-expert-parallel": Unsupported("drop it, and use --tensor-parallel"),
    "--cpu-offload-gb": Unsupported("use --quantize, --tensor-parallel or --device cpu"),
    "--rope-scaling": _EDIT_CONFIG,
    "--hf-overrides": _EDIT_CONFIG,
    "--return-tokens-as-token-ids": Unsupported("send the field of that name with each request"),
    "--weight-transfer-config": Unsupported("use --weights-root, and save each update there"),
    "--tokenizer": Unsupported("put its files in the folder of a local copy of the model"),
    "--download-dir": Unsupported("set HF_HUB_CACHE"),
    "--hf-token": Unsupported("set HF_TOKEN"),
    "--ssl-ca-certs": Unsupported("use --tls-client-ca, which also requires client certificates"),
    "--config": Unsupported("give its settings as flags or PELTON_ variables"),
}
COMMANDS = {"run-batch": "batch", "complete": "generate"}
_LISTS = ("--served-model-name", "--allowed-media-domains")  # vLLM takes them as several words
_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
}


def translate(
    words: list[str], own: Collection[str], switches: Collection[str]
) -> tuple[list[str], list[str]]:
    """The words in pelton's terms, and lines for the user. `own` are the command's options."""
    translated: list[str] = []
    notes, rest, entry, name = [], iter(words), None, ""
    # Otherwise a word after a list is the model.
    has_model = any(re.match("--model(=|$)", w) for w in words) or not "".join(words).startswith(
        "-"
    )
    for word in rest:
        if has_model and name in _LISTS and not word.startswith("-"):
            translated[-1] += f",{word}"
            continue
        if isinstance(entry, Alias) and entry.takes_several and re.match(r"\{|[^-].*=", word):
            translated.append(f"{entry.option}={word}")
            continue
        name, equals, value = word.partition("=")
        name = _SHORT.get(name, name.replace("_", "-"))
        entry = FLAGS.get(name)
        if not isinstance(whole := FLAGS.get(name.partition(".")[0]), Alias):
            entry = whole  # as in --limit-mm-per-prompt.image 0
        if name in own and name in _LISTS and not equals:
            translated.append(f"{name}={_value(name, rest)}")
        elif name in own:
            translated.append(name + equals + value)
        elif entry is None:
            translated.append(word)
        elif isinstance(entry, Unsupported):
            raise Untranslatable(f"vLLM's {name} is not supported: {entry.cure}")
        elif isinstance(entry, Needless):
            if entry.takes_value and not equals:
                value = _value(name, rest)
            if entry.values is not None and value not in entry.values:
                raise Untranslatable(f"vLLM's {name} {value} is not supported: {entry.cure}")
            notes.append(f"{name} is not needed: {entry.why}")
        elif entry.option not in own:
            translated.append(word)
        elif entry.option in switches:
            translated.append(entry.option + equals + value)
        else:
            translated += _converted(name, entry, value if equals else _value(name, rest))
            if entry.difference:
                notes.append(f"{name} is taken as {entry.option}: {entry.difference}")
    return translated, notes


def _value(name: str, rest: Iterator[str]) -> str:
    value = next(rest, "--")
    if value.startswith("--"):
        raise Untranslatable(f"{name} needs a value")
    return value


def _converted(name: str, alias: Alias, value: str) -> list[str]:
    try:
        converted = alias.convert(value)
    except Untranslatable as cure:
        raise Untranslatable(f"vLLM's {name} {value} is not supported: {cure}") from None
    return [] if converted is None else [f"{alias.option}={converted}"]
