"""Runs the tower as the plans say, and keeps its results on the device."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from pelton_engine.core.vision.tower import Encode, FeatureKey, TowerWork
from pelton_engine.model.vision.tower import Encoding, Tower


class FeatureCache:
    def __init__(self, tower: Tower, pass_tokens: int) -> None:
        """Whole images share a pass through the tower, up to so many of their tokens."""
        self.tower, self._pass_tokens = tower, pass_tokens
        self.features: dict[FeatureKey, Tensor] = {}
        self._paused: Encoding | None = None

    def run(self, work: TowerWork) -> None:
        self.features = {key: each for key, each in self.features.items() if key in work.kept}
        for encodes in self._passes(work.encodes):
            layers = encodes[0].layers
            if not layers.start:
                self._paused = None  # before its memory is needed again
            encoding = self._paused or self.tower.begin([each.image for each in encodes])
            self.tower.advance(encoding, layers)
            self._paused = encoding if layers.stop < self.tower.spec.layers else None
            if not self._paused:
                keys = (each.key for each in encodes)
                self.features.update(zip(keys, self.tower.finish(encoding), strict=True))

    def _passes(self, encodes: Sequence[Encode]) -> Iterator[list[Encode]]:
        together, room = list[Encode](), 0
        for encode in encodes:
            tokens = self.tower.spec.rules.tokens(encode.image)
            if together and (tokens > room or encode.layers != together[0].layers):
                yield together
                together = []
            room = (room if together else self._pass_tokens) - tokens
            together.append(encode)
        yield together
