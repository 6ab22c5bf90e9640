"""The subcommands, each with the flags that it takes and the function that runs it."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pelton_cli.options import flags


@dataclass(frozen=True, slots=True)
class Command:
    module: str  # of this package; its function of the command's name takes the parsed flags
    summary: str
    flags: Sequence[flags.Flag]
    operands: str = ""  # as usage shows them
    add_operands: Callable[[argparse.ArgumentParser], object] = lambda _: None
    extra: str = ""  # of the package, that the command needs
    also_needs: Sequence[str] = ()  # modules of that extra which only this command imports


def _model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="the same as --model")


def _prompt(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "prompt",
        nargs="?",
        metavar="PROMPT",
        help="the text, which follows any that is piped in; - reads standard input",
    )
    parser.add_argument(
        "--raw", action="store_true", help="continue the text as it is, with no chat template"
    )
    parser.add_argument(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="show the model this picture, or one at a web address; may be repeated",
    )
    _stops(parser)


def _stops(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--stop", action="append", metavar="TEXT", help="end before this text; may be repeated"
    )


def _files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help="requests in OpenAI's batch format")
    parser.add_argument(
        "output", metavar="OUT", help="results; a row is rerun only if it has changed"
    )


def _archs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        action="extend",
        nargs="+",
        default=[],
        metavar="A",
        help="compute capabilities, such as 8.0 9.0 10.0 12.0; unset: the GPU's",
    )


_ENGINE = [*flags.MODEL, *flags.REVISION, *flags.ENGINE, *flags.ENGINE_SERVICE]
_CHECKED = [
    *flags.named(flags.ENGINE, "device", "dtype", "quantize", "kv_dtype", "tensor_parallel"),
    *flags.named(flags.ENGINE, "max_context", "kv_cache_tokens", "memory_fraction"),
    *flags.named(flags.ENGINE, "kv_host_gb", "kv_disk", "kv_disk_gb"),
    *flags.named(
        flags.ENGINE, "fp8_activations", "speculate", "lora", "max_loras", "max_lora_rank"
    ),
    *flags.named(flags.ENGINE, "language_model_only"),
    *flags.named(flags.TOKENIZER, "chat_template"),
    flags.Flag("kernels", flags.SWITCH, "also run the self-test of its kernels", False),
]

COMMANDS = {
    "serve": Command(
        "services",
        "run the engine and the tokenizer service",
        [*_ENGINE, *flags.ENGINE_PORT, *flags.TOKENIZER, *flags.SERVER],
        "[MODEL]",
        _model,
        extra="server",
    ),
    "engine": Command(
        "services",
        "run the engine service alone",
        [*_ENGINE, *flags.ENGINE_OWN_PORT, *flags.SERVER],
        "[MODEL]",
        _model,
        extra="engine",
    ),
    "tokenizer": Command(
        "services",
        "run the tokenizer service alone",
        [*flags.MODEL, *flags.REVISION, *flags.ENGINE_ADDRESS, *flags.TOKENIZER, *flags.SERVER],
        "[MODEL]",
        _model,
        extra="tokenizer",
    ),
    "check": Command(
        "check",
        "say whether a model can be served here, without reading its weights",
        [*flags.MODEL, *flags.REVISION, *_CHECKED],
        "[MODEL]",
        _model,
        extra="server",
    ),
    "generate": Command(
        "talk", "stream one reply from a running server", flags.CLIENT, "[PROMPT]", _prompt
    ),
    "chat": Command("talk", "talk with a running server", flags.CLIENT, add_operands=_stops),
    "batch": Command(
        "batch",
        "run a file of requests, on a server of its own or a running one",
        [*flags.BATCH, *flags.LAUNCHED],
        "IN OUT",
        _files,
        extra="server",
        also_needs=["aiohttp"],
    ),
    "bench": Command(
        "bench",
        "time standard workloads, on a server of its own or any OpenAI-compatible one",
        [*flags.BENCH, *flags.LAUNCHED],
        "[MODEL]",
        _model,
        extra="bench",
    ),
    "build": Command(
        "services",
        "compile the kernels now",
        flags.named(flags.ENGINE, "device"),
        add_operands=_archs,
        extra="engine",
    ),
}
