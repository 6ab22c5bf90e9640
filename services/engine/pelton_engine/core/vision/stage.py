"""Plans the vision tower's share of each step, and keeps the ledger of its cache of features.

An image is encoded when a span is about to reach it, so one that a prefix hit covers never is.
"""

from dataclasses import dataclass

from pelton_engine.core.sequence import Sequence
from pelton_engine.core.step import PlannedStep
from pelton_engine.core.vision.image import Image, images_between
from pelton_engine.core.vision.tower import Encode, FeatureKey, TowerCapacity, TowerWork


@dataclass(slots=True)
class _Features:
    tokens: int
    layers_done: int = 0
    held_through: int = 0  # the last step in which they may not be evicted


class TowerStage:
    """Images are encoded in their sequences' order, but one that is begun is finished first.

    Steps are counted only if they have an image in reach.
    """

    def __init__(self, capacity: TowerCapacity | None) -> None:
        self._capacity = capacity
        self._kept: dict[FeatureKey, _Features] = {}  # least recently used first
        self._wanted: dict[FeatureKey, tuple[Sequence, Image]] = {}  # and not yet finished
        self._step: PlannedStep | None = None
        self._steps = self._budget = 0

    def reach(self, step: PlannedStep, sequence: Sequence, start: int, end: int) -> int:
        """Where a span from `start` ends instead of `end`. It may be empty.

        It stops before an image that the step cannot finish encoding. If an image may not be cut,
        the span stops before it, or takes the whole of it beyond the step's budget.
        """
        for image in images_between(sequence.request.images, start, end):
            first, is_cut = max(start, image.start), end < image.end
            is_uncuttable = is_cut and self._tower.is_mutual
            if is_uncuttable and first > start:
                return first
            if (features := self._encode(step, sequence, image)) is None:
                return first
            features.held_through = self._steps + is_cut
            if is_uncuttable:
                return image.end
        return end

    def lay_out(self, step: PlannedStep) -> TowerWork | None:
        return TowerWork(step.encodes, frozenset(self._kept)) if step.encodes else None

    def abandon(self) -> None:
        """The planned steps may never have run."""
        self._kept.clear()
        self._wanted.clear()

    def release(self, sequence: Sequence) -> None:
        """It has ended. Another sequence that wants one of its images asks for that again."""
        if sequence.request.images:
            self._wanted = {k: v for k, v in self._wanted.items() if v[0] is not sequence}

    @property
    def _tower(self) -> TowerCapacity:
        assert self._capacity, "the checker refuses images for a model with no tower"
        return self._capacity

    def _encode(self, step: PlannedStep, sequence: Sequence, image: Image) -> _Features | None:
        """The image's features, if they are there by the time that the step's spans run."""
        if step is not self._step:
            is_shared = step.tokens > step.prefilled_tokens
            self._budget = self._tower.shared_step_work if is_shared else self._tower.step_work
            self._step, self._steps = step, self._steps + 1
        key = sequence.request.cache_salt, image.key
        while key not in self._kept or self._kept[key].layers_done < self._tower.layers:
            self._wanted.setdefault(key, (sequence, image))
            if not self._advance(step):
                return None
        self._kept[key] = self._kept.pop(key)
        return self._kept[key]

    def _advance(self, step: PlannedStep) -> bool:
        """Works on the next image. Returns whether that is now finished."""
        tower, wanted = self._tower, self._wanted
        key = min(wanted, key=lambda each: (each not in self._kept, wanted[each][0].order))
        image = wanted[key][1]
        # A layer that is larger than the whole budget takes a step alone.
        affordable = max(self._budget // tower.layer_work(image), not step.encodes)
        if affordable < 1 or not (key in self._kept or self._take_room(key, image)):
            return False
        features = self._kept[key]
        layers = range(features.layers_done, min(features.layers_done + affordable, tower.layers))
        step.encodes.append(Encode(key, image, layers))
        self._budget -= len(layers) * tower.layer_work(image)
        features.layers_done, features.held_through = layers.stop, self._steps + 1
        if layers.stop == tower.layers:
            del wanted[key]
        return key not in wanted

    def _take_room(self, key: FeatureKey, image: Image) -> bool:
        tower = self._tower
        # An image that was begun for a sequence that has ended gives way.
        kept = {k: each for k, each in self._kept.items() if each.layers_done == tower.layers}
        tokens = tower.rules.tokens(image)
        excess = tokens + sum(each.tokens for each in kept.values()) - tower.cache_tokens
        for idle in [k for k, each in kept.items() if each.held_through < self._steps]:
            if excess > 0:
                excess -= kept.pop(idle).tokens
        if excess <= 0:
            self._kept = kept | {key: _Features(tokens)}
        return excess <= 0
