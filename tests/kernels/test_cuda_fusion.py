"""Which kernels an op launches on a GPU. A stand-in records the launches, so none is needed."""

from dataclasses import replace

import pytest
import torch

from pelton_kernels.cuda import elementwise, moe, native
from pelton_kernels.cuda.gemm import cublas, launch, operands, quant
from pelton_kernels.cuda.gemm.dense_plans import Card
from pelton_kernels.cuda.gemm.operands import Output
from pelton_kernels.cuda.moe import CudaMoe
from pelton_kernels.lora import LoraWeights, RowAdapters
from pelton_kernels.types import SILU, Activation, Batch, Experts, Heads, Norm, Pointwise
from pelton_kernels.weights import Format, Weight

HOPPER, AMPERE = Card(132, True), Card(108, False)
HIDDEN = 2048
GELU = Activation(1.6, 0.07)


class Recorder:
    """Notes each launch by name, and for a GEMM what it fuses."""

    def __init__(self):
        self.launches = []

    def __getattr__(self, name):
        return lambda *arguments: self._record(name, arguments)

    def _record(self, name, arguments):
        if "gemm" in name:
            parts = (*arguments, *arguments[0]) if name.endswith("sm90") else arguments
            output = next(each for each in arguments if isinstance(each, Output))
            norm = "norm+" if any(isinstance(each, Norm) for each in parts) else ""
            sharing = "+shares_x" if output.shares_x else ""
            name = f"{norm}{name.replace('_gemm', '')}+{output.epilogue.name.lower()}{sharing}"
        self.launches.append(name)

    def __str__(self):
        return " ".join(self.launches)


@pytest.fixture
def launched(monkeypatch):
    recorder = Recorder()
    for module in (elementwise, launch, moe, operands, quant):
        monkeypatch.setattr(module, "kernels", recorder)
    monkeypatch.setattr(cublas, "multiply", recorder.cublas)
    monkeypatch.setattr(native, "_DEVICE", torch.device("meta"))
    return recorder


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def matrix(kind, outputs=3072, inputs=HIDDEN):
    plain = Weight(empty(outputs, inputs))
    int4 = Weight(empty(outputs, inputs // 2), Format.INT4_GROUPS, empty(1), group=128)
    fp8 = Weight(empty(outputs, inputs), Format.FP8_GROUPS, empty(1), group=128)
    return {
        "bf16": plain,
        "biased": replace(plain, bias=empty(outputs)),
        "int4": int4,
        "reordered": replace(int4, order=empty(1, inputs)),
        "fp8": fp8,
        "fp8 inputs": replace(fp8, quantizes_inputs=True),
    }[kind]


def norm(width=HIDDEN, dtype=torch.bfloat16):
    return Norm(empty(width, dtype=dtype), 1e-5)


def batch(tokens):
    return Batch(*[empty(tokens, dtype=torch.int32)] * 5)


@pytest.mark.parametrize(
    ("card", "kind", "tokens", "expected"),
    [
        (HOPPER, "bf16", 1, "norm+dense_sm90+gate"),
        (HOPPER, "bf16", 2, "add_rms_norm dense_sm90+gate"),
        (HOPPER, "bf16", 8192, "add_rms_norm dense_sm90+gate"),
        (HOPPER, "biased", 1, "norm+dense_sm90+activate"),
        (HOPPER, "int4", 1, "norm+quant_sm90+gate"),
        (HOPPER, "int4", 8192, "add_rms_norm quant_sm90+gate"),
        (HOPPER, "reordered", 1, "add_rms_norm gather_inputs quant_sm90+gate"),
        (HOPPER, "fp8", 256, "add_rms_norm quant_sm90+gate"),
        (HOPPER, "fp8", 257, "add_rms_norm dequantize dense_sm90+gate"),
        (HOPPER, "fp8 inputs", 8192, "norm+quant_sm90+gate"),
        (AMPERE, "bf16", 1, "add_rms_norm dense_sm80+gate"),
        (AMPERE, "bf16", 32, "add_rms_norm dense_sm80+gate"),
        (AMPERE, "bf16", 33, "add_rms_norm cublas activate"),
        (AMPERE, "int4", 1, "add_rms_norm quant_sm80+gate"),
        (AMPERE, "int4", 256, "add_rms_norm quant_sm80+gate"),
        (AMPERE, "reordered", 257, "add_rms_norm gather_inputs dequantize cublas activate"),
    ],
)
def test_the_card_the_format_and_the_tokens_choose_the_gemm(launched, card, kind, tokens, expected):
    out = CudaMoe(card).gated_gemm(empty(tokens, HIDDEN), norm(), matrix(kind))
    assert str(launched) == expected
    assert out.shape == (tokens, 1536)


@pytest.mark.parametrize(
    ("width", "dtype", "expected"),
    [
        (4096, torch.bfloat16, "norm+dense_sm90+store"),
        (5120, torch.bfloat16, "add_rms_norm dense_sm90+store"),
        (4096, torch.float32, "add_rms_norm dense_sm90+store"),
    ],
)
def test_only_a_short_norm_with_bf16_weights_is_fused(launched, width, dtype, expected):
    CudaMoe(HOPPER).norm_gemm(empty(1, width), norm(width, dtype), matrix("bf16", inputs=width))
    assert str(launched) == expected


@pytest.mark.parametrize(("activation", "epilogue"), [(SILU, "gate"), (GELU, "activate")])
def test_silu_has_an_epilogue_of_its_own(launched, activation, epilogue):
    CudaMoe(HOPPER).gated_gemm(empty(8, HIDDEN), None, matrix("bf16"), activation)
    assert str(launched) == f"dense_sm90+{epilogue}"


HEAD_NORMS = {"query_norm": norm(128), "key_norm": norm(128)}
FUSED, APART = "dense_sm90+heads", "dense_sm90+store rope_and_cache"


@pytest.mark.parametrize(
    ("tokens", "kind", "head_size", "fields", "expected"),
    [
        (8, "bf16", 128, {}, FUSED),
        (8, "bf16", 64, {"bias": empty(3072)}, FUSED),
        (8, "int4", 128, {}, "quant_sm90+heads"),
        (8, "bf16", 256, {}, APART),
        (8, "bf16", 128, {"key_cos_sin": None}, APART),
        (8, "bf16", 128, HEAD_NORMS, APART),
        (8192, "bf16", 128, HEAD_NORMS, FUSED),
        (8192, "int4", 128, HEAD_NORMS, "quant_sm90+store rope_and_cache"),
        (8192, "bf16", 128, HEAD_NORMS | {"bias": empty(3072)}, APART),
        (8192, "bf16", 128, HEAD_NORMS | {"value_norm": norm(128)}, APART),
        (8192, "bf16", 128, HEAD_NORMS | {"key_norm": norm(128, torch.float32)}, APART),
    ],
)
def test_the_gemm_writes_the_heads_where_it_can(
    launched, tokens, kind, head_size, fields, expected
):
    heads, kv = Heads(empty(1), empty(1))._replace(**fields), empty(9, 2, 2, 16, head_size)
    x, weight = empty(tokens, HIDDEN), matrix(kind)
    q = CudaMoe(HOPPER).qkv_gemm(x, None, weight, heads, kv, batch(tokens))
    assert str(launched) == expected
    cached_heads = 0 if heads.key_cos_sin is None else 4
    assert q.shape == (tokens, 3072 // head_size - cached_heads, head_size)


@pytest.mark.parametrize(
    ("card", "kind", "expected"),
    [
        (HOPPER, "bf16", "dense_sm90+add"),
        (HOPPER, "reordered", "gather_inputs quant_sm90+add"),
        (HOPPER, "biased", "dense_sm90+pointwise"),
        (AMPERE, "bf16", "cublas"),
    ],
)
def test_a_result_is_added_to_the_residual_or_else_returned(launched, card, kind, expected):
    pending = CudaMoe(card).residual_gemm(empty(64, HIDDEN), matrix(kind), empty(64, 3072))
    assert str(launched) == expected
    assert (pending is None) == expected.endswith("+add")


@pytest.mark.parametrize(
    ("card", "kind", "function", "expected"),
    [
        (HOPPER, "biased", Pointwise.GELU, "dense_sm90+pointwise"),
        (HOPPER, "bf16", Pointwise.IDENTITY, "dense_sm90+store"),
        (HOPPER, "int4", Pointwise.GELU, "quant_sm90+store pointwise"),
        (AMPERE, "biased", Pointwise.GELU, "cublas pointwise"),
    ],
)
def test_hoppers_dense_gemm_fuses_a_bias_and_a_function(launched, card, kind, function, expected):
    CudaMoe(card).pointwise_gemm(empty(64, HIDDEN), matrix(kind), function)
    assert str(launched) == expected


def test_an_adapter_runs_beside_its_gemm(launched):
    factors = LoraWeights(empty(2, 3, 16, HIDDEN), empty(2, 16, 3072), empty(3072), empty(2))
    rows = RowAdapters(empty(8), empty(4))
    CudaMoe(HOPPER).lora_linear(empty(8, HIDDEN), matrix("bf16"), factors, rows)
    assert str(launched) == "dense_sm90+store+shares_x add_lora"


@pytest.mark.parametrize(
    ("kind", "tokens", "before", "experts"),
    [
        ("bf16", 1, "norm+dense_sm90+store route_rows", "norm+dense_sm90+gate dense_sm90+store"),
        (
            "int4",
            8,
            "add_rms_norm dense_sm90+store route_rows place_rows",
            "gather_inputs quant_sm90+gate quant_sm90+store",
        ),
    ],
)
def test_one_token_reaches_its_experts_with_no_norm_or_sort(
    launched, kind, tokens, before, experts
):
    matrices = matrix("bf16", 64), matrix(kind, 8 * 2 * 768), matrix(kind, 8 * HIDDEN, 768)
    x, mixture = empty(tokens, HIDDEN), Experts(*matrices, 8, 2, True)
    CudaMoe(HOPPER).residual_moe(x, norm(), mixture, batch(tokens), None, x)
    assert str(launched) == f"{before} {experts} combine_rows"


@pytest.mark.parametrize(
    ("card", "most_rows", "odd_rows", "repeatable"),
    [
        (HOPPER, 8448, None, True),
        (HOPPER, 8448, 1, False),
        (HOPPER, 8448, 64, False),
        (HOPPER, 8448, 257, False),
        (HOPPER, 100, 100, False),
        (HOPPER, 100, 257, True),
        (AMPERE, 2048, None, True),
        (AMPERE, 2048, 2048, False),
    ],
)
def test_a_gemm_whose_bits_depend_on_its_batch_is_found_at_start(
    monkeypatch, card, most_rows, odd_rows, repeatable
):
    def linear(x, weight):
        return -x if len(x) == odd_rows else x

    monkeypatch.setattr(native, "_DEVICE", torch.device("cpu"))
    monkeypatch.setattr(ops := CudaMoe(card), "linear", linear)
    assert ops.is_repeatable([matrix("bf16", 64, 64)], most_rows) == repeatable
