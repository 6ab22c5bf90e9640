"""Finds out what a server serves, and which form of request it takes."""

from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any

from pelton_cli.bench.calls import Tally, fetch, grpc_calls, http_calls, http_session
from pelton_cli.bench.target import BenchError, Refused, Target
from pelton_cli.bench.workloads import Job

# No route tells a vocabulary's size. Published models have the first of these, toys the second.
_VOCAB_SIZES = (32_000, 256)
_NO_KEY = (401, 403)
_NO_ROUTE = (404, 405)


@dataclass(frozen=True, slots=True)
class Found:
    target: Target
    vocab_size: int  # prompts are drawn from the IDs below this
    context: int | None
    is_pelton: bool


async def probe(given: Target, prompts: str) -> Found:
    """`given.model` may be empty, and `prompts` may be "auto"."""
    try:
        card = await _model_card(given)
        target, vocab_size = await _best_form(replace(given, model=card["id"]), prompts)
    except Refused as error:
        if error.status in _NO_KEY:
            raise BenchError(f"{error}\nGive the server's key with --api-key") from None
        raise
    return Found(target, vocab_size, card.get("max_model_len"), _is_peltons(card))


async def _model_card(target: Target) -> dict[str, Any]:
    url = f"{target.url}/models"
    try:
        async with http_session(target) as session, fetch(session, url) as response:
            listed = (await response.json(content_type=None))["data"]
            cards: dict[str, dict[str, Any]] = {card["id"]: card for card in listed}
    except Refused as error:
        if error.status not in _NO_ROUTE:
            raise
        cards = {}
    if not cards:
        if target.model:
            return {"id": target.model}
        raise BenchError(f"{url} lists no model: check --url, or name one with --model")
    names = ", ".join(list(cards)[:10]) + (", ..." if len(cards) > 10 else "")
    if target.model:
        if target.model not in cards:
            raise BenchError(f"the model is {target.model!r}, but the server has {names}")
        return cards[target.model]
    first = next(iter(cards.values()))
    if len(cards) > 1 and not _is_peltons(first):  # whose others are aliases and adapters
        raise BenchError(f"the server has several models: choose with --model from {names}")
    return first


def _is_peltons(card: dict[str, Any]) -> bool:
    return card.get("owned_by") == "pelton"


async def _best_form(target: Target, prompts: str) -> tuple[Target, int]:
    """Tries a short request in each form, from the most exact to the most widely taken."""
    forms = [("ids", size) for size in _VOCAB_SIZES]
    forms += [("text", _VOCAB_SIZES[0]), ("chat", _VOCAB_SIZES[0])]
    attempts = [
        (replace(target, prompts=form, takes_extensions=takes_extensions), vocab_size)
        for form, vocab_size in forms
        for takes_extensions in (True, False)
        if prompts in ("auto", form)
    ]
    failures = []
    for attempt, vocab_size in attempts:
        try:
            await _try(attempt, vocab_size)
        except Refused as error:
            if error.status in _NO_KEY:
                raise
            failures.append(error)
        else:
            return attempt, vocab_size
    # A missing route says less than a refusal from one that is there.
    raise ([error for error in failures if error.status not in _NO_ROUTE] or failures)[-1]


async def _try(target: Target, vocab_size: int) -> None:
    prompt = list(range(vocab_size - 4, vocab_size))
    params = {"max_tokens": 2, "temperature": 0, "ignore_eos": True}
    async with AsyncExitStack() as stack:
        calls = await http_calls(target, [Job(prompt, params | {"cache_salt": "probe"})], stack)
        await calls[0](Tally(len(prompt)))
        if target.grpc_address:
            calls = await grpc_calls(target, [Job(prompt, params)], stack)
            await calls[0](Tally(len(prompt)))
