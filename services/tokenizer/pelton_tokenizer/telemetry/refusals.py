"""What the log says of a refusal: its cause, and none of the caller's text."""

import logging
import re

from pelton_common.errors import RequestError
from pelton_tokenizer.telemetry import metrics

log = logging.getLogger(__name__)

_QUOTED = re.compile(r"""(?<!\w)(["'])(\\.|(?!\1).)*(\1|$)""", re.DOTALL)
# A path is the caller's text too, so only the words of pelton's routes and of its peers' are shown.
_ROUTE_WORDS = """
    api audio batches chat classify completions count_tokens detokenize docs embed embeddings
    favicon.ico files generate health healthz images load_lora_adapter messages metrics models
    moderations openai pause ping pooling ready rerank responses resume score server_info sleep tags
    tokenize tokenizer_info unload_lora_adapter update_weights v1 v2 version wake_up
    pelton.v1.ControlService pelton.v1.EngineService pelton.v1.TextService
    pelton.v1.TokenizerService Detokenize Generate GenerateTokens GetEngineInfo LoadAdapter Pause
    Resume Tokenize UnloadAdapter UpdateWeights pelton.v1.RetrievalService Embed Rerank
"""
_SHOWN = frozenset(["", *_ROUTE_WORDS.split()])
_MAX_SEGMENTS = 8


def cause_of(error: RequestError) -> str:
    """A message holds the caller's text only in quotes, or in the details after a colon."""
    return error.cause or without_quotes(error.message).partition(": ")[0]


def without_quotes(message: str) -> str:
    return _QUOTED.sub("...", message[:400])


def note_refusal(protocol: str, path: str, error: RequestError, id: str = "") -> None:
    """Of a call that has no line of its own, as one that generates has."""
    outcome = error.code.name.lower()
    metrics.REFUSALS.labels(protocol, outcome).inc()
    segments = path.split("/")[:_MAX_SEGMENTS]
    route = "/".join(each if each in _SHOWN else "..." for each in segments)
    fields = {"id": id, "protocol": protocol, "outcome": outcome, "route": route}
    fields = {name: value for name, value in fields.items() if value}
    log.info("refused", extra={"fields": fields | {"reason": cause_of(error)}})
