"""The subcommands that are clients of a running server: generate and chat."""

import argparse
import os
import re
import select
import stat
import sys
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import cast

import grpc

import pelton
from pelton.images import image_message
from pelton.v1.common_pb2 import FinishReason
from pelton.v1.text_pb2 import Image
from pelton_cli.options.flags import SAMPLING
from pelton_common.errors import StartupError

_HELP = "/clear starts again, /exit or Ctrl-D leaves, and Ctrl-C interrupts a reply."
_DIM, _BRIGHT = "\x1b[2m", "\x1b[22m"
_PASTE_SECONDS = 0.05  # between two lines that no one typed
_QUIET_PIPE_SECONDS = 3.0


def generate(args: argparse.Namespace) -> None:
    if args.raw and (args.system or args.image):
        other = "--system" if args.system else "--image"
        raise StartupError(f"--raw uses no chat template, so it has no place for {other}: drop one")
    images = list(map(_image, args.image))
    prompt = _prompt(args.prompt)
    with _connect(args) as client:
        try:
            if args.raw:
                _show(client.generate(prompt, **_options(args)))
            else:
                messages = [*_opening(args), {"role": "user", "content": prompt}]
                _show(client.chat(messages, images=images, **_options(args)))
        except pelton.Error as error:
            raise StartupError(_explain(error, args)) from None


def chat(args: argparse.Namespace) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` editing and history)
        print(_HELP)
    history = _opening(args)
    with _connect(args) as client, suppress(EOFError):
        while True:
            line = _valid_text(_typed_or_pasted() if interactive else input()).strip()
            if line == "/exit":
                return
            if line == "/clear":
                history = _opening(args)
            elif line == "/help" or (interactive and re.fullmatch(r"/\w+", line)):
                print(_HELP)
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    dimmed = sys.stdout.isatty()  # else thinking stays in the text, with its tags
                    reply = _show(client.chat(asked, split_reasoning=dimmed, **_options(args)))
                    history = [*asked, reply]
                except KeyboardInterrupt:
                    if not interactive:
                        raise
                except pelton.Error as error:
                    if not interactive:
                        raise StartupError(_explain(error, args)) from None
                    print(f"pelton: {_explain(error, args)}", file=sys.stderr)


def _image(given: str) -> Image:
    is_address = given.lower().startswith(("http://", "https://", "data:"))
    try:
        return image_message(given if is_address else Path(given).expanduser())
    except ValueError as error:
        raise StartupError(str(error)) from None


def _prompt(given: str | None) -> str:
    if given == "-":
        return _read_input()
    if not _is_piped():
        if given is None:
            raise StartupError("give a prompt, or pipe one in")
        return _valid_text(given)
    if given is None:
        return _read_input()
    if not select.select([0], [], [], _QUIET_PIPE_SECONDS)[0]:
        print("Waiting for piped text; if there is none, add </dev/null.", file=sys.stderr)
    return "\n\n".join(filter(None, [_read_input().rstrip("\n"), _valid_text(given)]))


def _is_piped() -> bool:
    """Not a terminal, and not the socket that a parent program may leave open for ever."""
    try:
        mode = os.fstat(0).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def _read_input() -> str:
    with open(0, encoding="utf-8-sig", errors="replace", closefd=False) as text:
        return text.read()


def _typed_or_pasted() -> str:
    lines = [input("> ")]
    while select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]:
        lines.append(input())
    return "\n".join(lines)


def _connect(args: argparse.Namespace) -> pelton.Client:
    authority = Path(args.tls_ca).read_bytes() if args.tls_ca else None
    credentials = grpc.ssl_channel_credentials(authority) if authority else None
    return pelton.Client(args.address, api_key=args.api_key, credentials=credentials)


def _options(args: argparse.Namespace) -> pelton.Options:
    sampling = {flag.name: getattr(args, flag.name) for flag in SAMPLING}
    return cast(pelton.Options, sampling | {"stop": args.stop and [*map(_valid_text, args.stop)]})


def _opening(args: argparse.Namespace) -> list[dict[str, str]]:
    return [{"role": "system", "content": _valid_text(args.system)}] if args.system else []


def _valid_text(text: str) -> str:
    """Bytes that are not UTF-8 reach Python as surrogates, which the wire cannot carry."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def _show(pieces: Generator[pelton.Piece, None, None]) -> dict[str, str]:
    """Return the reply as a message."""
    text, reasoning, cut_short = "", "", False
    try:
        with closing(pieces):
            for piece in pieces:
                if piece.reasoning:
                    print(f"{_DIM}{piece.reasoning}{_BRIGHT}", end="")
                reasoning += piece.reasoning
                gap = "\n\n" if reasoning and piece.text and not text else ""
                print(gap + piece.text, end="", flush=True)
                text += piece.text
                cut_short = piece.end.reason == FinishReason.FINISH_REASON_LENGTH
    finally:
        if text or reasoning:
            print(flush=True)
    if cut_short and sys.stderr.isatty():
        print("(cut short by the limit on tokens)", file=sys.stderr)
    return {"role": "assistant", "content": text, "reasoning": reasoning}


def _explain(error: pelton.Error, args: argparse.Namespace) -> str:
    if error.code is grpc.StatusCode.UNAVAILABLE and "connect" in error.message:
        return f"no server answers at {args.address}: start `pelton serve`, or give --address"
    if error.code is grpc.StatusCode.UNAUTHENTICATED:
        return "the server needs its API key: give --api-key"
    return error.message.replace("send a plain prompt", "use `pelton generate --raw`")
