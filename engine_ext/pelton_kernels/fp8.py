"""FP8 (e4m3) matrices, with a power of two per row, so that they widen to bf16 exactly."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
_LARGEST = 448.0
_EXPONENTS = (-100, 7)  # of a scale: what the kernels' widening can apply


def to_fp8(values: Tensor) -> Tensor:
    """Rounds to nearest, and saturates."""
    return values.clamp(-_LARGEST, _LARGEST).to(FP8)


def quantize(weight: Tensor) -> Tensor:
    """The FP8 values. Their bf16 scales follow them in the same storage."""
    peaks = weight.abs().amax(1, keepdim=True).float()
    exponents = (peaks / _LARGEST).log2().ceil().clamp(*_EXPONENTS).int()
    scales = ((exponents + 127) << 23).view(torch.float32).to(torch.bfloat16)
    parts = (to_fp8(weight / scales), scales)
    storage = torch.cat([part.view(torch.uint8).flatten() for part in parts])
    return storage[: weight.numel()].view(FP8).view(weight.shape)


def widen(quantized: Tensor) -> Tensor:
    rows = len(quantized)
    scales = quantized.view(torch.uint8).as_strided((rows, 2), (2, 1), quantized.numel())
    return quantized.to(torch.bfloat16) * scales.view(torch.bfloat16)
