"""Turns texts, and pairs of them, into token IDs as sentence-transformers does."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import starmap, takewhile
from typing import NamedTuple

from tokenizers.normalizers import Lowercase

from pelton.v1.retrieval_pb2 import EmbedRequest, RerankRequest, RetrievalOptions
from pelton_common.errors import CheckpointError, RequestError
from pelton_common.retrieval import RERANK, Retrieval
from pelton_tokenizer.chat.template import ChatTemplate
from pelton_tokenizer.limits import MAX_TOKENIZED
from pelton_tokenizer.text.vocabulary import Vocabulary

_BATCH_CHARS = 1 << 16
_CHARS_PER_TOKEN = 16  # more than ordinary text has
_TOKENS_PER_CUT = 128  # more than cutting a word in two can add


class Input(NamedTuple):
    ids: list[int]
    second_start: int  # the position from which its tokens are of the second type


class Limit(NamedTuple):
    tokens: int
    truncates: bool
    name: Callable[[int], str]  # of the input with an index

    def check(self, index: int, tokens: int, is_whole: bool = True) -> None:
        if not tokens:
            raise RequestError(f"{self.name(index)} has no tokens, but needs at least one")
        if tokens > self.tokens and not self.truncates:
            raise RequestError(
                f"{self.name(index)} has {'' if is_whole else 'more than '}{tokens} tokens, but "
                f"the model takes at most {self.tokens}: shorten it, or set truncate"
            )

    def room_beside(self, fixed: int) -> int:
        if self.tokens <= fixed:
            raise RequestError(
                f"a limit of {self.tokens} tokens leaves no room beside the model's own {fixed}"
            )
        return self.tokens - fixed


class InputBuilder:
    def __init__(
        self, retrieval: Retrieval, vocabulary: Vocabulary, template: ChatTemplate | None
    ) -> None:
        self.retrieval, self._vocabulary = retrieval, vocabulary
        self._template = template if retrieval.uses_template else None
        self._wrapping = vocabulary.wrapping(pair=retrieval.task == RERANK)
        if retrieval.uses_template:
            self._check_template()

    def of_texts(self, request: EmbedRequest, context: int) -> Iterator[Input]:
        limit = _limit(request.options, context, lambda i: f"input {request.first_index + i}")
        if request.token_ids:
            return _of_ids((each.ids[:] for each in request.token_ids), limit)
        prompt = self._prompt(request.options)
        if self._template:
            return self._of_chats(prompt, ({"user": text} for text in request.texts), limit)
        return self._of_singles((prompt + text for text in request.texts), limit)

    def of_pairs(self, request: RerankRequest, context: int) -> Iterator[Input]:
        limit = _limit(request.options, context, "document {}, with its query,".format)
        prompt, queries = self._prompt(request.options), list(request.queries)
        documents: Iterable[str] = request.documents
        if request.max_document_tokens:
            most = Limit(min(request.max_document_tokens, context), True, limit.name)
            documents = starmap(partial(self._cut, most), enumerate(documents))
        if self._template:
            pairs = zip(queries * (len(request.documents) // len(queries)), documents, strict=True)
            return self._of_chats(prompt, ({"query": q, "document": d} for q, d in pairs), limit)
        return self._of_pairs([prompt + query for query in queries], documents, limit)

    def unpooled_tokens(self, request: EmbedRequest) -> int:
        """That begin each text, and that the model leaves out of its mean."""
        prompt = "" if request.token_ids else self._prompt(request.options)
        if self.retrieval.pools_prompt or self._template or not prompt:
            return 0
        return len(self._wrapping.before) + len(self._encode([prompt])[0])

    def _prompt(self, options: RetrievalOptions) -> str:
        prompts = self.retrieval.prompts
        if options.HasField("prompt"):
            if len(options.prompt) > _BATCH_CHARS:
                raise RequestError(f"the prompt is longer than the limit of {_BATCH_CHARS}")
            return options.prompt
        if options.prompt_name and options.prompt_name not in prompts:
            known = ", ".join(map(repr, prompts)) or "none"
            raise RequestError(f"prompt_name is {options.prompt_name!r:.80}; the model has {known}")
        return prompts.get(options.prompt_name, self.retrieval.default_prompt)

    def _of_singles(self, texts: Iterable[str], limit: Limit) -> Iterator[Input]:
        before, _, after, _ = self._wrapping
        room = limit.room_beside(len(before) + len(after))
        for index, (ids, is_whole) in enumerate(self._encoded(texts, limit)):
            length = len(before) + len(ids) + len(after)
            limit.check(index, length, is_whole)
            yield Input(before + ids[:room] + after, length)

    def _of_pairs(
        self, queries: Sequence[str], documents: Iterable[str], limit: Limit
    ) -> Iterator[Input]:
        """The longer of the two is cut first, and neither to less than half of the room."""
        before, between, after, has_types = self._wrapping
        room = limit.room_beside(fixed := len(before) + len(between) + len(after))
        encoded_queries, query = self._encoded(queries, limit), ([0], True)
        for index, (second, is_whole) in enumerate(self._encoded(documents, limit)):
            first, is_whole_query = query = next(encoded_queries, query)
            limit.check(index, fixed + len(first) + len(second), is_whole and is_whole_query)
            shorter = min(len(first), len(second), room // 2)
            kept = shorter if len(first) <= len(second) else room - shorter
            opening = before + first[:kept] + between
            ids = opening + second[: room - kept] + after
            yield Input(ids, len(opening if has_types else ids))

    def _of_chats(
        self, prompt: str, chats: Iterable[dict[str, str]], limit: Limit
    ) -> Iterator[Input]:
        """What the template writes after the last message is never cut, since it is what pools."""
        one, other = self._encode([self._probe(prompt, last) for last in "a1"])
        alike = takewhile(lambda ids: ids[0] == ids[1], zip(one[::-1], other[::-1], strict=False))
        ending = [id for id, _ in alike][::-1]
        room = limit.room_beside(len(ending))
        for index, chat in enumerate(chats):
            clipped = {role: self._clipped(index, text, limit) for role, text in chat.items()}
            [ids] = self._encode([self._render(prompt, clipped)])
            limit.check(index, len(ids), clipped == chat)
            yield Input(ids if len(ids) <= limit.tokens else ids[:room] + ending, len(ids))

    def _render(self, prompt: str, chat: dict[str, str]) -> str:
        assert self._template
        messages = [
            {"role": role, "content": self._vocabulary.as_plain_text(text)}
            for role, text in (({"system": prompt} if prompt else {}) | chat).items()
        ]
        return self._template.render(messages, [], {}, self.retrieval.adds_generation_prompt)

    def _probe(self, prompt: str, last: str, query: str = "a") -> str:
        is_pair = self.retrieval.task == RERANK
        return self._render(
            prompt, {"query": query, "document": last} if is_pair else {"user": last}
        )

    def _check_template(self) -> None:
        """One that is meant for chats would drop these roles, and every score would be the same."""
        wanted = ["last text", "first text"] if self.retrieval.task == RERANK else ["last text"]
        try:
            rendered = self._probe("", *wanted) if self._template else ""
        except RequestError:
            rendered = ""
        if not all(text in rendered for text in wanted):
            raise CheckpointError(
                "the model takes its inputs through a chat template, but has none that shows them "
                "(a reranker's have the roles query and document): give --chat-template FILE"
            )

    def _encoded(self, texts: Iterable[str], limit: Limit) -> Iterator[tuple[list[int], bool]]:
        """With whether they are all of the text's."""
        batch, whole, chars = [], [], 0
        for index, text in enumerate(texts):
            batch.append(self._clipped(index, text, limit))
            whole.append(len(batch[-1]) == len(text))
            if (chars := chars + len(batch[-1])) > _BATCH_CHARS:
                yield from zip(self._encode(batch), whole, strict=True)
                batch, whole, chars = [], [], 0
        yield from zip(self._encode(batch), whole, strict=True)

    def _clipped(self, index: int, text: str, limit: Limit) -> str:
        """Encoding takes some 250 bytes a token, so most of a text that is far too long is not."""
        wanted = limit.tokens + _TOKENS_PER_CUT
        chars = _CHARS_PER_TOKEN * wanted if limit.truncates else MAX_TOKENIZED
        while len(text) > chars and len(self._encode([text[:chars]])[0]) < wanted:
            if chars >= MAX_TOKENIZED:
                raise RequestError(
                    f"{limit.name(index)} has over {chars} characters, with hardly a token"
                )
            chars *= 4
        return text[:chars]

    def _cut(self, limit: Limit, index: int, text: str) -> str:
        text = self._clipped(index, text, limit)
        starts = self._vocabulary.offsets(text, add_start=False)
        return text[: starts[limit.tokens]] if len(starts) > limit.tokens else text

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self.retrieval.lowercases:
            texts = list(map(Lowercase().normalize_str, texts))
        return self._vocabulary.encode_each(texts)


def _limit(options: RetrievalOptions, context: int, name: Callable[[int], str]) -> Limit:
    if options.max_tokens > context:
        raise RequestError(
            f"the request truncates to {options.max_tokens} tokens, but the model takes {context}"
        )
    return Limit(options.max_tokens or context, options.truncate or options.max_tokens > 0, name)


def _of_ids(texts: Iterable[list[int]], limit: Limit) -> Iterator[Input]:
    """The last token stays, since it is as a rule the model's end token."""
    for index, ids in enumerate(texts):
        limit.check(index, len(ids))
        del ids[limit.tokens - 1 : -1]
        yield Input(ids, len(ids))
