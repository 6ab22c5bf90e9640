"""Which of a span's drafts are kept, and how often the device's drafter has been right."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from pelton_engine.core.plan import FAILED, LATE, MAX_DRAFTS

_FIRST_RATE, _FIRST_WEIGHT = 0.8, 1.0  # as if so many drafts had been checked
_MOST_WEIGHT = 200.0  # so that the rates follow a change of traffic
_FADING = 0.998  # a step, so that a drafter that was given up on is tried again


def count_right(drafts: Sequence[int], sampled: Sequence[int]) -> int:
    """The samples after these are the ones that a run with no draft would have drawn."""
    count = 0
    while count < len(drafts) and drafts[count] == sampled[count]:
        count += 1
    return count


def count_kept(right: int, sampled: Sequence[int], end_ids: frozenset[int]) -> int:
    """Of the right drafts: those before an end token, or a row that sampled nothing."""
    for index in range(right):
        if sampled[index] in end_ids or sampled[index + 1] in (FAILED, LATE):
            return index
    return right


class SyntheticAcceptance:
    """For benchmarks on random weights: a step yields so many tokens, as evenly as can be."""

    def __init__(self, tokens_a_step: float) -> None:
        self._drafts_a_step = tokens_a_step - 1
        self._owed = 0.0

    def count_right(self, drafts: Sequence[int], sampled: Sequence[int]) -> int:
        count, self._owed = divmod(self._owed + self._drafts_a_step, 1)
        return min(int(count), len(drafts)) if sampled[0] not in (FAILED, LATE) else 0


class AcceptanceRates:
    """For each depth: how often a draft is right if those before it were."""

    def __init__(self) -> None:
        self._checked = [0.0] * MAX_DRAFTS
        self._right = [0.0] * MAX_DRAFTS

    def record(self, drafts: int, right: int) -> None:
        for depth in range(min(drafts, right + 1)):
            self._checked[depth] += 1
            self._right[depth] += depth < right

    def fade(self) -> None:
        for depth, checked in enumerate(self._checked):
            if checked:
                share = min(_FADING, _MOST_WEIGHT / checked)
                self._checked[depth] *= share
                self._right[depth] *= share

    def chances(self) -> list[float]:
        """That a draft is right up to each of its tokens.

        A depth that is seldom reached is taken to be like the one before it. Hoping for more would
        have a useless drafter tried too often.
        """
        rates = [_FIRST_RATE]
        for right, checked in zip(self._right, self._checked, strict=True):
            rates.append((right + rates[-1] * _FIRST_WEIGHT) / (checked + _FIRST_WEIGHT))
        return list(accumulate(rates[1:], mul))
