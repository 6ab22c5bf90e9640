"""The `batch` subcommand: posts each row of a file to a server, by default one of its own."""

import argparse
import asyncio
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import grpc
from tqdm import tqdm

import pelton
from pelton.many import side_by_side
from pelton.retries import Retries
from pelton_cli.commands import own_server
from pelton_cli.commands.batch_results import Results
from pelton_cli.commands.batch_rows import Row, read_rows
from pelton_common.errors import StartupError

_PASSING_STATUSES = {429: grpc.StatusCode.RESOURCE_EXHAUSTED}
_PASSING_STATUSES |= dict.fromkeys((502, 503, 504), grpc.StatusCode.UNAVAILABLE)


def batch(args: argparse.Namespace) -> None:
    source, target = Path(args.input), Path(args.output)
    for path in (source, target):
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a plain file, which a batch needs to resume")
    try:
        _check_has_requests(source)
        with Results(target) as results:
            results.compare(read_rows(source))
            survey = _survey(source, results)
            if survey.missing:
                with _server(args, survey.only_model) as url:
                    asyncio.run(_run(args, url, survey, results))
            results.drop_stale()
    except OSError as error:
        raise StartupError(f"{error.filename or target}: {error.strerror}") from None
    summary = f"{survey.rows:,} rows are in {target}"
    if survey.missing < survey.rows:
        summary += f", {survey.rows - survey.missing:,} of them from an earlier run"
    if results.failures:
        summary += f"; {results.failures:,} failed, first {results.first_failure}"
    print(summary, file=sys.stderr)


@dataclass
class _Survey:
    rows: int = 0
    missing: int = 0
    models: set[str] = field(default_factory=set)  # the first two that are named

    @property
    def only_model(self) -> str | None:
        return min(self.models) if len(self.models) == 1 else None


def _check_has_requests(source: Path) -> None:
    """So that a file of another kind costs neither a server nor a file of errors."""
    first = None
    for row in read_rows(source):
        if not row.mistake:
            return
        first = first or row
    why = f"line {first.line}: {first.mistake}" if first else "it is empty"
    raise StartupError(
        f"{source} holds no request ({why}); "
        "each line must be a JSON object with a url and a body, or with messages or a prompt"
    )


def _survey(source: Path, results: Results) -> _Survey:
    survey = _Survey()
    for row in read_rows(source):
        survey.rows += 1
        survey.missing += row.key not in results.done
        if len(survey.models) < 2 and isinstance(model := row.body.get("model"), str):
            survey.models.add(model)
    return survey


@contextmanager
def _server(args: argparse.Namespace, named_model: str | None) -> Iterator[str]:
    """Gives the URL to which a row's is appended."""
    if args.url:
        yield args.url.rstrip("/").removesuffix("/v1")
        return
    if not (model := args.model or named_model):
        raise StartupError("the rows do not name one model: give --model")
    with own_server.launch(model, args) as client:
        yield client.url.removesuffix("/v1")


async def _run(args: argparse.Namespace, url: str, survey: _Survey, results: Results) -> None:
    headers = {"authorization": f"Bearer {args.api_key}"} if args.api_key else {}
    async with aiohttp.ClientSession(
        headers=headers, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    ) as session:
        server = _Routes(session, url)
        replaced = _replaced_fields(args, survey, await server.models())
        results.drop_stale()  # only now, so that a run which cannot start changes nothing
        retries = Retries(server.wait_until_ready)
        unanswered, why = 0, ""

        async def run(row: Row) -> None:
            nonlocal unanswered, why
            try:
                if row.mistake:
                    results.add(row, None, {"code": "invalid_row", "message": row.mistake})
                else:
                    body = row.body | replaced
                    response = await retries.call(lambda: server.post(row.url, body))
                    results.add(row, response, _error_of(response))
                bar.update()
            except pelton.Error as error:
                unanswered, why = unanswered + 1, error.message

        missing = (row for row in read_rows(Path(args.input)) if row.key not in results.done)
        every = 0.1 if sys.stderr.isatty() else 10  # seconds; a log keeps each state of the bar
        done = survey.rows - survey.missing
        with tqdm(total=survey.rows, initial=done, unit="row", mininterval=every) as bar:
            await side_by_side(run, missing, args.concurrency)
    if unanswered:
        raise StartupError(f"{unanswered:,} rows got no answer ({why}): run the command again")


def _replaced_fields(
    args: argparse.Namespace, survey: _Survey, served: list[str]
) -> dict[str, Any]:
    replaced = {"stream": False, "stream_options": None}
    named = survey.only_model
    if named is None or named in served:
        return replaced
    if args.url and not args.model:
        raise StartupError(
            f"the rows name the model {named!r}, but the server has {served[0]!r}: "
            f"to use that one, add --model {served[0]}"
        )
    model = args.model if args.url else served[0]
    if model not in served:
        raise StartupError(f"--model is {model!r}, but the server has {served[0]!r}")
    print(f"The rows name the model {named!r}; {model!r} answers them.", file=sys.stderr)
    return replaced | {"model": model}


def _error_of(response: dict[str, Any]) -> dict[str, Any] | None:
    if response["status_code"] == 200:
        return None
    error = response["body"].get("error", {})
    return {"code": error.get("code") or error.get("type"), "message": error.get("message")}


class _Routes:
    """A failure that may pass is raised as pelton.Error, so that it is never kept as a result."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url

    async def models(self) -> list[str]:
        try:
            async with self._session.get(f"{self._url}/v1/models") as reply:
                if reply.status == 401:
                    raise StartupError("the server needs its API key: give --api-key")
                return [model["id"] for model in (await reply.json())["data"]]
        except (aiohttp.ClientError, KeyError):
            raise StartupError(
                f"no server answers {self._url}/v1/models: give --url as `pelton serve` prints it"
            ) from None

    async def post(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in body.items() if value is not None}
        try:
            async with self._session.post(self._url + route, json=given) as reply:
                content = json.loads(await reply.read())
        except (aiohttp.ClientError, ValueError) as error:
            raise pelton.Error(grpc.StatusCode.UNAVAILABLE, str(error)) from None
        if code := _PASSING_STATUSES.get(reply.status):
            raise pelton.Error(code, content.get("error", {}).get("message", ""))
        request_id = reply.headers.get("x-request-id")
        return {"status_code": reply.status, "request_id": request_id, "body": content}

    async def wait_until_ready(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                while not await self._is_healthy():
                    await asyncio.sleep(1)
        except TimeoutError:
            raise pelton.Error(grpc.StatusCode.DEADLINE_EXCEEDED, "it is not serving") from None

    async def _is_healthy(self) -> bool:
        with suppress(aiohttp.ClientError):
            async with self._session.get(f"{self._url}/health") as reply:
                return reply.ok
        return False
