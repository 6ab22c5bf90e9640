"""The server that `batch` and `bench` start when they are given no --url."""

import argparse

import pelton
from pelton.launching import LaunchedClient
from pelton_cli.options import flags
from pelton_common.errors import StartupError


def launch(model: str | None, args: argparse.Namespace) -> LaunchedClient:
    options = {flag.name: getattr(args, flag.name) for flag in flags.LAUNCHED}
    options = {name: value for name, value in options.items() if value != ()}
    try:
        return pelton.launch(model, **options)
    except pelton.LaunchError as error:
        raise StartupError(str(error)) from None
