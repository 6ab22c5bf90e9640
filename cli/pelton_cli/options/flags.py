"""Every option of the command, declared once. Each also reads PELTON_<OPTION>."""

import argparse
import dataclasses
import json
import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import date
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pelton_cli.bench.workloads import ALL_WORKLOADS
from pelton_engine.options import EngineOptions, ServiceOptions
from pelton_tokenizer.options import TokenizerOptions

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Kind:
    """A type of value: how help shows it, and how it is parsed and checked."""

    metavar: str
    expected: str = "text"
    parse: Callable[[str], Any] = str
    accepts: Callable[[Any], bool] = bool

    def __call__(self, text: str) -> Any:
        try:
            if self.accepts(value := self.parse(text)):
                return value
        except (KeyError, ValueError):
            pass
        shown = "the value" if self is KEY else repr(text)
        raise argparse.ArgumentTypeError(f"{shown} is not {self.expected}")


def one_of(*choices: str) -> Kind:
    return Kind("|".join(choices), f"one of {', '.join(choices)}", accepts=choices.__contains__)


def _is_address(text: str) -> bool:
    host, _, port = text.rpartition(":")
    return text.startswith("dns:") or (bool(host) and "/" not in host and port.isdigit())


def _is_url(text: str) -> bool:
    parts = urlsplit(text)
    return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0


def _adapters(text: str) -> dict[str, str]:
    """NAME=PATH, several with commas between them, or JSON: either of vLLM's form or by name."""
    if text.startswith("{"):
        given = json.loads(text)
        return {given["name"]: given["path"]} if {"name", "path"} <= given.keys() else dict(given)
    pairs = [pair.split("=", 1) for pair in re.split(r",(?=[^,=/]+=)", text)]
    if len(adapters := dict(pairs)) < len(pairs):
        raise ValueError(text)
    return adapters


# What --override-generation-config may set, and the range of each.
_GENERATION_RANGES = {
    "temperature": (0, 10**6),
    "top_p": (0, 1),
    "top_k": (-1, 2**32 - 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.001, 1000),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "max_new_tokens": (1, 2**32 - 1),
}


def _generation_config(text: str) -> dict[str, float]:
    if not isinstance(given := json.loads(text), dict):
        raise ValueError(text)
    for name, value in given.items():
        if name not in _GENERATION_RANGES:
            known = ", ".join(_GENERATION_RANGES)
            raise argparse.ArgumentTypeError(f"{name!r} cannot be set: use {known}")
        (low, high), whole = _GENERATION_RANGES[name], name in ("top_k", "max_new_tokens")
        if type(value) not in (int, int if whole else float) or not low <= value <= high:
            number = "a whole number" if whole else "a number"
            raise argparse.ArgumentTypeError(f"{name} must be {number} from {low} to {high}")
    return given | ({"top_k": 0} if given.get("top_k") == -1 else {})


class _Gather(argparse.Action):
    """For a flag that may be repeated. The first takes the place of the variable's value."""

    def __call__(self, parser: Any, args: Any, more: Any, option: str | None = None) -> None:
        known = {} if (earlier := getattr(args, self.dest)) is self.default else earlier
        for name in known.keys() & more.keys():
            raise argparse.ArgumentError(self, f"the name {name!r} is given twice")
        setattr(args, self.dest, known | more)


_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True)
_TRUTH |= dict.fromkeys(("0", "false", "no", "off"), False)

SWITCH = Kind("", "true or false", lambda text: _TRUTH[text.lower()], lambda _: True)
COUNT = Kind("N", "a whole number above 0", int, lambda n: n > 0)
WHOLE = Kind("N", "a whole number, 0 or more", int, lambda n: 0 <= n < 2**64)
PORT = Kind("PORT", "a port from 1 to 65535", int, lambda n: 0 < n < 65536)
NUMBER = Kind("X", "a number, 0 or more", float, lambda x: 0 <= x < math.inf)
SECONDS = dataclasses.replace(NUMBER, metavar="S")
TIMEOUT = Kind("S", "a number of seconds above 0", float, lambda s: 0 < s < math.inf)
GIB = dataclasses.replace(TIMEOUT, metavar="X", expected="a number of GiB above 0")
FRACTION = Kind("F", "a number above 0 and at most 1", float, lambda x: 0 < x <= 1)
FILE = Kind("FILE", "a file", os.path.expanduser, os.path.isfile)
ADDRESS = Kind("HOST:PORT", "of the form HOST:PORT", accepts=_is_address)
TEXT_ADDRESS = dataclasses.replace(
    ADDRESS, expected="of the form HOST:PORT: give what `pelton serve` prints beside gRPC"
)
URL = Kind("URL", "an http or https URL", accepts=_is_url)
ORIGINS = Kind(
    "A,B",
    "a list of origins such as http://localhost:3000, or *",
    lambda text: tuple(origin.strip().rstrip("/") for origin in text.split(",")),
    lambda origins: all(origin == "*" or "://" in origin for origin in origins),
)
HOSTS = Kind(
    "HOST,...",
    "a list of hosts such as example.com, *.example.com or example.com:8443",
    lambda text: tuple(host.strip().lower() for host in text.split(",")),
    lambda hosts: all(
        re.fullmatch(r"((\*\.)?[\w-]+(\.[\w-]+)*|\[[\da-f:]+\])(:\d+)?", host, re.ASCII)
        for host in hosts
    ),
)
ADAPTERS = Kind(
    "NAME=PATH",
    "of the form NAME=PATH, with no name twice",
    _adapters,
    lambda adapters: all(isinstance(path, str) and path for path in adapters.values()),
)
NAMES = Kind(
    "NAME,...",
    "one name, or several with commas between them",
    lambda text: tuple(dict.fromkeys(name.strip() for name in text.split(","))),
    all,
)
WORKLOAD_NAMES = dataclasses.replace(
    NAMES,
    expected=f"a list, with commas, from {', '.join(ALL_WORKLOADS)}",
    accepts=lambda names: set(names) <= ALL_WORKLOADS.keys(),
)
OBJECT = Kind("JSON", "a JSON object", json.loads, lambda value: isinstance(value, dict))
DATE = Kind("YYYY-MM-DD", "a date such as 2025-01-31", date.fromisoformat)
PENALTY = Kind("X", "a number from -2 to 2", float, lambda x: -2 <= x <= 2)
WHOLE_32 = dataclasses.replace(WHOLE, accepts=lambda n: 0 <= n < 2**32)
KEY = Kind("KEY", "printable ASCII", str.strip, lambda k: k.isascii() and k.isprintable() and k)


@dataclass(frozen=True, slots=True)
class Flag:
    name: str  # of the field that it sets; the flag has dashes
    kind: Kind
    help: str
    default: Any = None

    @property
    def option(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def variable(self) -> str:
        return f"PELTON_{self.name.upper()}"


def _flags(defaults: object, *declared: tuple[str, Kind, str]) -> list[Flag]:
    return [Flag(name, kind, help, getattr(defaults, name)) for name, kind, help in declared]


def named(flags: Iterable[Flag], *names: str) -> list[Flag]:
    return [flag for flag in flags if flag.name in names]


_TOKENIZER = TokenizerOptions(model="")
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

MODEL = _flags(EngineOptions(), ("model", Kind("M"), "a folder or a Hugging Face name"))
REVISION = [Flag("revision", Kind("R"), "the model's branch, tag or commit; unset: main")]
ENGINE = _flags(
    EngineOptions(),
    ("device", one_of("auto", "cpu", "cuda"), "where the model runs"),
    ("dtype", one_of("auto", "bfloat16", "float32"), "the type of weights and activations"),
    (
        "quantize",
        one_of("int8", "fp8", "fp8-dynamic"),
        "shrink the weights at load: int8 on a CPU, fp8 on a GPU; fp8-dynamic multiplies in FP8",
    ),
    ("fp8_activations", SWITCH, "on Hopper, multiply in FP8 if an FP8 checkpoint asks for it"),
    ("kv_dtype", one_of("auto", "fp8"), "the type of the KV cache; fp8 halves it, on Hopper"),
    (
        "speculate",
        Kind("off|ngram|mtp|M"),
        "where drafts come from; unset: the checkpoint's MTP head if it has one, else ngram",
    ),
    ("draft_tokens", COUNT, "always draft so many, up to 15; unset: as many as pay"),
    (
        "synthetic_acceptance",
        NUMBER,
        "for benchmarks with --random-weights: keep so many tokens a step, right or not",
    ),
    ("tensor_parallel", COUNT, "split the model over this many GPUs, or CPU processes"),
    ("max_context", COUNT, "the most tokens in a prompt plus its output; unset: all that fit"),
    ("kv_cache_tokens", COUNT, "the size of the KV cache; unset: by the memory that is free"),
    ("memory_fraction", FRACTION, "the share of free GPU memory that the KV cache takes"),
    (
        "kv_host_gb",
        NUMBER,
        "GiB of host memory for evicted KV; unset: a quarter of it on a GPU, and none on a CPU",
    ),
    ("kv_disk", Kind("DIR", "a folder", os.path.expanduser), "also keep KV here, across restarts"),
    ("kv_disk_gb", GIB, "the most GiB in the --kv-disk folder"),
    ("language_model_only", SWITCH, "skip the vision tower, and take no images"),
    ("prefix_cache", SWITCH, "reuse the KV of prompt prefixes seen before"),
    ("max_running", COUNT, "the most sequences in one step"),
    ("step_tokens", COUNT, "the most tokens in one step; unset: by the device"),
    ("graphs", SWITCH, "replay steps as graphs"),
    ("self_test", SWITCH, "test the kernels at the first start on an untested kind of GPU"),
    ("random_weights", SWITCH, "make seeded weights in place of reading any, for benchmarks"),
    ("lora", ADAPTERS, "serve a LoRA adapter under this name; repeatable"),
    ("max_loras", COUNT, "the most adapters that are loaded at a time; unset: those of --lora"),
    ("max_lora_rank", COUNT, "the largest rank of an adapter; unset: that of --lora, or 16"),
)
ENGINE_SERVICE = _flags(
    ServiceOptions(),
    ("max_waiting", COUNT, "the most queued completions; more get RESOURCE_EXHAUSTED"),
    (
        "stall_timeout",
        dataclasses.replace(SECONDS, accepts=lambda s: s > 0),
        "how long a step may take",
    ),
    ("weights_root", Kind("DIR"), "let callers load weights and adapters from below this folder"),
    (
        "weights_journal",
        Kind("FILE"),
        "keep their changes across restarts; unset: until serve ends",
    ),
)
ENGINE_PORT = [Flag("engine_port", PORT, "the engine's gRPC port", ServiceOptions().port)]
ENGINE_OWN_PORT = _flags(ServiceOptions(), ("port", PORT, "the gRPC port"))
ENGINE_ADDRESS = _flags(
    _TOKENIZER,
    ("engine", ADDRESS, "the engine service"),
    ("engine_ca", FILE, "reach the engine over TLS, trusting this authority"),
)
TOKENIZER = [
    *_flags(
        _TOKENIZER,
        ("port", PORT, "the gRPC port"),
        ("http_port", PORT, "the port of the OpenAI-compatible routes, /health and /metrics"),
        ("metrics_port", PORT, "also serve /metrics and /health here, with no TLS and no key"),
        (
            "served_name",
            NAMES,
            "the model's names over HTTP, of which replies give the first; unset: as --model",
        ),
        ("chat_template", FILE, "a Jinja template in place of the checkpoint's"),
        ("template_date", DATE, "the day that a chat template sees; unset: today"),
        ("cors_origins", ORIGINS, "web pages from these origins may call, and no others; * is any"),
        ("reasoning_format", one_of("auto", "none"), "with none, HTTP leaves thinking in the text"),
        ("default_temperature", NUMBER, "for requests that give none; unset: the checkpoint's"),
        (
            "default_logprobs",
            one_of("raw", "after-temperature"),
            "the log probabilities of generated tokens, for requests that do not say",
        ),
        ("default_chat_template_kwargs", OBJECT, "template variables that a request may replace"),
        (
            "override_generation_config",
            dataclasses.replace(OBJECT, parse=_generation_config),
            "sampling defaults in place of the checkpoint's; max_new_tokens caps every reply",
        ),
        ("constrain_tool_calls", SWITCH, "hold each tool call to its form and to an offered name"),
        ("allowed_media_domains", HOSTS, "fetch images from these hosts; unset: from none"),
        ("mm_processor_kwargs", OBJECT, "image settings in place of the checkpoint's"),
        ("resume_timeout", SECONDS, "how long open streams wait for a lost engine; 0 is off"),
        ("drain_delay", SECONDS, "how long after SIGTERM new calls are still taken"),
    ),
    Flag(
        "workers",
        COUNT,
        "tokenizer processes; unset: a quarter of the cores, 1 to 4",
        min(4, max(1, _CORES // 4)),
    ),
]
SERVER = [
    *_flags(
        _TOKENIZER,
        ("host", Kind("HOST"), "the interface to listen on"),
        ("drain_timeout", SECONDS, "how long after SIGTERM open calls may go on"),
    ),
    Flag("api_key", KEY, "require this key on every route but health"),
    Flag("control_key", KEY, "require this key to change weights or adapters, or to pause"),
    Flag("tls_cert", FILE, "serve TLS with this PEM certificate chain"),
    Flag("tls_key", FILE, "the certificate's private key"),
    Flag("tls_client_ca", FILE, "require client certificates signed by this authority"),
    Flag("health_port", PORT, "also serve gRPC health here, with no TLS"),
    Flag("log_format", one_of("text", "json"), "the form of log lines", "text"),
    Flag(
        "log_level",
        dataclasses.replace(one_of("debug", "info", "warning", "error"), parse=str.lower),
        "the least that is logged; info has a line for each request",
        "info",
    ),
]
BATCH = [
    Flag("model", Kind("M"), "a folder or a Hugging Face name; unset: the one that the rows name"),
    *REVISION,
    Flag("url", URL, "use this running server, and start none"),
    Flag("concurrency", COUNT, "rows at a time; twice --max-running keeps the engine busy", 512),
]
# Those of `serve` that `batch` and `bench` hand to a server that they start.
LAUNCHED = [
    *ENGINE,
    *named(TOKENIZER, "served_name", "chat_template", "template_date", "resume_timeout", "workers"),
    *named(TOKENIZER, "reasoning_format", "default_temperature", "default_logprobs"),
    *named(TOKENIZER, "default_chat_template_kwargs", "override_generation_config"),
    *named(TOKENIZER, "constrain_tool_calls", "allowed_media_domains", "mm_processor_kwargs"),
    *named(ENGINE_SERVICE, "stall_timeout"),
    *named(SERVER, "api_key"),
]
_CONNECTION = [
    Flag("address", TEXT_ADDRESS, "the server's gRPC port", f"{_TOKENIZER.host}:{_TOKENIZER.port}"),
    Flag("api_key", KEY, "the server's key"),
    Flag("tls_ca", FILE, "connect over TLS, trusting this authority"),
]
BENCH = [
    Flag("model", Kind("M"), "the model to start, or its name at --url; unset: the default one"),
    *REVISION,
    *named(BATCH, "url"),
    Flag("grpc", TEXT_ADDRESS, "time the pelton server at --url through this gRPC port"),
    *named(_CONNECTION, "tls_ca"),
    Flag("workloads", WORKLOAD_NAMES, "which to run; unset: the standard ten"),
    Flag("scale", FRACTION, "shrink the numbers of requests and their lengths, for a CPU", 1),
    Flag("runs", COUNT, "timed runs of each workload, after one to warm up", 3),
    Flag(
        "prompts",
        one_of("auto", "ids", "text", "chat"),
        "send token IDs, words, or words in a chat; auto is the first that the server takes",
        "auto",
    ),
    Flag("check_bits", SWITCH, "check that answers are the same alone and under load", True),
    Flag(
        "clients",
        COUNT,
        "client processes; unset: a third of the cores, 1 to 6",
        min(6, max(1, _CORES // 3)),
    ),
    Flag("timeout", TIMEOUT, "how long an HTTP request may hear nothing", 600),
    Flag("output", Kind("FILE", parse=os.path.expanduser), "write the results here, as JSON"),
]
SAMPLING = [
    Flag("max_tokens", WHOLE_32, "the most tokens in a reply"),
    Flag("temperature", NUMBER, "0 is greedy; unset: the checkpoint's default"),
    Flag("top_p", NUMBER, "sample from this share of the probability"),
    Flag("top_k", WHOLE_32, "sample from this many tokens; 0 is all"),
    Flag("min_p", NUMBER, "leave out tokens less likely than this share of the likeliest"),
    Flag("repetition_penalty", NUMBER, "above 1, makes tokens of the prompt and reply less likely"),
    Flag("presence_penalty", PENALTY, "makes tokens that are in the reply less likely"),
    Flag("frequency_penalty", PENALTY, "the same, for each time that they are in it"),
    Flag("seed", WHOLE, "the same seed gives the same reply"),
    Flag("adapter", Kind("NAME"), "answer with this one of the server's adapters"),
]
CLIENT = [*_CONNECTION, Flag("system", Kind("TEXT"), "a system message"), *SAMPLING]


def add_flags(parser: argparse.ArgumentParser, flags: Iterable[Flag]) -> None:
    for flag in flags:
        option, variable = flag.option, flag.variable
        default = flag.default
        if text := os.environ.get(variable):  # an empty variable is an unset one
            try:
                default = flag.kind(text)
            except argparse.ArgumentTypeError as error:
                default = _BadVariable(f"{variable}: {error}")
        is_unset = flag.default in (None, (), {})
        help = flag.help if is_unset else f"{flag.help} (default: {flag.default})"
        if flag.kind is SWITCH:
            parser.add_argument(
                option, action=argparse.BooleanOptionalAction, default=default, help=help
            )
        else:
            parser.add_argument(
                option,
                action=_Gather if flag.kind is ADAPTERS else "store",
                type=flag.kind,
                metavar=flag.kind.metavar,
                default=default,
                help=help,
            )


class _BadVariable(ValueError):
    """Stands in for a default, so that it matters only if the command would use it."""


def parse(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    args = parser.parse_args(argv)
    for value in vars(args).values():
        if isinstance(value, _BadVariable):
            parser.error(str(value))
    return args


def options_from(args: argparse.Namespace, options: type[T], **overrides: Any) -> T:
    """Build an options dataclass from the flags that share its field names."""
    names = [field.name for field in dataclasses.fields(options)]  # type: ignore[arg-type]
    return options(**{name: getattr(args, name) for name in names if name in args} | overrides)
