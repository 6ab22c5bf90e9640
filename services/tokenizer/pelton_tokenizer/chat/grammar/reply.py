"""The grammar of a whole reply: free thinking, within its budget, and then an answer or calls."""

from pelton.v1.common_pb2 import SamplingParams
from pelton_common.errors import RequestError
from pelton_tokenizer.chat.grammar.builder import Grammar, regex
from pelton_tokenizer.chat.grammar.schemas import parse_schema
from pelton_tokenizer.chat.parsers.base import ReplyParser, Thinking
from pelton_tokenizer.chat.splitter import Start
from pelton_tokenizer.chat.tools import Offer


def reply_grammar(
    grammar: Grammar,
    parser: ReplyParser,
    start: Start,
    offer: Offer,
    params: SamplingParams,
    budget: int | None,
) -> Grammar | None:
    """None if the request's own constraint, or none at all, is enough."""
    thinking = parser.thinking if start in (Start.MAY_THINK, Start.THINKING) else None
    kind = params.WhichOneof("constraint")
    if kind and offer.required:
        if kind != "json_schema":  # agents send their answer's schema with every turn
            raise RequestError(f"{kind} cannot be combined with a forced tool call")
        kind = None
    framed = parser.frames_answers and start is not Start.MID_ANSWER
    has_company = thinking or offer.callable or framed
    if not (offer.needs_grammar or (kind and has_company) or (thinking and budget is not None)):
        return None

    answer = _constraint(grammar, parser, offer, params, kind) if kind else None
    rule = parser.answer(grammar, offer, answer, start)
    if thinking is None:
        return grammar.start_with(rule)
    gap = r"/\n{1,2}/?" if thinking.padding and (answer or offer.required) else ""
    thought = f"{_thought(grammar, thinking, budget)} {grammar.literal(thinking.resuming)} {gap}"
    if start is Start.MAY_THINK:
        # Models that always think answer better after an empty thought than after none.
        thought = f"({grammar.literal(thinking.opening)} {thought}){'' if budget == 0 else '?'}"
    return grammar.start_with(f"{thought} {rule}")


def _thought(grammar: Grammar, thinking: Thinking, budget: int | None) -> str:
    if budget == 0:
        return grammar.literal(thinking.closing)
    if budget and not grammar.has_token(thinking.closing):
        raise RequestError(
            f"a reasoning budget needs {thinking.closing} to be a token, "
            "which it is not for this model: leave the budget out"
        )
    return grammar.tokens_until(thinking.closing, budget)


def _constraint(
    grammar: Grammar, parser: ReplyParser, offer: Offer, params: SamplingParams, kind: str
) -> str:
    with grammar.about(kind):
        if kind == "regex":
            return grammar.rule(regex(params.regex))
        if kind == "lark_grammar":
            return grammar.nested(params.lark_grammar)
        return grammar.json(parse_schema(params.json_schema, kind), parser.answer_layout(offer))
