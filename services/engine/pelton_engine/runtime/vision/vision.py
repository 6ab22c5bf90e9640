"""What a runner does about images. Only the first rank has the tower, and shares its features."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pelton_engine.core.plan import Admission
from pelton_engine.core.vision.tower import TowerWork
from pelton_engine.model.ranks import Ranks
from pelton_engine.model.step import ImageFeatures
from pelton_engine.model.weights import ModelWeights
from pelton_engine.runtime.cache.store import Rows
from pelton_engine.runtime.vision.features import FeatureCache
from pelton_engine.runtime.vision.prompts import ImageRun, PromptImages
from pelton_kernels.transfer import upload


class Vision:
    """As it stands, there is no tower."""

    cache: FeatureCache | None = None
    features: ImageFeatures | None = None  # of the latest step

    @property
    def weights(self) -> ModelWeights | None:
        return self.cache.tower.weights if self.cache else None

    def admit(self, admission: Admission) -> None:
        pass

    def encode(self, work: TowerWork | None) -> None:
        if work and self.cache:
            self.cache.run(work)

    def place(self, rows: Rows) -> tuple[Rows, ImageFeatures | None]:
        """The rows with what images change about them, and the features of any that are images'."""
        return rows, None


class DecoderSide(NamedTuple):
    features: ImageFeatures
    turn: Callable[[Tensor], None] | None  # writes the spare lines of the cos/sin cache
    ranks: Ranks


class TowerVision(Vision):
    features: ImageFeatures

    def __init__(
        self, cache: FeatureCache | None, prompts: PromptImages, side: DecoderSide
    ) -> None:
        self.cache, self._prompts = cache, prompts
        self.features, self._turn, self._ranks = side
        self._has_images = False

    def admit(self, admission: Admission) -> None:
        self._prompts.admit(admission)

    def place(self, rows: Rows) -> tuple[Rows, ImageFeatures | None]:
        rows, runs = self._prompts.place(rows)
        if self._has_images:
            self.features.is_image.zero_()
        self._has_images = bool(runs)
        if not runs:
            return rows, None
        self._write(runs)
        return rows, self.features

    def _write(self, runs: Sequence[ImageRun]) -> None:
        is_image, values = self.features
        words = [np.concatenate([getattr(run, n) for run in runs]) for n in ("indices", "axes")]
        indices, axes = upload(words, values.device)
        if self._turn:
            self._turn(axes)
        if self.cache:
            joined = torch.cat([self.cache.features[run.key][run.tokens] for run in runs])
        else:
            joined = values.new_empty(len(indices), values.shape[1])
        values[indices] = self._ranks.broadcast(joined)
        is_image.index_fill_(0, indices.long(), True)
