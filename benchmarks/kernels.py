"""Time each CUDA kernel on the 1B shape, beside the card's limit and torch's best equivalent."""

import argparse
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.parts.card import measure_card
from benchmarks.shapes import SHAPES
from pelton_engine.model.spec import Mlp
from pelton_kernels.cuda import CudaOps
from pelton_kernels.reference import ReferenceOps
from pelton_kernels.types import (
    PAGE_TOKENS,
    SAMPLING_ROW,
    SILU,
    AttentionKind,
    Batch,
    Heads,
    Norm,
    Spans,
    count_up,
)
from pelton_kernels.weights import Weight

SPEC = SHAPES["1B"].spec
HIDDEN, VOCAB = SPEC.hidden_size, SPEC.vocab_size
MLP = cast(Mlp, SPEC.layers[0].feed_forward).width
QUERY_HEADS, KV_HEADS = SPEC.attention.query_heads, SPEC.attention.kv_heads
HEAD_SIZE = SPEC.attention.head_size
QKV = (QUERY_HEADS + 2 * KV_HEADS) * HEAD_SIZE
COLD_BYTES = 200 * 10**6  # a timing rotates through this much data, so that L2 doesn't hold it

Run = Callable[[Tensor], object]


class Case(NamedTuple):
    name: str
    data: Tensor  # the largest operand, which `ours` and `theirs` take
    moved_bytes: int
    flops: int
    ours: Run
    theirs: Sequence[Run]


def projections(ops: CudaOps) -> Iterator[Case]:
    matrices = {"qkv": (QKV, HIDDEN), "output": (HIDDEN, HIDDEN), "gate_up": (2 * MLP, HIDDEN)}
    matrices |= {"down": (HIDDEN, MLP), "head": (VOCAB, HIDDEN)}
    for tokens, names in ((1, matrices), (32, matrices), (256, ["gate_up"]), (8192, ["gate_up"])):
        for name in names:
            weight, x = _randn(*matrices[name]), _randn(tokens, matrices[name][1])
            work = (weight.nbytes, 2 * tokens * weight.numel())
            plain = [partial(functional.linear, x)]
            label = f"{name}, {tokens} token" + "s" * (tokens > 1)
            yield Case(label, weight, *work, partial(_linear, ops, x), plain)


def _linear(ops: CudaOps, x: Tensor, matrix: Tensor) -> Tensor:
    return ops.linear(x, Weight(matrix))


def attention(ops: CudaOps) -> Iterator[Case]:
    for count, keys in ((1, 128), (1, 1024), (1, 32_768), (32, 640), (256, 896)):
        yield _attention_case(ops, "decode", count, 1, keys)
    for count, keys in ((8, 2048), (1, 32_768)):
        yield _attention_case(ops, "prompt", count, keys, keys)


def _attention_case(ops: CudaOps, kind: str, count: int, rows: int, keys: int) -> Case:
    kv, batch = _paged(ops, count, rows, keys)
    q = _randn(count * rows, QUERY_HEADS, HEAD_SIZE)

    def unpaged(backend: SDPBackend, kv: Tensor) -> Tensor:
        k, v = kv.view(2, count, KV_HEADS, keys, HEAD_SIZE)
        # One row's query group attends as several rows, so that each key is read once.
        heads = q.view(count, QUERY_HEADS if rows > 1 else KV_HEADS, -1, HEAD_SIZE)
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(
                heads, k, v, is_causal=rows > 1, enable_gqa=True
            )

    backends = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)
    return Case(
        f"{kind} attention, {count} x {keys}",
        kv,
        kv.nbytes,
        4 * q.numel() * (keys - rows // 2),
        lambda kv: ops.attention(q, kv, batch),
        [partial(unpaged, backend) for backend in backends],
    )


def elementwise(ops: CudaOps, tokens: int = 8192) -> Iterator[Case]:
    x, norm = _randn(tokens, HIDDEN), Norm(_randn(HIDDEN), 1e-5)
    yield Case(
        f"add_rms_norm, {tokens} tokens",
        x,
        4 * x.nbytes,
        0,
        lambda values: ops.add_rms_norm(values, x, norm),
        [lambda values: functional.rms_norm(values.add_(x), [HIDDEN], norm.weight, norm.eps)],
    )
    gate_up = _randn(tokens, 2 * MLP)
    halves: list[Run] = [lambda both: functional.silu(both[:, :MLP]) * both[:, MLP:]]
    moved = gate_up.nbytes * 3 // 2
    silu = partial(ops.activate, activation=SILU)
    yield Case(f"activate, {tokens} tokens", gate_up, moved, 0, silu, halves)

    kv, batch = _paged(ops, 1, tokens, tokens)
    qkv, turns = _randn(tokens, QKV), _randn(tokens, HEAD_SIZE // 2, 2).float()
    heads = Heads(turns, turns)
    ours, plain = (
        partial(o.rope_and_cache, heads=heads, kv=kv, batch=batch) for o in (ops, ReferenceOps())
    )
    yield Case(f"rope_and_cache, {tokens} tokens", qkv, 2 * qkv.nbytes, 0, ours, [plain])

    ids = torch.randint(VOCAB, (tokens,), dtype=torch.int32, device="cuda")
    yield Case(
        f"begin_step, {tokens} tokens",
        _randn(VOCAB, HIDDEN),
        2 * x.nbytes,
        0,
        lambda table: ops.begin_step(ids, ids, Weight(table), 1, batch),
        [partial(functional.embedding, ids)],
    )


def sampling(ops: CudaOps, rows: int = 256) -> Iterator[Case]:
    logits = 2 * _randn(rows, VOCAB)
    chosen = torch.zeros(rows, dtype=torch.int32, device="cuda")

    def ours(temperature: float, top_p: float) -> Run:
        settings = np.array(
            [(n, temperature, top_p, 0, 0, 0, n) for n in range(rows)], SAMPLING_ROW
        )
        words = torch.from_numpy(settings.view(np.int32).reshape(rows, -1)).cuda()
        return partial(ops.sample, settings=words, last_tokens=chosen.clone(), out=chosen)

    def draw(weights: Tensor) -> Tensor:
        return (weights / torch.empty_like(weights).exponential_()).argmax(1)

    def draw_from_nucleus(logits: Tensor) -> Tensor:
        ordered, order = logits.sort(descending=True)
        weights = (ordered / 0.6).softmax(1, dtype=torch.float32)
        return order.gather(1, draw(weights * (weights.cumsum(1) - weights < 0.9))[:, None])

    cases: dict[str, tuple[Run, Run]] = {
        "sample, greedy": (ours(0, 1), lambda x: x.argmax(1)),
        "sample": (ours(0.6, 1), lambda x: draw((x / 0.6).softmax(1, dtype=torch.float32))),
        "sample, top-p": (ours(0.6, 0.9), draw_from_nucleus),
        "log_probabilities, top 5": (
            lambda x: ops.log_probabilities(x, chosen, 5),
            lambda x: x.log_softmax(1, dtype=torch.float32).topk(5),
        ),
    }
    for name, (run, plain) in cases.items():
        yield Case(f"{name}, {rows} rows", logits, logits.nbytes, 0, run, [plain])


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _paged(ops: CudaOps, count: int, rows: int, keys: int) -> tuple[Tensor, Batch]:
    """`count` sequences on scattered pages, and a batch of the last `rows` of each."""
    tables = np.random.default_rng(0).permutation(count * keys // PAGE_TOKENS).reshape(count, -1)
    spans = Spans(*np.array([(n, keys - rows, rows) for n in range(count)], np.int32).T)
    positions, slots = count_up(spans.starts, spans.lengths), spans.slots.repeat(rows)
    cache_rows = tables[slots, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    words, kernels, _ = ops.planner(AttentionKind(QUERY_HEADS, KV_HEADS, HEAD_SIZE)).plan_attention(
        spans
    )
    arrays = (positions, slots, cache_rows, tables, words)
    a, b, c, d, work = (torch.from_numpy(np.ascontiguousarray(x, np.int32)).cuda() for x in arrays)
    return _randn(tables.size, KV_HEADS, 2, PAGE_TOKENS, HEAD_SIZE), Batch(
        a, b, c, d, work, kernels
    )


def _seconds(ops: CudaOps, run: Run, copies: Sequence[Tensor]) -> float:
    """Of one launch among many in a graph: the median of five replays."""

    def run_all() -> None:
        for copy in copies:
            run(copy)

    run_all()  # torch's kernels set themselves up on first use, which no graph can hold
    replay, times = ops.graphs.capture(run_all), []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        replay(0)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / len(copies))
    return float(np.median(times))


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__).parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    warnings.filterwarnings("ignore", ".*attention", UserWarning)  # why a backend declines a case
    ops = CudaOps()
    bandwidth, flop_rate = measure_card()
    # pelton's kernels don't depend on this, and torch's get their fastest setting back.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
    limits = f"{bandwidth / 1e9:,.0f} GB/s and {flop_rate / 1e12:,.0f} TFLOP/s"
    print(f"{torch.cuda.get_device_name()}: {limits}\n")
    print("| Kernel | µs | Rate | Of the limit | torch, µs |\n|---|---|---|---|---|")
    for group in (projections, attention, elementwise, sampling):
        for case in group(ops):
            count = min(64, max(2, math.ceil(COLD_BYTES / case.data.nbytes)))
            copies = [case.data.clone() for _ in range(count)]
            seconds, theirs = _seconds(ops, case.ours, copies), math.inf
            for run in case.theirs:
                with suppress(RuntimeError):
                    theirs = min(theirs, _seconds(ops, run, copies))
            reading, computing = case.moved_bytes / bandwidth, case.flops / flop_rate
            rate = f"{case.moved_bytes / seconds / 1e9:,.0f} GB/s"
            if computing > reading:
                rate = f"{case.flops / seconds / 1e12:,.0f} TFLOP/s"
            share = f"{max(reading, computing) / seconds:.0%}"
            print(
                f"| {case.name} | {seconds * 1e6:,.1f} | {rate} | {share} | {theirs * 1e6:,.1f} |"
            )


if __name__ == "__main__":
    main()
