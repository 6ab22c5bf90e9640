"""Decides whether a model's tower is loaded, and what it may take of a step and of memory."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pelton_common.errors import StartupError
from pelton_engine.core.vision.tower import TowerCapacity
from pelton_engine.model.families import read_tower
from pelton_engine.model.spec import ModelSpec
from pelton_engine.model.vision.parameters import tower_parameters
from pelton_engine.model.vision.spec import TowerSpec
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import device as devices
from pelton_engine.runtime.cache.store import Limits

# One layer of a larger image would keep a few cores for longer than --stall-timeout.
_CPU_IMAGE_TOKENS = 4096
_PASS_PATCHES = 16_384  # of images that pass the tower together
_ROOM_SHARE = 0.75  # of the memory that the decoder leaves: the most that a tower may take


class TowerChoice(NamedTuple):
    spec: TowerSpec
    capacity: TowerCapacity
    pass_tokens: int
    feature_size: int  # values for each token
    weight_bytes: int
    working_bytes: int  # for the largest pass, and for the cache of features

    def adjust(self, limits: Limits) -> Limits:
        uncut_tokens, shifts_rope = self.capacity.uncut_tokens, bool(self.spec.rope_axes)
        return limits._replace(uncut_tokens=uncut_tokens, shifts_rope=shifts_rope)

    def describe(self) -> str:
        return (
            f"the vision tower takes {self.weight_bytes / 1e6:,.0f} MB, and up to "
            f"{self.working_bytes / 1e6:,.0f} MB to work on images of up to "
            f"{self.spec.rules.most_tokens:,} tokens; --language-model-only skips it"
        )


def choose_tower(
    folder: Path,
    model: ModelSpec,
    options: EngineOptions,
    limits: Limits,
    room: float,
    check: Callable[[TowerSpec], object] = lambda _: None,
) -> tuple[TowerChoice | None, list[str]]:
    """With lines for the log. A tower that cannot be used does not keep text from being served.

    `room` is the memory that the decoder's weights leave. `check` may raise a StartupError.
    """
    try:
        if options.language_model_only or not (tower := read_tower(folder, model)):
            return None, []
        devices.check_tower_support(tower, limits.device)
        check(tower)
        choice = _size(tower, model, options, limits)
        if (needed := choice.weight_bytes + choice.working_bytes) > _ROOM_SHARE * room:
            raise StartupError(
                f"its {needed / 1e9:,.1f} GB would leave the KV cache too little of the "
                f"{room / 1e9:,.1f} GB that are free; a lower --max-context needs less"
            )
    except StartupError as error:
        return None, [f"only text is served, since the vision tower cannot be used: {error}"]
    return choice, [choice.describe()]


def _size(
    tower: TowerSpec, model: ModelSpec, options: EngineOptions, limits: Limits
) -> TowerChoice:
    device, patches = limits.device, tower.block**2
    most_tokens = min(tower.rules.most_tokens, limits.context)
    if device.type == "cpu":
        most_tokens = min(most_tokens, _CPU_IMAGE_TOKENS)
    tower = replace(tower, rules=tower.rules._replace(most_tokens=most_tokens))
    pieces = (piece for row in tower_parameters(tower).values() for piece in row.pieces)
    parameters = sum(math.prod(piece.shape) for piece in pieces)
    token_work, pair_work, row_values = parameters, 0, 6 * tower.patch**2 * 3
    if encoder := tower.encoder:
        token_work = patches * encoder.projection_parameters // encoder.layers
        pair_work = patches**2 * 2 * encoder.heads * encoder.head_size
        row_values = 6 * encoder.hidden_size + (1 + encoder.clips) ** 2 * encoder.mlp_width
    capacity = TowerCapacity(
        tower.rules,
        tower.layers,
        token_work,
        pair_work,
        *devices.tower_budgets(options, device),
        cache_tokens=most_tokens + limits.step_tokens,
        is_mutual=tower.mutual is not None,
    )
    # Elsewhere it gains nothing, or cuBLAS's bits might follow the number of rows.
    pass_tokens = _PASS_PATCHES // patches if devices.is_hopper(device) else 0
    feature_size = model.hidden_size * (1 + len(tower.deepstack))
    values = max(most_tokens, pass_tokens) * (patches * row_values + 2 * feature_size)
    values += capacity.cache_tokens * feature_size
    sizes = (count * limits.dtype.itemsize for count in (parameters, values))
    return TowerChoice(tower, capacity, pass_tokens, feature_size, *sizes)
