"""Chooses the device, the dtype and the ops that go with them."""

import torch

from pelton_common.errors import StartupError
from pelton_engine.model.config import ModelConfig
from pelton_engine.options import EngineOptions
from pelton_kernels.build import KernelError
from pelton_kernels.cpu import CpuOps
from pelton_kernels.ops import Ops


def choose_device(options: EngineOptions) -> tuple[torch.device, torch.dtype]:
    if options.device == "cuda" and not torch.cuda.is_available():
        reason = "this torch is a CPU build" if torch.version.cuda is None else "no GPU was found"
        raise StartupError(f"--device cuda: {reason}; use --device cpu")
    on_gpu = options.device != "cpu" and torch.cuda.is_available()
    if on_gpu and options.dtype == "float32":
        raise StartupError("the GPU kernels compute in bfloat16; for float32 add --device cpu")
    if options.quantize not in (None, "int8"):
        raise StartupError(f"--quantize {options.quantize} is not supported; use int8")
    if on_gpu and options.quantize == "int8":
        raise StartupError("--quantize int8 runs only on the CPU; drop it, or add --device cpu")
    dtype = torch.float32 if options.dtype == "float32" else torch.bfloat16
    return torch.device("cuda" if on_gpu else "cpu"), dtype


def load_ops(
    config: ModelConfig, options: EngineOptions, device: torch.device, dtype: torch.dtype
) -> Ops:
    try:
        if device.type == "cuda":
            from pelton_kernels.cuda import CudaOps

            widths = (config.hidden_size, config.mlp_size)
            return CudaOps(config.query_heads, config.kv_heads, config.head_size, widths)
        return CpuOps(dtype, quantize=options.quantize == "int8")
    except KernelError as error:
        raise StartupError(str(error)) from None
