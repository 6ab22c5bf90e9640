"""After each step a drafter writes its KV for the step's rows, and drafts for the next step.

It runs eagerly, while the host reads the step's tokens back and plans the next one.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pelton_engine.core.plan import Admission, StepPlan
from pelton_engine.model.drafters.blocks import Block
from pelton_engine.model.drafters.chains import AssistantChain, Chain
from pelton_engine.model.step import FULL, WINDOWS, Selection
from pelton_engine.runtime.cache.store import Rows
from pelton_engine.runtime.sampling.sampler import Sampler
from pelton_engine.runtime.speculative.backlog import Backlog
from pelton_engine.runtime.speculative.passes import Pass, Passes, Proposing, StepLayout
from pelton_kernels.types import Ints


class Drafter:
    """As it stands, there is none."""

    def admit(self, admission: Admission) -> None:
        pass

    def follow(self, plan: StepPlan, rows: Rows, sampled: Ints) -> None:
        """The step has been launched. `sampled` are those of its rows."""


class DrafterParts(NamedTuple):
    hidden: Tensor  # the target's hidden states of the step's rows, side by side
    passes: Passes
    sampler: Sampler


class _DeviceDrafter(Drafter):
    def __init__(self, parts: DrafterParts) -> None:
        self._hidden, self._passes, self._sampler = parts
        self._pending = parts.sampler.pending
        self._backlog: Backlog | None = None

    def follow(self, plan: StepPlan, rows: Rows, sampled: Ints) -> None:
        if self._backlog and self._backlog.takes(plan, rows, sampled):
            return
        proposing = Proposing.of(plan, rows, sampled)
        layout = StepLayout(self._passes, rows, proposing, self._pending)
        self._run(layout, sampled, plan.proposals.drafts)
        if plan.proposals.drafts:
            self._pending.hold_drafts(proposing.slots, plan.proposals.drafts)

    @abstractmethod
    def _run(self, layout: StepLayout, sampled: Ints, count: int) -> None: ...

    def _lay_out_backlog(self, layout: StepLayout) -> list[tuple[list[Tensor], Pass]]:
        """Write these first, since the step's own rows may replace some."""
        earlier = self._backlog and self._backlog.give(layout.rows)
        return [(earlier[0], layout.earlier_rows(earlier[1]))] if earlier else []

    def _lay_out_settings(self, layout: StepLayout, count: int) -> slice:
        """A draft has the noise that the target will have at its position."""
        proposing = layout.proposing
        positions = (proposing.ends + np.arange(1, count + 1, dtype=np.int32)[:, None]).ravel()
        return layout.settings(
            self._sampler.draft_settings(np.tile(proposing.slots, count), positions)
        )

    def _sample(self, logits: Tensor, settings: Tensor, first: int) -> Tensor:
        rows = slice(first, first + len(logits))
        self._sampler.sample_drafts(logits, settings[rows], self._pending.drafts[rows])
        return self._pending.drafts[rows]


class ChainDrafter(_DeviceDrafter):
    def __init__(self, parts: DrafterParts, chain: Chain, layers: int) -> None:
        super().__init__(parts)
        self._chain = chain
        self._attends_for_every_row = layers > 1
        self._admissions: dict[int, Admission] = {}
        if not self._attends_for_every_row:
            self._backlog = Backlog([self._hidden, self._pending.sampled], self._passes.store)

    def admit(self, admission: Admission) -> None:
        self._admissions[admission.slot] = admission

    def _run(self, layout: StepLayout, sampled: Ints, count: int) -> None:
        rows, proposing, chain = layout.rows, layout.proposing, self._chain
        every_row = layout.every_row(self._next_tokens(rows, sampled), self._attends_for_every_row)
        hidden = self._hidden[: len(rows.tokens)]
        if not count:
            self._upload_and_catch_up(layout)
            chain.write_cache(chain.features(hidden), layout.bind(every_row))
            return
        sequences = proposing.indices
        # Each pass takes the drafts of the one before. The first goes on from `every_row`.
        before = np.arange(-1, count - 1, dtype=np.int32)[:, None] * len(sequences) + sequences
        tokens = ~(self._pending.drafts_at + before)
        passes = layout.drafts(tokens, sequences, proposing.ends + count - 1, {})
        last_rows = layout.inputs.add_moving(proposing.last_rows, sequences)
        settings = self._lay_out_settings(layout, count)
        self._upload_and_catch_up(layout)

        features = chain.features(hidden)
        stream = chain.write_cache(features, layout.bind(every_row))
        for depth, laid_out in enumerate(passes):
            step = layout.bind(laid_out)
            if depth:
                stream = chain.write_cache(features, step)
            else:
                stream = stream.select(Selection(layout.words[last_rows], step.groups))
            features, logits = chain.finish(stream, step)
            self._sample(logits, layout.bind_settings(settings), depth * len(sequences))

    def _upload_and_catch_up(self, layout: StepLayout) -> None:
        earlier = self._lay_out_backlog(layout)
        layout.upload()
        for (hidden, tokens), laid_out in earlier:
            step = layout.bind(laid_out)._replace(tokens=tokens.clamp(min=0))
            self._chain.write_cache(self._chain.features(hidden), step)

    def _next_tokens(self, rows: Rows, sampled: Ints) -> Ints:
        """The token after each row: its sample, or the one that the request came with."""
        tokens = np.roll(rows.tokens, -1)
        is_known = np.ones(len(tokens), np.bool_)
        is_known[sampled] = False
        last_rows = rows.spans.lengths.cumsum() - 1
        for row in last_rows[is_known[last_rows]]:
            admission = self._admissions[rows.slots[row]]
            prompt, position = admission.request.prompt_ids, rows.positions[row] + 1
            is_output = position >= len(prompt)
            tokens[row] = (
                admission.output_ids[position - len(prompt)] if is_output else prompt[position]
            )
        tokens[sampled] = ~(self._pending.sampled_at + np.arange(len(sampled)))
        return tokens


class AssistantDrafter(_DeviceDrafter):
    def __init__(self, parts: DrafterParts, chain: AssistantChain) -> None:
        super().__init__(parts)
        self._chain = chain

    def _run(self, layout: StepLayout, sampled: Ints, count: int) -> None:
        if not count:
            return
        proposing, each = layout.proposing, layout.proposing.indices
        # It stands at the sampled token, whose KV the target has not written yet.
        last_keys = dict.fromkeys((FULL, WINDOWS), proposing.ends)
        [laid_out] = layout.drafts(each[None], each, proposing.ends + 1, last_keys)
        last_logits = layout.inputs.add_moving(proposing.last_logits, each)
        anchors = layout.inputs.add_moving(proposing.last_samples, each)
        settings = self._lay_out_settings(layout, count)
        layout.upload()

        step, tokens = layout.bind(laid_out), self._pending.sampled[layout.words[anchors]]
        features = self._chain.features(self._hidden[layout.words[last_logits]])
        for depth in range(count):
            features, logits = self._chain.forward(
                features, step._replace(tokens=tokens.clamp(min=0))
            )
            tokens = self._sample(logits, layout.bind_settings(settings), depth * len(each))


class BlockDrafter(_DeviceDrafter):
    def __init__(self, parts: DrafterParts, block: Block) -> None:
        super().__init__(parts)
        self._block, self._backlog = block, Backlog([self._hidden], self._passes.store)

    def _run(self, layout: StepLayout, sampled: Ints, count: int) -> None:
        rows, proposing, block = layout.rows, layout.proposing, self._block
        every_row = layout.every_row(rows.tokens, attends=False)
        unwritten = [
            *self._lay_out_backlog(layout),
            ([self._hidden[: len(rows.tokens)]], every_row),
        ]
        if not count:
            self._write_cache(layout, unwritten)
            return
        size, each = count + block.method.first_row, proposing.indices
        sequences = each.repeat(size)
        positions = proposing.ends[sequences] + np.tile(
            np.arange(1, size + 1, dtype=np.int32), len(each)
        )
        masks = np.full_like(sequences, block.method.mask_token)
        last_keys = self._last_keys(proposing.ends[sequences] + size)
        [laid_out] = layout.drafts(masks[None], sequences, positions, last_keys)
        anchors = layout.inputs.add_moving(proposing.last_samples, each)
        settings = self._lay_out_settings(layout, count)

        self._write_cache(layout, unwritten)
        step, previous = layout.bind(laid_out), self._pending.sampled[layout.words[anchors]]
        step.tokens[::size] = previous.clamp_(min=0)
        features, logits = block.forward(step, size)
        if not block.selector:
            self._sample(logits, layout.bind_settings(settings), 0)
            return
        prepared = block.selector.prepare(features, logits)
        for first in range(0, len(logits), len(each)):
            own = [tensor[first : first + len(each)] for tensor in prepared]
            rescored = block.selector.rescored(own, previous)
            previous = self._sample(rescored, layout.bind_settings(settings), first)

    def _write_cache(self, layout: StepLayout, unwritten: list[tuple[list[Tensor], Pass]]) -> None:
        layout.upload()
        for [hidden], laid_out in unwritten:
            self._block.write_cache(hidden, layout.bind(laid_out))

    def _last_keys(self, block_ends: Ints) -> Mapping[str, Ints]:
        method = self._block.method
        causal = {FULL: method.full_is_causal, WINDOWS: method.window_is_causal}
        return {group: block_ends for group, is_causal in causal.items() if not is_causal}
