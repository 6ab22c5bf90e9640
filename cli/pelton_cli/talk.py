"""The subcommands that are clients of a running server: generate and chat."""

import argparse
import sys
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path

import grpc

import pelton
from pelton.v1.common_pb2 import FinishReason
from pelton_common.errors import StartupError


def generate(args: argparse.Namespace) -> None:
    prompt = _valid_text(sys.stdin.read() if args.prompt == "-" else args.prompt)
    with _connect(args) as client:
        try:
            if args.raw:
                _show(client.generate(prompt, **_options(args)))
            else:
                messages = [*_opening(args), {"role": "user", "content": prompt}]
                _show(client.chat(messages, **_options(args)))
        except pelton.Error as error:
            raise StartupError(_explain(error, args)) from None


def chat(args: argparse.Namespace) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` editing and history)
        print("Ctrl-C interrupts a reply, /clear starts again, Ctrl-D leaves.")
    history = _opening(args)
    with _connect(args) as client, suppress(EOFError):
        while True:
            line = _valid_text(input("> " if interactive else "")).strip()
            if line == "/clear":
                history = _opening(args)
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    reply = _show(client.chat(asked, **_options(args)))
                    history = [*asked, {"role": "assistant", "content": reply}]
                except KeyboardInterrupt:
                    if not interactive:
                        raise
                except pelton.Error as error:
                    if not interactive:
                        raise StartupError(_explain(error, args)) from None
                    print(f"pelton: {_explain(error, args)}", file=sys.stderr)


def _connect(args: argparse.Namespace) -> pelton.Client:
    authority = Path(args.tls_ca).read_bytes() if args.tls_ca else None
    credentials = grpc.ssl_channel_credentials(authority) if authority else None
    return pelton.Client(args.address, api_key=args.api_key, credentials=credentials)


def _options(args: argparse.Namespace) -> pelton.Options:
    return pelton.Options(
        max_tokens=args.max_tokens, temperature=args.temperature, top_p=args.top_p, seed=args.seed
    )


def _opening(args: argparse.Namespace) -> list[dict[str, str]]:
    return [{"role": "system", "content": _valid_text(args.system)}] if args.system else []


def _valid_text(text: str) -> str:
    """Bytes that are not UTF-8 reach Python as surrogates, which the wire cannot carry."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def _show(pieces: Generator[pelton.Piece, None, None]) -> str:
    text, cut_short = "", False
    try:
        with closing(pieces):
            for piece in pieces:
                print(piece.text, end="", flush=True)
                text += piece.text
                cut_short = piece.end.reason == FinishReason.FINISH_REASON_LENGTH
    finally:
        if text:
            print(flush=True)
    if cut_short and sys.stderr.isatty():
        print("(cut short by the limit on tokens)", file=sys.stderr)
    return text


def _explain(error: pelton.Error, args: argparse.Namespace) -> str:
    if error.code is grpc.StatusCode.UNAVAILABLE and "connect" in error.message:
        return f"no server answers at {args.address}: start `pelton serve`, or give --address"
    if error.code is grpc.StatusCode.UNAUTHENTICATED:
        return "the server needs its API key: give --api-key"
    return error.message.replace("send a plain prompt", "use `pelton generate --raw`")
