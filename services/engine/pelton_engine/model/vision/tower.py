"""The one vision tower: a stem, the shared encoder, and projectors into the decoder's stream."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from pelton_engine.core.vision.image import Image
from pelton_engine.model.encoder.encoder import Encoder
from pelton_engine.model.vision.parameters import ENCODER
from pelton_engine.model.vision.patches import Patches, cut_patches
from pelton_engine.model.vision.spec import TowerSpec
from pelton_engine.model.vision.steps import Steps
from pelton_engine.model.weights import ModelWeights


@dataclass(slots=True)
class Encoding:
    """Images on their way through the encoder, back to back."""

    images: list[Patches]
    stream: Tensor
    items: Sequence[Tensor] = ()  # for each layer
    cos_sin: Tensor | None = None
    deepstack: dict[int, list[Tensor]] = field(default_factory=dict)  # by layer, for each image


class Tower:
    """An image's features do not depend on the others in its pass, or on where the pass pauses."""

    def __init__(self, weights: ModelWeights, spec: TowerSpec) -> None:
        self.weights, self.spec = weights, spec
        self._device, self._dtype = weights.loader.device, weights.loader.dtype
        lists = [Steps(weights, prefix, steps) for prefix, steps in spec.step_lists.items()]
        self._stem, self._projector, *deepstack = lists
        self._deepstack = dict(zip((layer for layer, _ in spec.deepstack), deepstack, strict=True))
        self._encoder = Encoder(weights, spec.encoder, ENCODER) if spec.encoder else None
        axes, exponents = zip(*spec.rope.pairs, strict=True) if spec.rope else ((), ())
        speeds = 1.0 / (spec.rope.theta if spec.rope else 1.0) ** torch.tensor(exponents)
        self._axes, self._speeds = torch.tensor(axes, device=self._device), speeds.to(self._device)

    def begin(self, images: Sequence[Image]) -> Encoding:
        cut, rows = [], []
        for image in images:
            patches = cut_patches(self.spec, image, self._device)
            rows.append(self._stem(patches.pixels.to(self._dtype), patches))
            cut.append(patches._replace(pixels=patches.pixels.new_empty(0)))
        encoding = Encoding(cut, _joined(rows))
        if self._encoder:
            encoding.items = self._plan(self._encoder, cut)
        if self.spec.rope:
            angles = (
                _joined([each.places[self._axes].T for each in cut]).contiguous() * self._speeds
            )
            # Not cos and sin: on a CPU they go to MKL, whose first threaded call can be coarse.
            encoding.cos_sin = torch.view_as_real(torch.polar(torch.ones_like(angles), angles))
        return encoding

    def advance(self, encoding: Encoding, layers: range) -> None:
        if not self._encoder:
            return
        pauses = {layer + 1 for layer in self._deepstack if layer in layers}
        for first, end in pairwise(sorted({layers.start, *pauses, layers.stop})):
            inputs = encoding.stream, encoding.items, encoding.cos_sin
            encoding.stream = self._encoder(*inputs, range(first, end))
            if end in pauses:
                encoding.deepstack[end - 1] = _project(self._deepstack[end - 1], encoding)

    def finish(self, encoding: Encoding) -> list[Tensor]:
        """For each image: its tokens' embeddings, and beside them what is added after layers."""
        deepstack = (encoding.deepstack[layer] for layer in self._deepstack)
        of_images = zip(
            encoding.images, _project(self._projector, encoding), *deepstack, strict=True
        )
        return [_joined(parts, 1).index_select(0, patches.blocks) for patches, *parts in of_images]

    def _plan(self, encoder: Encoder, images: Sequence[Patches]) -> list[Tensor]:
        whole = encoder.plan(np.array([each.windows.sum() for each in images], np.int32))
        if not (windows := self.spec.windows):
            return [whole] * self.spec.layers
        windowed = encoder.plan(np.concatenate([each.windows for each in images]))
        return [whole if i in windows.full_layers else windowed for i in range(self.spec.layers)]


def _project(projector: Steps, encoding: Encoding) -> list[Tensor]:
    streams = encoding.stream.split_with_sizes([each.places.shape[1] for each in encoding.images])
    return list(map(projector, streams, encoding.images))


def _joined(parts: list[Tensor], axis: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
