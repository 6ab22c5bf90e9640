"""Repetition, presence and frequency penalties, from token histories kept on the device."""

import numpy as np
import torch
from torch import Tensor

from pelton_engine.core.plan import Admission, Span
from pelton_engine.runtime.transfer import overwrite, upload
from pelton_kernels.types import Ints

_TOKENS_AT_ONCE = 2**20  # of the histories, so that long ones take no more memory than short ones


class Penalties:
    """Only the logits of tokens in a history are touched, so the cost follows its length."""

    def __init__(self, slots: int, max_context: int, device: torch.device) -> None:
        self.wanted = np.zeros(slots, np.bool_)
        self._strengths = np.zeros((slots, 3), np.float32)
        self._prompt_lengths = np.zeros(slots, np.int32)
        self._histories = torch.empty(slots, max_context, dtype=torch.int32, device=device)

    def admit(self, admission: Admission) -> None:
        slot, request, sampling = admission.slot, admission.request, admission.request.sampling
        self.wanted[slot] = sampling.has_penalties
        if sampling.has_penalties:
            self._strengths[slot] = (
                sampling.repetition_penalty,
                sampling.presence_penalty,
                sampling.frequency_penalty,
            )
            self._prompt_lengths[slot] = len(request.prompt_ids)
            parts = [
                np.asarray(ids, np.int32) for ids in (request.prompt_ids, admission.output_ids)
            ]
            overwrite(self._histories[slot], parts)

    def drafted_token(self, span: Span) -> None:
        """`record` then writes the samples over them, which is the same where they were right."""
        if self.wanted[span.slot]:
            drafted_tokens = np.asarray(span.tokens[1:], np.int32)
            overwrite(self._histories[span.slot, span.start + 1 :], [drafted_tokens])

    def apply(self, logits: Tensor, slots: Ints, positions: Ints) -> None:
        """`logits` is float32, with a row for the token at each of `positions`."""
        rows = np.flatnonzero(self.wanted[slots]).astype(np.int32)
        at_once = max(1, _TOKENS_AT_ONCE // int(positions.max()))
        for first in range(0, len(rows), at_once):
            part = rows[first : first + at_once]
            self._apply(logits, part, slots[part], positions[part])

    def _apply(self, logits: Tensor, rows: Ints, slots: Ints, positions: Ints) -> None:
        columns = np.stack([rows, slots, self._prompt_lengths[slots], positions])
        indices, words = upload([columns, self._strengths[slots].view(np.int32)], logits.device)
        row, slot, prompt_length, length = indices.long()[:, :, None]
        repetition, presence, frequency = words.view(torch.float32).T[:, :, None]

        # A shorter history is padded with its first token. Equal tokens get equal values, so the
        # order in which they are written back does not matter.
        places = torch.arange(int(positions.max()), device=logits.device)
        places = places * (places < length)
        tokens = self._histories[slot, places].long()
        counts = torch.zeros(len(rows), logits.shape[1], dtype=torch.int32, device=logits.device)
        counts = counts.scatter_add_(1, tokens, (places >= prompt_length).int()).gather(1, tokens)
        values = logits[row, tokens]
        values = torch.where(values > 0, values / repetition, values * repetition)
        logits[row, tokens] = values - frequency * counts - presence * (counts > 0)

    def record(self, chosen: Tensor, slots: Ints, positions: Ints) -> None:
        if self.wanted[slots].any():
            slot, position = upload([slots, positions], chosen.device)
            self._histories[slot, position] = chosen.clamp(min=0)
