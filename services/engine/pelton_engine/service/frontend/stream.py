"""One GenerateTokens call: its unfinished requests, and the outputs it has yet to read."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from pelton.v1.engine_pb2 import GenerateTokensResponse, GetEngineInfoResponse, Output
from pelton_common.errors import Code, RequestError

_RESPONSE_TOKENS = 100_000  # keeps a message well below the 4 MB that gRPC clients accept
_numbers = count()


@dataclass(slots=True)
class _Unread:
    response: GenerateTokensResponse
    tokens: int = 0


class Stream:
    """While the reader is busy, each request's new tokens merge into one output."""

    def __init__(self, max_unread_tokens: int, on_failure: "Callable[[Stream], None]") -> None:
        self.requests: dict[int, int] = {}  # the engine's IDs, by the caller's
        self.calls: Counter[int] = Counter()  # how many unfinished requests have each call_id
        self.number = next(_numbers)
        self.error: RequestError | None = None
        self._max_unread_tokens = max_unread_tokens
        self._on_failure = on_failure
        self._unread: deque[_Unread] = deque()
        self._unread_tokens = 0
        self._open_outputs: dict[int, Output] = {}  # those in the newest unread response
        self._more_commands = True
        self._changed = asyncio.Event()

    def output(self, request_id: int, tokens: int) -> Output:
        """The output in which to put about `tokens` numbers for the request."""
        if self._unread_tokens > self._max_unread_tokens:
            message = f"the stream has left over {self._max_unread_tokens} tokens unread"
            self.fail(RequestError(message, Code.RESOURCE_EXHAUSTED))
        if self.error:
            return Output()  # which no one will read
        if not self._unread or self._unread[-1].tokens >= _RESPONSE_TOKENS:
            self._begin_response()
        newest = self._unread[-1]
        newest.tokens += tokens
        self._unread_tokens += tokens
        output = self._open_outputs.get(request_id)
        if output is None:
            output = newest.response.outputs.add(request_id=request_id)
            self._open_outputs[request_id] = output
        return output

    def announce(self, info: GetEngineInfoResponse) -> None:
        if not self._unread:
            self._begin_response()
        self._unread[-1].response.info.CopyFrom(info)

    def end_request(self, request_id: int) -> None:
        """Frees the ID for another request, whose tokens must not join this one's."""
        self.requests.pop(request_id, None)
        self._open_outputs.pop(request_id, None)

    def leave_call(self, call_id: int) -> None:
        self.calls[call_id] -= 1
        if self.calls[call_id] <= 0:
            del self.calls[call_id]

    def end_commands(self) -> None:
        self._more_commands = False
        self._changed.set()

    def fail(self, error: RequestError) -> None:
        """Ends the call with this status, after the outputs that are already here."""
        if not self.error:
            self.error = error
            self._changed.set()
            self._on_failure(self)

    async def next_response(self) -> GenerateTokensResponse | None:
        """None when the call is over."""
        while not self._unread:
            if self.error or not (self._more_commands or self.requests):
                return None
            self._changed.clear()
            await self._changed.wait()
        oldest = self._unread.popleft()
        self._unread_tokens -= oldest.tokens
        return oldest.response

    def _begin_response(self) -> None:
        self._unread.append(_Unread(GenerateTokensResponse()))
        self._open_outputs.clear()
        self._changed.set()
