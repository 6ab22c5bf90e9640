"""Chooses the device, the dtype and the ops that go with them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pelton_common.errors import StartupError
from pelton_engine.model.encoder.spec import EncoderSpec
from pelton_engine.model.layers.attention import attention_kind
from pelton_engine.model.layers.recurrent import recurrent_sizes
from pelton_engine.model.loading.quant.scheme import Quantization
from pelton_engine.model.spec import ModelSpec, Moe
from pelton_engine.model.vision.spec import TowerSpec
from pelton_engine.options import EngineOptions
from pelton_kernels.build import KernelError, builds_for_hopper
from pelton_kernels.cpu import CpuOps
from pelton_kernels.cpu.threads import default_threads
from pelton_kernels.cuda import CudaOps, check_sizes
from pelton_kernels.cuda.encoder import check_encoder
from pelton_kernels.cuda.moe import check_experts
from pelton_kernels.cuda.recurrent import check_recurrence
from pelton_kernels.ops import GraphCapturer, Ops
from pelton_kernels.weights import FP8, Format

_FORMATS = {
    None: Format.PLAIN,
    "int8": Format.INT8,
    "fp8": Format.FP8_GROUPS,
    "fp8-dynamic": Format.FP8_GROUPS,
}
_HOPPER_STEP_TOKENS = 132 * 64  # its tiles come out even over an H100's multiprocessors
_GPU_TOWER_MULTIPLY_ADDS = 5 * 10**12  # about 25 ms on an H100
_CPU_STEP_MULTIPLY_ADDS = 2**36  # for each thread: about half a second on a fast core
_CPU_ATTENTION_MULTIPLY_ADDS = 2**32  # for each thread: about a twentieth of a second


def choose_device(options: EngineOptions) -> tuple[torch.device, torch.dtype]:
    if options.device == "cuda" and not torch.cuda.is_available():
        reason = "this torch is a CPU build" if torch.version.cuda is None else "no GPU was found"
        raise StartupError(f"--device cuda: {reason}; use --device cpu")
    on_gpu = options.device != "cpu" and torch.cuda.is_available()
    if on_gpu and options.dtype == "float32":
        raise StartupError("the GPU kernels compute in bfloat16; for float32 add --device cpu")
    if options.quantize not in _FORMATS:
        raise StartupError(
            f"--quantize {options.quantize} is not supported; use int8, fp8 or fp8-dynamic"
        )
    if options.quantize == "fp8-dynamic" and not options.fp8_activations:
        raise StartupError("--no-fp8-activations contradicts --quantize fp8-dynamic; drop one")
    if options.kv_dtype not in ("auto", "fp8"):
        raise StartupError(f"--kv-dtype {options.kv_dtype} is not supported; use auto or fp8")
    if on_gpu and options.quantize == "int8":
        raise StartupError("--quantize int8 runs only on the CPU; drop it, or add --device cpu")
    dtype = torch.float32 if options.dtype == "float32" else torch.bfloat16
    return torch.device("cuda" if on_gpu else "cpu"), dtype


def idle_options(options: EngineOptions, device: torch.device) -> list[str]:
    """A line for each option that was set and has no effect here."""
    if options.memory_fraction == EngineOptions().memory_fraction:
        return []
    if options.kv_cache_tokens is not None:
        return ["--memory-fraction has no effect beside --kv-cache-tokens"]
    if device.type == "cpu":
        return ["--memory-fraction has no effect on a CPU; use --kv-cache-tokens"]
    return []


def choose_format(
    options: EngineOptions, device: torch.device, stored: Quantization | None
) -> tuple[Format, tuple[Format, ...]]:
    """What plain matrices are rounded to, and the stored formats that are multiplied in FP8."""
    rounded = _FORMATS[options.quantize]
    if options.quantize == "fp8-dynamic":
        return rounded, (Format.PLAIN, Format.FP8_GROUPS)
    is_asked = options.fp8_activations and stored and stored.fp8_inputs
    return rounded, (Format.FP8_GROUPS,) if is_asked and is_hopper(device) else ()


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and builds_for_hopper()


def choose_kv_dtype(options: EngineOptions, dtype: torch.dtype) -> torch.dtype:
    return FP8 if options.kv_dtype == "fp8" else dtype


def describe_dtypes(
    options: EngineOptions, device: torch.device, dtype: torch.dtype, stored: Quantization | None
) -> str:
    name = str(dtype).removeprefix("torch.")
    kinds = dict.fromkeys((stored and stored.method, options.quantize))
    quantized = [f"{kind} weights" for kind in kinds if kind]
    if choose_format(options, device, stored)[1]:
        quantized.append("fp8 activations")
    if options.kv_dtype == "fp8":
        quantized.append("fp8 KV")
    return f"{name} with {' and '.join(quantized)}" if quantized else name


def check_support(spec: ModelSpec, options: EngineOptions, device: torch.device) -> None:
    """Refuses what the device's kernels cannot run, without building them."""
    if device.type == "cpu":
        if options.quantize == "fp8":
            raise StartupError("--quantize fp8 needs a GPU; on the CPU use --quantize int8")
        _refuse_hopper_options(options, "the CPU")
        return
    with as_startup_error():
        for attention in spec.attentions.values():
            check_sizes(spec.hidden_size, attention_kind(attention), attention.head_norms)
        for mixer in spec.recurrent_mixers.values():
            check_recurrence(recurrent_sizes(mixer))
        for part in (layer.feed_forward for layer in spec.layers):
            if isinstance(part, Moe):
                check_experts(part.count, part.chosen)
        if not is_hopper(device):
            card = torch.cuda.get_device_name()
            _refuse_hopper_options(options, f"the portable kernels that {card} runs")


def check_tower_support(tower: TowerSpec, device: torch.device) -> None:
    if device.type == "cuda" and (encoder := tower.encoder):
        with as_startup_error():
            check_encoder(encoder.hidden_size, encoder.heads, encoder.head_size)


def check_encoder_support(spec: EncoderSpec, device: torch.device) -> None:
    if device.type == "cuda":
        with as_startup_error():
            check_encoder(spec.hidden_size, spec.heads, spec.head_size)


def load_backend(
    spec: ModelSpec, options: EngineOptions, device: torch.device, dtype: torch.dtype
) -> tuple[Ops, GraphCapturer]:
    check_support(spec, options, device)
    with as_startup_error():
        ops = CpuOps(dtype, threads=_cpu_threads(options)) if device.type == "cpu" else CudaOps()
    return options.wrap_ops(ops) if options.wrap_ops else ops, ops.graphs


@contextmanager
def as_startup_error() -> Iterator[None]:
    try:
        yield
    except KernelError as error:
        raise StartupError(str(error)) from None


def _refuse_hopper_options(options: EngineOptions, where: str) -> None:
    needs = f"needs a Hopper GPU, such as an H100, and not {where}"
    if options.quantize == "fp8-dynamic":
        raise StartupError(f"--quantize fp8-dynamic {needs}")
    if options.kv_dtype == "fp8":
        raise StartupError(f"--kv-dtype fp8 {needs}")


def token_budgets(spec: ModelSpec, options: EngineOptions, device: torch.device) -> tuple[int, int]:
    """Of a step: alone, and beside decoding sequences, which wait for the whole step."""
    if device.type == "cuda":
        # An expert gets only a few of the tokens, and would fill its tiles badly with fewer.
        if spec.stored_parameters > 4 * spec.step_parameters:
            return 16_384, 2048
        return _HOPPER_STEP_TOKENS if is_hopper(device) else 8192, 2048
    affordable = _CPU_STEP_MULTIPLY_ADDS * _cpu_threads(options) // spec.projection_parameters
    tokens = min(max(affordable, 128), 512)
    return tokens, tokens // 2


def tower_budgets(options: EngineOptions, device: torch.device) -> tuple[int, int]:
    """Likewise, in multiply-adds."""
    if device.type == "cuda":
        return 4 * _GPU_TOWER_MULTIPLY_ADDS, _GPU_TOWER_MULTIPLY_ADDS
    affordable = _CPU_STEP_MULTIPLY_ADDS * _cpu_threads(options)
    return affordable, affordable // 2


def token_depth(
    spec: ModelSpec, options: EngineOptions, device: torch.device, tokens: int
) -> int | None:
    """The context at which attention has made a step of so many tokens noticeably longer."""
    if device.type == "cuda":
        return None
    unbounded = [each for each in spec.attentions.values() if not each.window]
    if not (per_key := sum(2 * each.query_heads * each.head_size for each in unbounded)):
        return None
    affordable = _CPU_ATTENTION_MULTIPLY_ADDS * _cpu_threads(options) // tokens
    return max(spec.projection_parameters, affordable) // per_key


def _cpu_threads(options: EngineOptions) -> int:
    return max(1, default_threads() // options.tensor_parallel)
