"""What one call may ask of the tokenizer service. The engine checks the sampling parameters."""

from collections.abc import Iterable, Sequence

from pelton.v1.common_pb2 import SamplingParams
from pelton.v1.text_pb2 import Chat, GenerateRequest
from pelton_common.errors import RequestError

MAX_HEADER_BYTES = 64 << 10  # an HTTP request's first line and headers
MAX_READ_SECONDS = 30.0  # for those to arrive, and for a pause in the body
MAX_PIPELINED = 32  # HTTP requests behind the one that is being answered
MAX_REQUEST_BYTES = 8 << 20
MAX_CONTROL_BYTES = 16 << 10  # of a call that changes what is served
MAX_JSON_NODES = 1 << 18  # keys, and values other than integers and nulls
MAX_JSON_VALUES = 1 << 21
MAX_MESSAGE_FIELDS = 1 << 18  # in a gRPC message, where a list of numbers is one
MAX_FIELDS = 1024  # of one object that the API defines
MAX_TEXT_BYTES = 16 << 20  # of a rendered chat, and of what is detokenized
MAX_TOKENIZED = 1 << 20  # tokens in a call that only tokenizes or detokenizes
MAX_PARAMS_BYTES = 1 << 20
MAX_COPIED_BYTES = 32 << 20  # params and stop strings are copied for each completion
MAX_MESSAGES = 4096
MAX_TOOLS = 256
MAX_TOOL_CALLS = 16_384  # in all the messages of a chat
MAX_CONVERTED_CHARS = 64 << 10  # of a grammar that Python rewrites: GBNF, or a tool's input
MAX_WRITTEN_OUT_CHARS = 256 << 10  # of what the tools' schemas refer to, each time it is used
MAX_BIAS_ENTRIES = 4096
MAX_STOP_TOKENS = 1024
MAX_ALLOWED_TOKENS = 1 << 18
MAX_ALTERNATIVES = 20
MAX_LOGPROB_TOKENS = 128
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_SALT_CHARS = 1024
MAX_PREDICTION_CHARS = 256 << 10
MAX_PREDICTED_TOKENS = 128 << 10  # of all a call's completions together
MAX_N = 128
MAX_COMPLETIONS = 512  # of all the prompts in one batch
MAX_INPUTS = 4096  # texts or documents, in one call that embeds or reranks
MAX_RETRIEVAL_TOKENS = 1 << 22  # of them all
MAX_LOGPROBS = 1 << 22  # in one call: completions times tokens times (1 + alternatives)
MAX_UNREAD_TOKENS = 16_384  # for each completion, beyond what the transport has buffered
MAX_BACKLOG_BYTES = 64 << 20  # of text waiting to be tokenized, for each worker

_ROLES = ("system", "user", "assistant", "tool")


class ContextOverflow(RequestError):
    """Clients shorten their history on this refusal, so each dialect words it as they expect."""

    def __init__(self, problem: str, context: int) -> None:
        super().__init__(f"the prompt is too long: {problem}; the context is {context}")
        self.context = context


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
    params = request.params
    check_limit("the number of logit_bias entries", len(params.logit_bias), MAX_BIAS_ENTRIES)
    check_limit("logprobs", params.logprobs, MAX_ALTERNATIVES)
    check_limit(
        "the number of logprob_token_ids", len(params.logprob_token_ids), MAX_LOGPROB_TOKENS
    )
    check_limit("prompt_logprobs", params.prompt_logprobs, MAX_ALTERNATIVES)
    check_limit(
        "the number of allowed_token_ids", len(request.allowed_token_ids), MAX_ALLOWED_TOKENS
    )
    allowed = 4 * len(request.allowed_token_ids)
    check_copies(params, allowed + sum(map(len, request.stop)), completions)


def check_copies(params: SamplingParams, other_bytes: int, completions: int) -> None:
    size = params.ByteSize()
    check_limit("the size of params in bytes", size, MAX_PARAMS_BYTES)
    copied = completions * (size + other_bytes)
    check_limit("the size of params and stop times the completions", copied, MAX_COPIED_BYTES)


def check_context(prompt_tokens: int, request: GenerateRequest, context: int) -> None:
    """A chat's max_tokens is only a ceiling, since agents send one figure to every model."""
    params, room = request.params, context - prompt_tokens
    if not params.HasField("max_tokens") or (request.HasField("chat") and params.max_tokens):
        if room < 1:
            raise ContextOverflow(f"its {prompt_tokens} tokens leave no room for output", context)
        name, needed = "min_tokens", params.min_tokens
    else:
        name, needed = "max_tokens", params.max_tokens
    if needed > room:
        raise ContextOverflow(f"it has {prompt_tokens} tokens, and {name} adds {needed}", context)


def fit_logprobs(
    request: GenerateRequest, prompt_tokens: Sequence[int], context: int
) -> int | None:
    """Check a call's log probabilities. Return the max_tokens that they need, if it gives none."""
    params, n = request.params, request.n or 1
    scored = n * sum(prompt_tokens) * (1 + params.prompt_logprobs)
    scored *= params.HasField("prompt_logprobs")
    alternatives = len(params.logprob_token_ids) or params.logprobs
    per_token = n * len(prompt_tokens) * (1 + alternatives) * params.HasField("logprobs")
    tokens = params.max_tokens if params.HasField("max_tokens") else max(1, params.min_tokens)
    what = "the number of log probabilities, completions times tokens times (1 + alternatives),"
    check_limit(what, scored + tokens * per_token, MAX_LOGPROBS)
    if params.HasField("max_tokens") or not per_token:
        return None
    affordable = (MAX_LOGPROBS - scored) // per_token
    return affordable if affordable < context - min(prompt_tokens) else None


def check_json(what: str, texts: Iterable[bytes], max_values: int = MAX_JSON_VALUES) -> None:
    """Count what parsing would build, since a parser holds the GIL from start to end."""
    nodes = values = 0
    what_nodes = f"the number of keys, and of values other than integers and nulls, in {what}"
    for text in texts:
        unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        nodes += unescaped.count(b'"') // 2
        check_limit(what_nodes, nodes, MAX_JSON_NODES)
        structure = b"".join(unescaped.split(b'"')[::2])
        nodes += sum(map(structure.count, b"[{.eE"))  # true and false have an e too
        values += structure.count(b",") + 1
    check_limit(what_nodes, nodes, MAX_JSON_NODES)
    check_limit(f"the number of values in {what}", values, max_values)


def check_chat(chat: Chat) -> None:
    if not chat.messages:
        raise RequestError("messages is empty, but a chat needs at least one")
    check_limit("the number of messages", len(chat.messages), MAX_MESSAGES)
    check_limit("the number of tools", len(chat.tools), MAX_TOOLS)
    calls = sum(len(message.tool_calls) for message in chat.messages)
    check_limit("the number of tool calls", calls, MAX_TOOL_CALLS)
    check_limit("the size of the chat in bytes", size := chat.ByteSize(), MAX_TEXT_BYTES)
    if size > MAX_JSON_NODES:
        texts = [chat.template_variables, *(tool.parameters for tool in chat.tools)]
        texts += [call.arguments for message in chat.messages for call in message.tool_calls]
        check_json(
            "the chat's tools, arguments and variables", map(str.encode, texts), MAX_JSON_NODES
        )
    for index, message in enumerate(chat.messages):
        if message.role not in _ROLES:
            raise RequestError(
                f"messages[{index}].role is {message.role[:40]!r}, "
                f"but must be one of {', '.join(_ROLES)}"
            )
