"""After each step a drafter writes its KV for the step's rows, and drafts for the next step.

It runs while the host reads the step's tokens back and plans the next one. The host lays its
passes out first. What then runs on the device reads only those words, and so can be replayed.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pelton_engine.core.plan import Admission, StepPlan
from pelton_engine.model.drafters.blocks import Block
from pelton_engine.model.drafters.chains import AssistantChain, Chain
from pelton_engine.model.layers.stream import Stream
from pelton_engine.model.step import FULL, WINDOWS, Selection
from pelton_engine.runtime.cache.store import Rows
from pelton_engine.runtime.sampling.sampler import Sampler
from pelton_engine.runtime.speculative.backlog import Backlog
from pelton_engine.runtime.speculative.passes import Pass, Passes, Proposing, StepLayout
from pelton_engine.runtime.speculative.recordings import Recordings
from pelton_kernels.types import Ints

Run = Callable[[], object]


class Drafter:
    """As it stands, there is none."""

    def admit(self, admission: Admission) -> None:
        pass

    def follow(self, plan: StepPlan, rows: Rows, sampled: Ints) -> None:
        """The step has been launched. `sampled` are those of its rows."""

    def drop_graphs(self) -> None:
        """The cache is about to move."""


class DrafterParts(NamedTuple):
    hidden: Tensor  # the target's hidden states of the step's rows, side by side
    passes: Passes
    sampler: Sampler
    recordings: Recordings


class _DeviceDrafter(Drafter):
    def __init__(self, parts: DrafterParts) -> None:
        self._hidden, self._passes, self._sampler, self._recordings = parts
        self._pending = parts.sampler.pending
        self._backlog: Backlog | None = None

    def follow(self, plan: StepPlan, rows: Rows, sampled: Ints) -> None:
        if self._backlog and self._backlog.takes(plan, rows, sampled):
            return
        proposing, count = Proposing.of(plan, rows, sampled), plan.proposals.drafts
        layout = StepLayout(self._passes, rows, proposing, self._pending)
        if not (run := self._lay_out(layout, sampled, count)):
            return

        def work(arrays: list[Tensor]) -> None:
            layout.settle(arrays)
            run()

        # A longer step hides the launches, and its graph would need more memory than the step's.
        is_short = len(rows.tokens) <= len(self._pending.sampled)
        shape = (count, layout.shape) if is_short else None
        self._recordings.run(work, layout.inputs.arrays(), shape)
        if count:
            self._pending.hold_drafts(proposing.slots, count)

    def drop_graphs(self) -> None:
        self._recordings.clear()

    @abstractmethod
    def _lay_out(self, layout: StepLayout, sampled: Ints, count: int) -> Run | None: ...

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

    def _lay_out(self, layout: StepLayout, sampled: Ints, count: int) -> Run:
        rows, proposing, chain = layout.rows, layout.proposing, self._chain
        every_row = layout.every_row(self._next_tokens(rows, sampled), self._attends_for_every_row)
        earlier = self._lay_out_backlog(layout)

        def write_cache() -> Stream:
            for (hidden, tokens), laid_out in earlier:
                step = layout.bind(laid_out)._replace(tokens=tokens.clamp(min=0))
                chain.write_cache(chain.features(hidden), step)
            features = chain.features(self._hidden[: len(rows.tokens)])
            return chain.write_cache(features, layout.bind(every_row))

        if not count:
            return write_cache
        sequences = proposing.indices
        # Each pass takes the drafts of the one before. The first goes on from `every_row`.
        before = np.arange(-1, count - 1, dtype=np.int32)[:, None] * len(sequences) + sequences
        tokens = ~(self._pending.drafts_at + before)
        passes = layout.drafts(tokens, sequences, proposing.ends + count - 1, {})
        last_rows = layout.inputs.add_moving(proposing.last_rows, sequences)
        settings = self._lay_out_settings(layout, count)

        def draft() -> None:
            steps = [layout.bind(laid_out) for laid_out in passes]
            stream = write_cache().select(Selection(layout.words[last_rows], steps[0].groups))
            for depth, step in enumerate(steps):
                features, logits = chain.finish(stream, step)
                self._sample(logits, layout.bind_settings(settings), depth * len(sequences))
                if depth + 1 < count:
                    stream = chain.write_cache(features, steps[depth + 1])

        return draft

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

    def _lay_out(self, layout: StepLayout, sampled: Ints, count: int) -> Run | None:
        if not count:
            return None
        proposing, each, chain = layout.proposing, layout.proposing.indices, self._chain
        # It stands at the sampled token, whose KV the target has not written yet.
        last_keys = dict.fromkeys((FULL, WINDOWS), proposing.ends)
        [laid_out] = layout.drafts(each[None], each, proposing.ends + 1, last_keys)
        last_logits = layout.inputs.add_moving(proposing.last_logits, each)
        anchors = layout.inputs.add_moving(proposing.last_samples, each)
        settings = self._lay_out_settings(layout, count)

        def draft() -> None:
            step, tokens = layout.bind(laid_out), self._pending.sampled[layout.words[anchors]]
            features = chain.features(self._hidden[layout.words[last_logits]])
            for depth in range(count):
                step = step._replace(tokens=tokens.clamp(min=0))
                features, logits = chain.forward(features, step)
                tokens = self._sample(logits, layout.bind_settings(settings), depth * len(each))

        return draft


class BlockDrafter(_DeviceDrafter):
    def __init__(self, parts: DrafterParts, block: Block) -> None:
        super().__init__(parts)
        self._block, self._backlog = block, Backlog([self._hidden], self._passes.store)

    def _lay_out(self, layout: StepLayout, sampled: Ints, count: int) -> Run:
        rows, proposing, block = layout.rows, layout.proposing, self._block
        every_row = layout.every_row(rows.tokens, attends=False)
        unwritten = [
            *self._lay_out_backlog(layout),
            ([self._hidden[: len(rows.tokens)]], every_row),
        ]

        def write_cache() -> None:
            for [hidden], laid_out in unwritten:
                block.write_cache(hidden, layout.bind(laid_out))

        if not count:
            return write_cache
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

        def draft() -> None:
            write_cache()
            step, previous = layout.bind(laid_out), self._pending.sampled[layout.words[anchors]]
            step.tokens[::size] = previous.clamp_(min=0)
            self._sample_block(*block.forward(step, size), layout.bind_settings(settings), previous)

        return draft

    def _sample_block(
        self, features: Tensor, logits: Tensor, settings: Tensor, previous: Tensor
    ) -> None:
        if not (selector := self._block.selector):
            self._sample(logits, settings, 0)
            return
        prepared, sequences = selector.prepare(features, logits), len(previous)
        for first in range(0, len(logits), sequences):
            own = [tensor[first : first + sequences] for tensor in prepared]
            previous = self._sample(selector.rescored(own, previous), settings, first)

    def _last_keys(self, block_ends: Ints) -> Mapping[str, Ints]:
        method = self._block.method
        causal = {FULL: method.full_is_causal, WINDOWS: method.window_is_causal}
        return {group: block_ends for group, is_causal in causal.items() if not is_causal}
