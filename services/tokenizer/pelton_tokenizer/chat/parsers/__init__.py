"""How each family writes reasoning and calls: its markers, its parser and its grammar."""

from pelton_tokenizer.chat.parsers.base import ReplyParser, Sample
from pelton_tokenizer.chat.parsers.gemma import Gemma
from pelton_tokenizer.chat.parsers.harmony import Harmony
from pelton_tokenizer.chat.parsers.hermes import Hermes
from pelton_tokenizer.chat.parsers.llama import Llama
from pelton_tokenizer.chat.parsers.mistral import Mistral
from pelton_tokenizer.chat.parsers.qwen_xml import QwenXml

PARSERS: tuple[type[ReplyParser], ...] = (Hermes, QwenXml, Llama, Mistral, Gemma, Harmony)


def recognise(sample: Sample) -> ReplyParser:
    return next((parser for parser in PARSERS if parser.is_in(sample)), ReplyParser)(sample)
