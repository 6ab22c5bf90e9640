"""Loads a model's vision tower, if it has one that can be used."""

from dataclasses import replace
from functools import partial

import torch

from pelton_engine.core.vision.image import CHANNELS, Image
from pelton_engine.model.layers.images import DeepStack, ImageEmbeddings
from pelton_engine.model.layers.rope import CosSinCache
from pelton_engine.model.layers.stream import Part
from pelton_engine.model.loading.checkpoint import Checkpoint
from pelton_engine.model.loading.loader import Loader
from pelton_engine.model.loading.random_weights import RandomWeights
from pelton_engine.model.loading.source import WeightSource
from pelton_engine.model.loading.updates import outline
from pelton_engine.model.ranks import Ranks
from pelton_engine.model.spec import EMBEDDING
from pelton_engine.model.step import ImageFeatures
from pelton_engine.model.vision.parameters import tower_parameters, with_tower_names
from pelton_engine.model.vision.spec import TowerSpec
from pelton_engine.model.vision.tower import Tower
from pelton_engine.model.weights import ModelWeights
from pelton_engine.options import EngineOptions
from pelton_engine.runtime.cache.store import Limits
from pelton_engine.runtime.memory import free_bytes
from pelton_engine.runtime.preflight import weight_bytes
from pelton_engine.runtime.vision.features import FeatureCache
from pelton_engine.runtime.vision.prompts import PromptImages
from pelton_engine.runtime.vision.sizing import choose_tower
from pelton_engine.runtime.vision.vision import DecoderSide, TowerVision, Vision
from pelton_kernels.ops import Ops


class TowerLoader:
    """It checks the tower's tensors before the decoder loads, and loads them after."""

    def __init__(
        self, whole: WeightSource, options: EngineOptions, limits: Limits, ranks: Ranks
    ) -> None:
        self._whole, self._is_random, self._ranks = whole, options.random_weights, ranks
        gpus = options.tensor_parallel if limits.device.type == "cuda" else 1
        taken = weight_bytes(whole.spec, whole.quantization, options) // gpus
        room = ranks.least(free_bytes(limits.device) - taken)
        found = choose_tower(whole.folder, whole.spec, options, limits, room, self._open)
        self._choice, self.notes = found
        self.limits = self._choice.adjust(limits) if self._choice else limits
        self.capacity = self._choice.capacity if self._choice else None
        self.working_bytes = self._choice.working_bytes if self._choice else 0

    def decoder_parts(self) -> dict[int, Part]:
        """By the index of the layer that they follow."""
        if not self._choice:
            return {}
        size, tower = self._whole.spec.hidden_size, self._choice.spec
        blank_token = tower.blank_token if self._whole.spec.ple_width else None
        parts: dict[int, Part] = {EMBEDDING: ImageEmbeddings(size, blank_token)}
        for index in range(len(tower.deepstack)):
            parts[index] = DeepStack(slice((index + 1) * size, (index + 2) * size))
        return parts

    def load(self, ops: Ops, cos_sin: CosSinCache, most_rows: int) -> Vision:
        if not (choice := self._choice):
            return Vision()
        limits, attentions, turn = self.limits, list(self._whole.spec.attentions.values()), None
        if choice.spec.rope_axes:
            turn = cos_sin.turner(attentions, choice.spec.rope_axes)
        cache = None
        if not self._ranks.rank:
            cache = FeatureCache(self._load_tower(ops, choice.spec), choice.pass_tokens)
        prompts = PromptImages(choice.spec, limits.slots, cos_sin.first_spare_line(attentions[0]))
        features = ImageFeatures(
            torch.zeros(most_rows, 1, dtype=torch.bool, device=limits.device),
            torch.empty(most_rows, choice.feature_size, dtype=limits.dtype, device=limits.device),
        )
        return TowerVision(cache, prompts, DecoderSide(features, turn, self._ranks))

    def _open(self, spec: TowerSpec) -> None:
        kind = RandomWeights if self._is_random else Checkpoint
        names, table = with_tower_names(self._whole.spec, spec), tower_parameters(spec)
        self._source: WeightSource = kind(self._whole.folder, names, table)
        if self._is_random:  # published checkpoints leave their towers in 16 bits
            self._source.quantization = None

    def _load_tower(self, ops: Ops, spec: TowerSpec) -> Tower:
        """--quantize leaves it as it is: it is small, and bound by arithmetic."""
        limits = self.limits
        weights = ModelWeights(Loader(self._source, ops, limits.device, limits.dtype), Ranks())
        tower = Tower(weights, spec)
        self.notes += (note for note in self._source.notes if note not in self._whole.notes)
        self._source = outline(self._source)  # so that the files are closed
        weights.loader = replace(weights.loader, source=self._source)
        if limits.device.type == "cuda":  # the first image would wait for its kernels to load
            side = spec.rules.sides[0]
            blank = partial(Image, side, side, 0, 0, (0,) * CHANNELS, (1,) * CHANNELS)
            encoding = tower.begin([blank(bytes(side * side * CHANNELS))])
            tower.advance(encoding, range(spec.layers))
            tower.finish(encoding)
        return tower
