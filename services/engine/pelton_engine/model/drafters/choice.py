"""Chooses the drafter that runs on the device, if any, from a checkpoint's small files."""

import math
from pathlib import Path
from typing import NamedTuple

from pelton_common.checkpoint import find_checkpoint
from pelton_common.errors import StartupError
from pelton_engine.core.plan import MAX_DRAFTS
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.drafters import mtp, read_drafter
from pelton_engine.model.drafters.spec import Assistant, DrafterSpec
from pelton_engine.model.spec import Attention, ModelSpec
from pelton_engine.options import EngineOptions


class Choice(NamedTuple):
    drafter: DrafterSpec | None = None
    model: str | None = None  # that holds its weights, unless the target does
    is_default: bool = False  # so that the target starts without it, if it cannot be used
    notes: tuple[str, ...] = ()

    def layers(self, target: ModelSpec) -> dict[int, Attention]:
        """Those that keep KV, numbered after the target's."""
        attentions = self.drafter.model.attentions if self.drafter else {}
        first = len(target.layers)
        return {first + index: each for index, each in attentions.items() if each.kv_of is None}

    def weight_bytes(self, options: EngineOptions) -> int:
        """About. Its matrices take a byte for each value, unless they are float32."""
        if not self.drafter:
            return 0
        table, model = self.drafter.table, self.drafter.model
        values = sum(math.prod(piece.shape) for row in table.values() for piece in row.pieces)
        if "head" not in table:  # a copy of the target's
            values += model.vocab_size * model.hidden_size
        elif model.tied_embeddings:
            values -= model.vocab_size * model.hidden_size
        return values * (4 if options.dtype == "float32" else 1)

    def describe(self, options: EngineOptions) -> list[str]:
        """For the start-up lines."""
        if not self.drafter:
            return list(self.notes)
        megabytes = self.weight_bytes(options) / 1e6
        line = f"drafts come from {self.drafter.name}, whose weights take about {megabytes:,.0f} MB"
        return [*self.notes, line]


def choose_drafter(options: EngineOptions, folder: Path, target: ModelSpec) -> Choice:
    """With none, drafts still come from n-grams, unless speculation is off."""
    _check_counts(options)
    if options.speculate in ("off", "ngram"):
        return Choice()
    if options.speculate is None:
        return _own_head(folder, target)
    if options.speculate == "mtp":
        if not target.mtp:
            raise StartupError(f"--speculate mtp: {options.model} has no MTP head; use ngram")
        return Choice(mtp.describe(target, target.mtp))
    drafter = read_drafter(find_checkpoint(options.speculate), target)
    if drafter.model.recurrent_mixers:
        note = f"{options.speculate} is not used, since a model with recurrent layers cannot draft"
        return _own_head(folder, target)._replace(notes=(note,))
    if isinstance(drafter.method, Assistant) and options.tensor_parallel > 1:
        raise StartupError(
            "an assistant reads all of the model's KV, which --tensor-parallel splits; use ngram"
        )
    return Choice(drafter, options.speculate)


def _own_head(folder: Path, target: ModelSpec) -> Choice:
    config = Settings.read(folder / "config.json")
    config = config.with_values(**config.section("text_config").values)
    # Qwen3-Next's config does not mention its head, and Nemotron has one only if its config does.
    is_usual = config.get("model_type") in ("qwen3_next", "nemotron_h")
    is_declared = config.get("mtp_num_hidden_layers", is_usual)
    if target.mtp and is_declared:
        return Choice(mtp.describe(target, target.mtp), is_default=True)
    return Choice()


def _check_counts(options: EngineOptions) -> None:
    count, tokens = options.draft_tokens, options.synthetic_acceptance
    if count is not None and not 1 <= count <= MAX_DRAFTS:
        raise StartupError(f"--draft-tokens is {count}, but must be from 1 to {MAX_DRAFTS}")
    if options.speculate == "off" and (count or tokens):
        raise StartupError("--speculate off leaves no drafts to count; drop it, or the other flag")
    if tokens is None:
        return
    if not options.random_weights:
        raise StartupError(
            "--synthetic-acceptance keeps wrong drafts, so it needs --random-weights"
        )
    if count is None or not 1 <= tokens <= count + 1:
        raise StartupError(
            f"--synthetic-acceptance {tokens:g} must be at least 1, and needs --draft-tokens "
            f"{max(1, math.ceil(tokens - 1))} or more"
        )
