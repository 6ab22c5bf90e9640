"""Takes a recurrence through a step's work, one span and one position at a time."""

from typing import Protocol

import torch
from torch import Tensor

from pelton_kernels.recurrence import RECENT_ROWS, States, StateWork


class Rule(Protocol):
    def update(self, matrices: Tensor, window: Tensor, rates: Tensor) -> Tensor:
        """What a position does to a state. `window` is the convolution's inputs, [taps, any]."""

    def applied(self, matrices: Tensor, update: Tensor) -> Tensor:
        """`update` may have been cut or filled to the width that a slot keeps."""

    def read(self, matrices: Tensor, update: Tensor) -> Tensor:
        """A position's result, once it is applied."""


def scan(
    rule: Rule, inputs: Tensor, rates: Tensor, states: States, work: StateWork, out: Tensor
) -> Tensor:
    for first, length, start, base, slot, source, *saved in work.spans.tolist():
        if not length:
            break
        state = _State(rule, states, source, base, work.saves[slice(*saved)].tolist())
        recent_inputs, recent_updates = states.recent_inputs[slot], states.recent_updates[slot]
        for position in range(base, start):
            place = position % RECENT_ROWS
            state.apply(recent_inputs[place], recent_updates[place])
        for position, row in enumerate(range(first, first + length), start):
            window = torch.cat([state.history, inputs[row, None]]).float()
            update, place = rule.update(state.matrices, window, rates[row]), position % RECENT_ROWS
            recent_inputs[place] = inputs[row]
            recent_updates[place, : len(update)] = update[: recent_updates.shape[1]]
            state.apply(inputs[row], update)
            out[row] = rule.read(state.matrices, update)
    return out


class _State:
    def __init__(
        self, rule: Rule, states: States, source: int, base: int, saves: list[list[int]]
    ) -> None:
        self._rule, self._states, self._position, self._saves = rule, states, base, saves
        self.matrices, self.history = (
            kept[source].clone() if source >= 0 else torch.zeros_like(kept[0])
            for kept in (states.matrices, states.history)
        )
        self._save()

    def apply(self, inputs: Tensor, update: Tensor) -> None:
        self.matrices = self._rule.applied(self.matrices, update)
        self.history = torch.cat([self.history, inputs[None]])[1:]
        self._position += 1
        self._save()

    def _save(self) -> None:
        for position, state in self._saves:
            if position == self._position:
                self._states.matrices[state] = self.matrices
                self._states.history[state] = self.history
