"""A reply read and held without a server: the text pipeline, and llguidance on its grammar."""

import itertools
import json
import random

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from pelton.requests import chat_request
from pelton.v1.common_pb2 import FinishReason
from pelton_tokenizer.text.detokenizer import Detokenizer
from pelton_tokenizer.text.prompts import PromptBuilder
from tests.calls import joined
from tests.vocabularies import END_ID


def parts(piece):
    calls = [(call.name, json.loads(call.arguments)) for call in piece.tool_calls]
    return piece.reasoning, piece.text, calls


class Model:
    """A folder's tokenizer and template."""

    def __init__(self, folder):
        self.builder = PromptBuilder(folder)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def spell(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def ask(self, messages="hi", **options):
        return Turn(self, chat_request(messages, {"split_reasoning": True} | options))


class Turn:
    def __init__(self, model, request):
        self._model, self._request = model, request
        prompt = model.builder.build(request)
        self.ids, self._plan = prompt.ids, prompt.reply
        self.prompt = model.builder.vocabulary.decode(self.ids, keep_special=True)
        self.grammar, self.left_out = self._plan.grammar, self._plan.left_out

    def read(self, said, cut=False):
        """`said` is text or IDs. How the tokens are grouped must not matter."""
        ids = self._model.spell(said) if isinstance(said, str) else said
        ids = ids if cut else [*ids, END_ID]
        reason = FinishReason.FINISH_REASON_LENGTH if cut else FinishReason.FINISH_REASON_STOP
        one_by_one, at_once = self._read([[id] for id in ids], reason), self._read([ids], reason)
        assert parts(one_by_one) == parts(at_once)
        return at_once

    def allows(self, said):
        matcher = self._matcher()
        return matcher.consume_tokens(self._model.spell(said)) and matcher.is_accepting()

    def walk(self, seed, start=""):
        """The IDs of a random reply that the grammar allows. It leans towards ending things."""
        matcher, ids, choose = self._matcher(), self._model.spell(start), random.Random(seed)
        assert matcher.consume_tokens(ids)
        size = self._model.tokenizer.get_vocab_size()
        enders = {*self._model.spell('"]},'), *self._model.tokenizer.get_added_tokens_decoder()}
        tag = self._model.spell("\n</parameter>")
        while len(ids) < 2000:
            if choose.random() < 0.1 and matcher.validate_tokens(tag) == len(tag):
                chosen = tag
            else:
                bias = matcher.compute_logit_bias()
                assert not matcher.is_error(), matcher.get_error()
                allowed = [id for id in range(size) if bias[id]]
                chosen = choose.choices(allowed, [20 if id in enders else 1 for id in allowed])
            if chosen == [END_ID]:
                return ids
            matcher.consume_tokens(chosen)
            ids += chosen
        raise AssertionError(f"it never ends: {self._model.tokenizer.decode(ids, False)}")

    def refusal(self):
        """As the engine words it."""
        matcher = self._new_matcher()
        return "lark_grammar cannot be used: " + " ".join(matcher.get_error().split())

    def _new_matcher(self):
        tokenizer = LLTokenizer(self._model.tokenizer.to_str(), eos_token=END_ID)
        return LLMatcher(tokenizer, LLMatcher.grammar_from_lark(self.grammar.lark), log_level=0)

    def _matcher(self):
        matcher = self._new_matcher()
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def _read(self, groups, reason):
        request, new_splitter = self._request, self._plan.new_splitter
        detokenizer = Detokenizer(
            self._model.builder.vocabulary,
            request.stop,
            splitter=new_splitter and new_splitter(),
            single_call=request.chat.single_tool_call,
        )
        pieces = []
        for group, following in itertools.zip_longest(groups, groups[1:]):
            pieces.append(detokenizer.push(group, None if following else reason))
            if pieces[-1].HasField("end"):
                return joined(pieces)
