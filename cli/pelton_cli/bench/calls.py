"""One streamed request, over gRPC or HTTP. It is built before the clock starts."""

import asyncio
import json
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import aiohttp
import grpc

from pelton.errors import translated
from pelton.v1 import common_pb2, text_pb2, text_pb2_grpc
from pelton_cli.bench.target import BenchError, Refused, Target
from pelton_cli.bench.workloads import Job

# The server spreads connections over its workers, not calls.
CONNECTIONS_PER_PROCESS = 16
_CONNECT_SECONDS = 5


@dataclass(slots=True)
class Tally:
    """What one request has received so far."""

    prompt_tokens: int
    tokens: int = 0
    first_token: float = 0.0


Call = Callable[[Tally], Awaitable[None]]


async def grpc_calls(target: Target, jobs: Sequence[Job], stack: AsyncExitStack) -> list[Call]:
    stubs = [await _stub(target, stack) for _ in jobs[:CONNECTIONS_PER_PROCESS]]
    metadata = list(_authorization(target).items()) or None

    async def call(index: int, request: text_pb2.GenerateRequest, tally: Tally) -> None:
        try:
            async for response in stubs[index % len(stubs)].Generate(request, metadata=metadata):
                if not tally.tokens:
                    tally.first_token = time.monotonic()
                tally.tokens += len(response.token_ids)
        except grpc.aio.AioRpcError as error:
            raise BenchError(str(translated(error))) from None

    requests = [
        text_pb2.GenerateRequest(
            token_ids=text_pb2.TokenIds(ids=job.prompt_ids),
            params=common_pb2.SamplingParams(**job.params),
        )
        for job in jobs
    ]
    return [partial(call, index, request) for index, request in enumerate(requests)]


async def _stub(target: Target, stack: AsyncExitStack) -> "text_pb2_grpc.TextServiceAsyncStub":
    address, options = str(target.grpc_address), [("grpc.use_local_subchannel_pool", 1)]
    if target.url.startswith("https:"):
        authority = Path(target.tls_ca).read_bytes() if target.tls_ca else None
        channel = grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(authority), options)
    else:
        channel = grpc.aio.insecure_channel(address, options)
    await stack.enter_async_context(channel)
    try:
        await asyncio.wait_for(channel.channel_ready(), _CONNECT_SECONDS)
    except TimeoutError:
        raise BenchError(f"no gRPC server answers at {address}") from None
    return cast("text_pb2_grpc.TextServiceAsyncStub", text_pb2_grpc.TextServiceStub(channel))


async def http_calls(target: Target, jobs: Sequence[Job], stack: AsyncExitStack) -> list[Call]:
    session = await stack.enter_async_context(http_session(target))

    async def call(url: str, body: str, tally: Tally) -> None:
        async with fetch(session, url, body) as response:
            await _read_events(response, tally)

    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return [partial(call, *target.request(job, **streamed)) for job in jobs]


async def _read_events(response: aiohttp.ClientResponse, tally: Tally) -> None:
    """An event may hold several tokens, so each counts as one only until the usage comes."""
    has_usage = False
    async for line in response.content:
        if not line.startswith((b"data: {", b"data:{")):
            continue
        event = json.loads(line[5:])
        if choices := event.get("choices"):
            if tally.tokens:
                tally.tokens += 1
            elif not _is_only_a_role(choices[0]):
                tally.first_token, tally.tokens = time.monotonic(), 1
        elif "error" in event:
            raise BenchError(f"a stream ended in an error: {str(event['error'])[:300]}")
        if usage := event.get("usage"):
            tally.prompt_tokens, tally.tokens = usage["prompt_tokens"], usage["completion_tokens"]
            has_usage = True
    if not has_usage:
        raise BenchError("a stream ended with no `usage`, so its tokens cannot be counted")


def _is_only_a_role(choice: dict[str, Any]) -> bool:
    """Some servers open a chat's stream before they have read the prompt."""
    said = {name for name, value in choice.get("delta", {}).items() if value}
    return said == {"role"} and not choice.get("finish_reason")


def http_session(target: Target) -> aiohttp.ClientSession:
    trust = ssl.create_default_context(cafile=target.tls_ca) if target.tls_ca else True
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=trust),
        headers={"content-type": "application/json", **_authorization(target)},
        timeout=aiohttp.ClientTimeout(sock_connect=target.timeout, sock_read=target.timeout),
    )


@asynccontextmanager
async def fetch(
    session: aiohttp.ClientSession, url: str, body: str | None = None
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Posts a body, or gets. Whatever the server does wrong in the block becomes a BenchError."""
    try:
        async with session.request("POST" if body else "GET", url, data=body) as response:
            if not response.ok:
                said = " ".join((await response.text(errors="replace")).split())
                raise Refused(f"{url} answers {response.status}: {said[:300]}", response.status)
            yield response
    except TimeoutError:
        seconds = session.timeout.sock_read
        raise BenchError(f"{url} was silent for {seconds:g} s: raise --timeout") from None
    except aiohttp.ClientResponseError:
        raise BenchError(f"{url} does not answer in HTTP: is that port gRPC's?") from None
    except aiohttp.ClientError as error:
        raise BenchError(f"no answer from {url}: {' '.join(str(error).split())}") from None
    except (LookupError, TypeError, ValueError) as error:
        raise BenchError(f"{url} does not answer in OpenAI's form ({error!r})") from None


def _authorization(target: Target) -> dict[str, str]:
    return {"authorization": f"Bearer {target.api_key}"} if target.api_key else {}
