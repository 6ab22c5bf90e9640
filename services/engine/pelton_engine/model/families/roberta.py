"""RoBERTa and XLM-RoBERTa: BERT, whose positions count on from that of its padding token."""

from dataclasses import replace

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.encoder.text_spec import TextEncoderSpec
from pelton_engine.model.families import bert


def describe(config: Settings, scores: bool) -> TextEncoderSpec:
    spec = bert.describe(config, scores, "roberta.", ("classifier.dense", "classifier.out_proj"))
    padding_id = int(config.number("pad_token_id", 1))
    if not 0 <= padding_id < spec.stored_positions - 1:
        raise config.error(f"pad_token_id {padding_id} leaves no positions for a text")
    return replace(spec, padding_id=padding_id)
