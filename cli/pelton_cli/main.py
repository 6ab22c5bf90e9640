"""The `pelton` command. Each subcommand imports only what it needs."""

import argparse
import importlib
import os
import select
import signal
import sys
from importlib.util import find_spec
from typing import Any

from pelton_cli.commands.table import COMMANDS
from pelton_cli.options.parsing import UsageError, parse
from pelton_common.errors import StartupError
from pelton_common.logs import LEVEL_VARIABLE

_NEEDS = {"engine": ("torch", "safetensors", "uvloop"), "tokenizer": ("tokenizers", "uvicorn")}
_NEEDS["server"] = (*_NEEDS["engine"], *_NEEDS["tokenizer"])
_NEEDS["bench"] = ("aiohttp", "uvloop")


def main(argv: list[str] | None = None) -> int:
    try:
        run(parse(sys.argv[1:] if argv is None else argv))
        print(end="", flush=True)
    except UsageError as error:
        print(f"{error.usage}pelton: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except StartupError as error:
        print(f"pelton: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        if not _has_lost_its_reader():
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def _has_lost_its_reader() -> bool:
    """Whether it is standard output that is broken, as in `pelton generate | head`."""
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


def run(args: argparse.Namespace, **more: Any) -> None:
    command = COMMANDS[args.command]
    for module in (*_NEEDS.get(command.extra, ()), *command.also_needs):
        if find_spec(module) is None:
            raise StartupError(
                f"this command needs {module}: install the `{command.extra}` extra, "
                f'with `pip install ".[{command.extra}]"` in a clone'
            )
    if "log_format" in args:
        os.environ[LEVEL_VARIABLE] = args.log_level
    runner = importlib.import_module(f"pelton_cli.commands.{command.module}")
    getattr(runner, args.command)(args, **more)
