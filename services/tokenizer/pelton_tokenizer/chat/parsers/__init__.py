"""How each family writes reasoning and calls: its markers, its parser and its grammar."""

from pelton_tokenizer.chat.parsers.base import Form, Sample
from pelton_tokenizer.chat.parsers.gemma import Gemma
from pelton_tokenizer.chat.parsers.harmony import Harmony
from pelton_tokenizer.chat.parsers.hermes import Hermes
from pelton_tokenizer.chat.parsers.llama import Llama
from pelton_tokenizer.chat.parsers.mistral import Mistral
from pelton_tokenizer.chat.parsers.qwen_xml import QwenXml

FORMS: tuple[type[Form], ...] = (Hermes, QwenXml, Llama, Mistral, Gemma, Harmony)


def recognise(sample: Sample) -> Form:
    return next((form for form in FORMS if form.is_in(sample)), Form)(sample)
