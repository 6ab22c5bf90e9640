"""The angles of rotary position embedding."""

import math

import torch
from torch import Tensor

from pelton_engine.model.config import ModelConfig


def frequencies(config: ModelConfig) -> Tensor:
    """Radians per position for each pair of a head's values, in float32 as in training."""
    exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32) / config.head_size
    base: Tensor = 1.0 / config.rope_theta**exponents
    scaling = config.rope_scaling
    if scaling is None:
        return base
    # Pairs that turn often within the original context keep their speed; slow ones are stretched.
    turns = scaling.original_context * base / (2 * math.pi)
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return torch.lerp(base / scaling.factor, base, kept.clamp(0, 1))


def turn_table(config: ModelConfig, positions: int, device: torch.device) -> Tensor:
    """Cosine and sine, as [positions, head size / 2, 2]."""
    steps = torch.arange(positions, dtype=torch.float32, device=device)
    angles = steps[:, None] * frequencies(config).to(device)
    # Not cos and sin: on a CPU they go to MKL, whose first threaded call is now and then coarse.
    return torch.view_as_real(torch.polar(angles.new_ones(()), angles))
