"""The plain data that passes between the tower stage and a runner."""

from collections.abc import Sequence
from typing import NamedTuple

from pelton_engine.core.vision.image import Image, ImageRules

# A request's salt, which also names the weights, and an image's key.
FeatureKey = tuple[str, bytes]


class TowerCapacity(NamedTuple):
    """Work is counted in multiply-adds."""

    rules: ImageRules
    layers: int  # between any two of which an image can wait for the next step
    token_work: int  # of a layer, for each of an image's tokens
    pair_work: int  # and for each pair of them
    step_work: int  # the budget of a step
    shared_step_work: int  # the budget while any sequence decodes
    cache_tokens: int  # whose features the runner has room for
    is_mutual: bool = False  # an image's tokens see each other, so no span may end among them

    @property
    def uncut_tokens(self) -> int:
        """The longest run that must be computed in one step."""
        return self.rules.most_tokens if self.is_mutual else 0

    def layer_work(self, image: Image) -> int:
        tokens = self.rules.tokens(image)
        return tokens * (self.token_work + tokens * self.pair_work)


class Encode(NamedTuple):
    """An image passes some layers. Only one image at a time stands between two."""

    key: FeatureKey
    image: Image
    layers: range


class TowerWork(NamedTuple):
    """It runs before the step's spans, which may be none."""

    encodes: Sequence[Encode]
    kept: frozenset[FeatureKey]  # the features of any other image are dropped first
