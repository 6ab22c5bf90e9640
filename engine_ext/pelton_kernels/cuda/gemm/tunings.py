"""Tiles and pipelines for GEMMs of few tokens.

There, what counts is how a kernel hands over to the next, which only timing whole steps shows.
These were timed on an H100. Most go by a GEMM's proportions.
"""

from typing import NamedTuple

from pelton_kernels.cuda.attention_plans import CASCADE, DECODE

MAX_STREAMED_TOKENS = (
    256  # past it, dequantizing the weights once beats dequantizing them for every tile
)
SHARING_FLIGHT_KIB = 32  # more would hold up the loads of a kernel that runs beside the GEMM


class Pipeline(NamedTuple):
    """The shared memory that operands stream through."""

    stage_kib: int = 34
    shared_kib: int = 222  # a block of 112 has room beside it for one of 110, but not for its twin
    flight_kib: int = 222  # of weights that are asked for and have not yet arrived


class Tuning(NamedTuple):
    up_to_tokens: int
    pipeline: Pipeline
    narrowest: int = 16
    widest: int = 64
    from_tokens: int = 1


# Outputs per input, from which a GEMM counts as one of these.
_LEAST_RATIOS = {
    "head": 16,
    "gate_up": 4,
    "wide_qkv": 2,
    "qkv": 1.1,
    "output": 0.45,
    "down": 0.12,
    "router": 0,
}

_PACED = Pipeline(stage_kib=50, flight_kib=64)
_FEW = Pipeline(flight_kib=64)
_SHARING = Pipeline(stage_kib=18, shared_kib=110)
_TUNINGS = {
    "qkv": (Tuning(32, _FEW, widest=32), Tuning(64, _PACED)),
    "wide_qkv": (Tuning(8, _FEW), Tuning(64, Pipeline())),
    "output": (Tuning(32, _FEW, narrowest=32), Tuning(64, _PACED, narrowest=32)),
    "gate_up": (
        Tuning(8, _FEW, widest=32),
        Tuning(32, _FEW, widest=128),
        Tuning(64, _PACED, widest=128),
    ),
    "down": (Tuning(32, Pipeline(flight_kib=96)), Tuning(64, _PACED)),
    "router": (Tuning(64, _SHARING),),
    "head": (
        Tuning(16, Pipeline(shared_kib=200)),
        Tuning(48, Pipeline(stage_kib=25, shared_kib=150)),
        Tuning(64, Pipeline(), widest=128),
    ),
}


def _of_width(width: int, up_to_tokens: int, pipeline: Pipeline = _FEW) -> Tuning:
    return Tuning(up_to_tokens, pipeline, narrowest=width, widest=width)


# By outputs and inputs. Some sizes are small enough to wait whole beside attention, and others have
# tiles that would leave many multiprocessors idle.
_BESIDE_ATTENTION = Pipeline(stage_kib=25, shared_kib=112, flight_kib=32)
_SHORT_QKV = Tuning(256, Pipeline(), widest=128, from_tokens=225)  # taller tiles timed worse
_SIZED_TUNINGS = {
    # Llama 3.2 1B
    (3072, 2048): (_of_width(32, 1, _BESIDE_ATTENTION), _SHORT_QKV),
    (2048, 2048): (
        _of_width(32, 16, _SHARING._replace(flight_kib=48)),
        _of_width(32, 32, _SHARING),
    ),
    (2048, 8192): (Tuning(8, _FEW), Tuning(64, _PACED)),
    # Qwen3 0.6B
    (4096, 1024): (_of_width(64, 32), _SHORT_QKV),
    (1024, 2048): (_of_width(32, 1, _SHARING), _of_width(16, 8, _BESIDE_ATTENTION)),
    (6144, 1024): (_of_width(64, 8),),
    (1024, 3072): (_of_width(32, 32, Pipeline(flight_kib=96)),),
    # Qwen3 30B-A3B
    (2048, 4096): (_of_width(16, 8, _BESIDE_ATTENTION),),
    # Gemma 3 4B
    (2560, 2048): (_of_width(32, 1, _BESIDE_ATTENTION),),
    (20_480, 2560): (_of_width(32, 32),),
    # Qwen3.5 4B
    (12_288, 2560): (_of_width(32, 32),),
    (18_432, 2560): (_of_width(32, 8), _of_width(64, 32)),
    # gpt-oss
    (5120, 2880): (_of_width(16, 1, Pipeline(flight_kib=32)),),
    (2880, 4096): (_of_width(32, 1, _PACED),),
}

# For packed weights and up to 8 tokens: by kind, or for any.
_DEQUANTIZED_PIPELINES = {
    "wide_qkv": Pipeline(shared_kib=150, flight_kib=64),
    "output": Pipeline(shared_kib=112, flight_kib=64),
    "down": Pipeline(shared_kib=112, flight_kib=64),
    "any": Pipeline(shared_kib=110, flight_kib=64),
}
_FOUR_BIT_ROW_PIPELINES = _DEQUANTIZED_PIPELINES | {  # for one token
    "qkv": Pipeline(shared_kib=72, flight_kib=16),
    "output": Pipeline(shared_kib=180, flight_kib=32),
    "gate_up": Pipeline(shared_kib=110),
    "down": Pipeline(stage_kib=50, shared_kib=112, flight_kib=32),
}
_FP8_PIPELINES = {
    "wide_qkv": Pipeline(shared_kib=112, flight_kib=64),
    "output": Pipeline(shared_kib=150, flight_kib=64),
    "down": _PACED,
    "any": Pipeline(flight_kib=64),
}
_SHORT_FP8_PIPELINES = _FP8_PIPELINES | {  # for up to 2,048 inputs
    "qkv": Pipeline(shared_kib=112, flight_kib=64),
    "output": Pipeline(shared_kib=110, flight_kib=64),
    "gate_up": Pipeline(shared_kib=180, flight_kib=64),
}
RESIDENT_KIB = {1: 225, 2: 110, 3: 56}  # the most for each block, by how many a multiprocessor has


def _kind(outputs: int, inputs: int) -> str:
    return next(name for name, ratio in _LEAST_RATIOS.items() if outputs >= ratio * inputs)


def find_quant_pipeline(
    tokens: int, outputs: int, inputs: int, bits: int, in_fp8: bool
) -> Pipeline:
    if tokens > 32:
        return Pipeline(stage_kib=72 if in_fp8 else 48, shared_kib=225 if tokens > 64 else 222)
    if tokens > 8 or inputs > 16_384:  # beside so long a row, a small pipeline has too few stages
        return Pipeline(stage_kib=48, flight_kib=64)
    if in_fp8:
        pipelines = _SHORT_FP8_PIPELINES if inputs <= 2048 else _FP8_PIPELINES
    else:
        pipelines = _FOUR_BIT_ROW_PIPELINES if (tokens, bits) == (1, 4) else _DEQUANTIZED_PIPELINES
    return pipelines.get(_kind(outputs, inputs), pipelines["any"])


def find_tuning(tokens: int, outputs: int, inputs: int) -> Tuning | None:
    kind, sized = _kind(outputs, inputs), _SIZED_TUNINGS.get((outputs, inputs), ())
    tunings = (*sized, *_TUNINGS[kind])
    return next((each for each in tunings if each.from_tokens <= tokens <= each.up_to_tokens), None)


def pages_ahead(tokens: int, page_bytes: int, attention_kernels: int) -> int:
    """For kv_prefetch.cuh, in pages of one head. More tokens leave memory idle for longer."""
    if not attention_kernels & DECODE:
        return 0
    if attention_kernels & CASCADE:
        return 64 * 1024 // page_bytes if tokens > 64 else 0
    return 192 * 1024 // page_bytes if tokens > 64 else min(16, 128 * 1024 // page_bytes)
