"""What one call may ask of the tokenizer service. The engine checks the sampling parameters."""

from pelton.v1.text_pb2 import Chat, GenerateRequest
from pelton_common.errors import RequestError

MAX_REQUEST_BYTES = 8 << 20
MAX_PARAMS_BYTES = 1 << 20
MAX_COPIED_BYTES = 32 << 20  # params and stop strings are copied for each completion
MAX_MESSAGES = 4096
MAX_TOOLS = 256
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_SALT_CHARS = 1024
MAX_N = 128
MAX_COMPLETIONS = 512  # of all the prompts in one batch
MAX_UNREAD_TOKENS = 16_384  # for each completion, beyond what the transport has buffered
MAX_BACKLOG_BYTES = 64 << 20  # of text waiting to be tokenized, for each worker

_ROLES = ("system", "user", "assistant", "tool")


def check_limit(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise RequestError(f"{what} is {value}, but the limit is {limit}")


def check_request(request: GenerateRequest, prompts: int) -> None:
    """Check all but the input, for a call that runs this request on so many prompts."""
    check_limit("n", request.n, MAX_N)
    completions = prompts * (request.n or 1)
    check_limit("the number of prompts times n", completions, MAX_COMPLETIONS)
    check_limit("the length of cache_salt", len(request.cache_salt), MAX_SALT_CHARS)
    check_limit("the number of stop strings", len(request.stop), MAX_STOPS)
    for stop in request.stop:
        if not stop:
            raise RequestError("stop holds an empty string, which would match at once")
        check_limit("the length of a stop string", len(stop), MAX_STOP_CHARS)
    size = request.params.ByteSize()
    check_limit("the size of params in bytes", size, MAX_PARAMS_BYTES)
    copied = completions * (size + sum(map(len, request.stop)))
    check_limit("the size of params and stop times the completions", copied, MAX_COPIED_BYTES)


def check_chat(chat: Chat) -> None:
    if not chat.messages:
        raise RequestError("messages is empty, but a chat needs at least one")
    check_limit("the number of messages", len(chat.messages), MAX_MESSAGES)
    check_limit("the number of tools", len(chat.tools), MAX_TOOLS)
    for index, message in enumerate(chat.messages):
        if message.role not in _ROLES:
            raise RequestError(
                f"messages[{index}].role is {message.role[:40]!r}, "
                f"but must be one of {', '.join(_ROLES)}"
            )
