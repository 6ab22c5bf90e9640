"""Parses a command line, and tells what a mistaken word was meant to be."""

import argparse
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from pelton.spelling import did_you_mean, nearest
from pelton_cli.commands.table import COMMANDS
from pelton_cli.options import flags, vllm_flags
from pelton_tokenizer.options import TokenizerOptions

# Read by the kernels' build and by the compose files, and by no flag.
OTHER_VARIABLES = ("PELTON_KERNEL_CACHE", "PELTON_CUDA_ARCH", "PELTON_GPU", "PELTON_PUBLISH_HOST")
_SURELY_MISSPELT = 0.8  # a variable that is less like ours may be another program's


class UsageError(Exception):
    def __init__(self, message: str, usage: str) -> None:
        super().__init__(message)
        self.usage = usage


class UnknownOption(UsageError):
    def __init__(self, option: str, meant: str | None, usage: str) -> None:
        super().__init__(f"there is no option {option}{did_you_mean(meant)}", usage)
        self.option, self.meant = option, meant


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, self.format_usage())

    @property
    def options(self) -> dict[str, argparse.Action]:
        return self._option_string_actions


def parse(words: list[str]) -> argparse.Namespace:
    """Lines that the user should read, about words that were taken, go to standard error."""
    if not words or words[0] not in COMMANDS:
        _without_command(words)
    name, *words = words
    parser = command_parser(name)
    notes: list[str] = []
    takes_model = "--model" in parser.options
    if takes_model:
        switches = [option for option, action in parser.options.items() if action.nargs == 0]
        try:
            words, notes = vllm_flags.translate(words, parser.options, switches)
        except vllm_flags.Untranslatable as error:
            parser.error(str(error))
    _refuse_unknown(parser, parser.parse_known_args(words)[1])
    args = flags.parse(parser, words)
    if "http_port" in args and _gives(words, "--port") and not _gives(words, "--http-port"):
        notes += _settle_port(args)
    if takes_model:
        _settle_model(parser, args, words)
    for note in [*notes, *_misspelt_variables()]:
        print(f"pelton: {note}", file=sys.stderr)
    return args


def command_parser(name: str) -> Parser:
    command = COMMANDS[name]
    parser = Parser(
        prog=f"pelton {name}",
        description=command.summary,
        usage=f"%(prog)s [options] {command.operands}".strip(),
        epilog="Options can also be set in the environment, as PELTON_<OPTION>.",
    )
    parser.set_defaults(command=name)
    command.add_operands(parser)
    flags.add_flags(parser, command.flags)
    return parser


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # slow to import

        print("pelton", version("pelton"))
        parser.exit()


def _without_command(words: list[str]) -> NoReturn:
    parser = Parser(prog="pelton", description="An LLM inference server.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.summary)
    if words and not words[0].startswith("-"):
        meant = vllm_flags.COMMANDS.get(words[0]) or nearest(words[0], COMMANDS)
        parser.error(f"there is no command {words[0]!r}{did_you_mean(meant)}")
    parser.parse_known_args(words[:1])
    parser.error(f"give a command first: {', '.join(COMMANDS)}")


def _refuse_unknown(parser: Parser, words: list[str]) -> None:
    for word in words:
        if word.startswith("-") and " " not in (option := word.partition("=")[0]):
            meant = _nearest_option(option, parser.options)
            raise UnknownOption(option, meant, parser.format_usage())
    if words:
        cure = "; put a prompt in quotes" if "--raw" in parser.options else ""
        parser.error(f"one word too many: {words[0]!r}{cure}")


def _nearest_option(word: str, own: Iterable[str], likeness: float = 0.6) -> str | None:
    """A word that is most like one of vLLM's flags gives pelton's for it."""
    meanings = {option: option for option in own}
    for name, entry in vllm_flags.FLAGS.items():
        if isinstance(entry, vllm_flags.Alias) and entry.option in meanings:
            meanings.setdefault(name, entry.option)
    names = {name.lstrip("-"): option for name, option in meanings.items()}
    return names.get(nearest(word.lstrip("-").replace("_", "-").lower(), names, likeness) or "")


def _misspelt_variables() -> Iterator[str]:
    known = {flag.variable for command in COMMANDS.values() for flag in command.flags}
    options = {
        f"--{name.removeprefix('PELTON_').lower().replace('_', '-')}": name
        for name in (*known, *OTHER_VARIABLES)
    }
    for name, value in sorted(os.environ.items()):
        if name.startswith("PELTON_") and value and name not in options.values():
            option = _nearest_option(name.removeprefix("PELTON_"), options, _SURELY_MISSPELT)
            if option:
                yield f"{name} is ignored{did_you_mean(options[option])}"


def _gives(words: list[str], option: str) -> bool:
    return any(word.partition("=")[0] == option for word in words)


def _settle_port(args: argparse.Namespace) -> Iterator[str]:
    """vLLM's --port is that of HTTP, and pelton's that of gRPC."""
    if args.port == args.http_port:
        args.port = TokenizerOptions(model="").port
        yield f"--port {args.http_port} is taken as --http-port; gRPC stays on {args.port}"
    else:
        yield (
            f"--port {args.port} is for gRPC, and OpenAI's routes are on {args.http_port}; "
            f"to move those, use --http-port {args.port}"
        )


def _settle_model(parser: Parser, args: argparse.Namespace, words: list[str]) -> None:
    if named := getattr(args, "named_model", None):
        if _gives(words, "--model") and named != args.model:
            parser.error(f"give one model, not both {named!r} and --model {args.model!r}")
        args.model = named
    if args.revision:
        if args.model is None:
            parser.error("--revision needs --model")
        if os.path.isdir(os.path.expanduser(args.model)):
            parser.error(f"--revision is for a Hugging Face name, but {args.model} is a folder")
        if "served_name" in args:
            args.served_name = args.served_name or (args.model,)
        args.model = f"{args.model}@{args.revision}"
