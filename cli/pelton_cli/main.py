"""The `pelton` command. Each subcommand imports only what it needs."""

import argparse
import importlib
import os
import signal
import sys

from pelton_cli import flags
from pelton_common.errors import StartupError


def main(argv: list[str] | None = None) -> int:
    args = flags.parse(_parser(), argv)
    module, function = args.run.split(":")
    try:
        getattr(importlib.import_module(f"pelton_cli.{module}"), function)(args)
    except StartupError as error:
        print(f"pelton: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `pelton generate | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pelton", description="An LLM inference server.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: str, summary: str, *groups: list[flags.Flag]) -> argparse.ArgumentParser:
        subparser = commands.add_parser(
            run.partition(":")[2],
            help=summary,
            description=summary,
            usage="%(prog)s [options]",
            epilog="Options can also be set in the environment, as PELTON_<OPTION>.",
        )
        subparser.set_defaults(run=run)
        flags.add_flags(subparser, [flag for group in groups for flag in group])
        return subparser

    engine = [*flags.ENGINE, *flags.ENGINE_SERVICE]
    command(
        "services:serve",
        "run the engine and the tokenizer service",
        *(flags.MODEL, engine, flags.ENGINE_PORT, flags.TOKENIZER, flags.SERVER),
    )
    command(
        "services:engine",
        "run the engine service alone",
        *(flags.MODEL, engine, flags.ENGINE_OWN_PORT, flags.SERVER),
    )
    command(
        "services:tokenizer",
        "run the tokenizer service alone",
        *(flags.MODEL, flags.ENGINE_ADDRESS, flags.TOKENIZER, flags.SERVER),
    )
    generate = command("talk:generate", "stream one reply from a running server", flags.CLIENT)
    generate.usage = "%(prog)s [options] PROMPT"
    generate.add_argument("prompt", metavar="PROMPT", help="the text, or - to read standard input")
    generate.add_argument(
        "--raw", action="store_true", help="continue the text as it is, with no chat template"
    )
    command("talk:chat", "talk with a running server", flags.CLIENT)
    device = [flag for flag in flags.ENGINE if flag.name == "device"]
    build = command("services:build", "compile the kernels now", device)
    build.add_argument(
        "--arch",
        action="extend",
        nargs="+",
        default=[],
        help="compute capabilities, such as 8.0 9.0; unset: the GPU's",
    )
    return parser
