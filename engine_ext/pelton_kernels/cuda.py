"""The ops on an NVIDIA GPU, in bf16."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from pelton_kernels import build, cuda_attention, cuda_plans
from pelton_kernels.cuda_attention import (
    DECODE_ITEM_WORDS,
    MAX_DECODE_ITEMS,
    MAX_DECODE_SPAN,
    PROMPT_ITEM_WORDS,
    STRANDS,
    no_work,
)
from pelton_kernels.ops import Ops
from pelton_kernels.types import (
    Batch,
    Heads,
    Ints,
    LogProbabilities,
    MaskBoard,
    Norm,
    Residual,
    Spans,
)

_DEVICE = torch.device("cuda")
_SPARE_DECODE_ITEMS = 16  # a recorded launch has blocks for this many segments beyond one a row
_MIXED_DECODE_ITEMS = 256  # and for no more than this beside prompts, which have most of the rows


class _Output(IntEnum):
    STORE = 0
    ADD = 1
    GATE = 2


class CudaOps(Ops):
    graph_sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 257, 16), 320, 384, 448, 512)
    prompt_graph_sizes = (16, 32, 64, 96, *range(128, 512, 64), *range(512, 2049, 128))

    def __init__(
        self, query_heads: int, kv_heads: int, head_size: int, widths: Iterable[int] = ()
    ) -> None:
        _check_sizes(query_heads, kv_heads, head_size, widths)
        build.load("cuda")
        self._kernels: Any = torch.ops.pelton_cuda
        # Without split-K, cuBLASLt sums in the same order as our kernels.
        self._kernels.prefer_cublaslt()
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
        multiprocessors = torch.cuda.get_device_properties().multi_processor_count
        self.card = cuda_plans.Card(multiprocessors, self._kernels.has_tile_projection())
        self._group = query_heads // kv_heads
        self._item_pairs = self._kernels.prompt_item_pairs(head_size)
        partial_floats = query_heads * STRANDS * (head_size + 4)
        self._partials = torch.empty(MAX_DECODE_ITEMS, partial_floats, device="cuda")
        self._arrivals = torch.zeros(MAX_DECODE_ITEMS, kv_heads, dtype=torch.int32, device="cuda")
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._first_graph: torch.cuda.CUDAGraph | None = None  # a pool ends with its last graph
        self._capture_stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def is_repeatable(self, weights: Sequence[Tensor]) -> bool:
        """Our kernels agree by construction. Whether cuBLAS agrees with them has to be tried."""
        generator = torch.Generator("cuda").manual_seed(0)
        for weight in weights:
            x = _empty(512, weight.shape[1]).normal_(generator=generator)
            few = self.linear(x[:16], weight)
            if not all(self.linear(x[:n], weight)[:16].equal(few) for n in (33, 64, 128, 256, 512)):
                return False
        return True

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._capture_stream):
            step()  # cuBLAS and the driver set themselves up on first use, which no graph can hold
            graph.capture_begin(self._graph_pool)
            step()
            graph.capture_end()
        torch.cuda.synchronize()
        self._first_graph = self._first_graph or graph
        graph.replay()  # the first replay uploads the graph
        return graph.replay

    def share(self, memory: Tensor) -> Tensor:
        self._kernels.pin(memory)
        shared = memory.view(memory.shape)
        weakref.finalize(shared, self._kernels.unpin, memory).atexit = False
        return shared

    def plan_attention(self, spans: Spans) -> tuple[Ints, ...]:
        longest = MAX_DECODE_SPAN
        decode = cuda_attention.decode_work(spans, longest)
        if decode is None:
            decode, longest = no_work(DECODE_ITEM_WORDS), 0
        return decode, cuda_attention.prompt_work(spans, longest + 1, self._group, self._item_pairs)

    def blank_attention_work(self, rows: int) -> tuple[Ints, ...]:
        # A block has the pairs of at least one row, so there are no more blocks than rows.
        return no_work(DECODE_ITEM_WORDS, MAX_DECODE_ITEMS), no_work(PROMPT_ITEM_WORDS, rows)

    def plan_recorded_attention(self, spans: Spans | None) -> tuple[Ints, ...] | None:
        if spans is None:
            return (no_work(DECODE_ITEM_WORDS, MAX_DECODE_ITEMS),)
        if spans.lengths.max() > MAX_DECODE_SPAN:
            return None
        decode = cuda_attention.decode_work(spans, MAX_DECODE_SPAN)
        return None if decode is None else (decode,)

    def begin_step(
        self, tokens: Tensor, last_tokens: Tensor, table: Tensor, batch: Batch
    ) -> Tensor:
        out = _empty(len(tokens), table.shape[1])
        rows = (batch.positions, batch.slots, batch.cache_rows)
        self._kernels.begin_step(tokens, last_tokens, *rows, batch.block_tables, table, out)
        return out

    def linear(self, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        if (plan := self._plan(x, weight)) is None:
            return super().linear(x, weight, out)
        out = _empty(len(x), len(weight)) if out is None else out
        self._kernels.project(x, weight, None, 0.0, plan, _Output.STORE, out)
        return out

    def add_rms_norm(self, stream: Residual, norm: Norm) -> Tensor:
        out = torch.empty_like(stream.values)
        self._kernels.add_rms_norm(stream.values, stream.pending, norm.weight, norm.eps, out)
        stream.pending = None
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        out = _empty(len(gate_up), gate_up.shape[1] // 2)
        self._kernels.silu_mul(gate_up, out)
        return out

    def rope_and_cache(self, qkv: Tensor, heads: Heads, kv: Tensor, batch: Batch) -> Tensor:
        norms: tuple[Any, ...] = (None, None, 0.0)
        if heads.query_norm is not None and heads.key_norm is not None:
            norms = (heads.query_norm.weight, heads.key_norm.weight, heads.query_norm.eps)
        q, destination = _heads_destination(qkv.shape[1], heads, kv, batch)
        self._kernels.rope_and_cache(qkv, *norms, q, *destination)
        return q

    def attention(self, q: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        out = _empty(len(q), q.shape[1] * q.shape[2])
        shared = (q, kv, batch.block_tables, out)
        decode, *prompt = batch.attention_work
        has_prompts = bool(prompt) and len(prompt[0]) > 1
        if len(decode) > 1:
            expected = min(len(decode) - 1, len(q) + _SPARE_DECODE_ITEMS)
            if has_prompts:
                expected = min(expected, _MIXED_DECODE_ITEMS)
            self._kernels.decode_attention(
                *shared, decode, expected, self._partials, self._arrivals
            )
        if has_prompts:
            self._kernels.prompt_attention(*shared, prompt[0])
        return out

    def fetch_masks(
        self, board: MaskBoard, wanted: Tensor, patience: float
    ) -> tuple[Tensor, Tensor]:
        allowed = wanted.new_empty(len(wanted), board.masks.shape[1])
        late = wanted.new_empty(len(wanted), dtype=torch.bool)
        self._kernels.fetch_masks(*board, wanted, patience, allowed, late)
        return allowed, late

    def sample(
        self,
        logits: Tensor,
        settings: Tensor,
        last_tokens: Tensor,
        out: Tensor,
        allowed: Tensor | None = None,
    ) -> None:
        self._kernels.sample(_aligned(logits), allowed, settings, last_tokens, out)

    def log_probabilities(self, logits: Tensor, chosen: Tensor, count: int) -> LogProbabilities:
        out = LogProbabilities(
            logits.new_empty(len(logits), dtype=torch.float32),
            chosen.new_empty(len(logits), count),
            logits.new_empty(len(logits), count, dtype=torch.float32),
        )
        self._kernels.log_probabilities(_aligned(logits), chosen, *out)
        return out

    def project_qkv(
        self, stream: Residual, norm: Norm, weight: Tensor, heads: Heads, kv: Tensor, batch: Batch
    ) -> Tensor:
        # A head's norm needs the whole head, which no thread of a projection holds.
        if heads.query_norm is not None or not (fused := self._fuse(stream, norm, weight)):
            return super().project_qkv(stream, norm, weight, heads, kv, batch)
        q, destination = _heads_destination(len(weight), heads, kv, batch)
        self._kernels.project_heads(*fused, q, *destination)
        return q

    def project_gated(self, stream: Residual, norm: Norm, weight: Tensor) -> Tensor:
        if not (fused := self._fuse(stream, norm, weight)):
            return super().project_gated(stream, norm, weight)
        out = _empty(len(stream.values), len(weight) // 2)
        self._kernels.project(*fused, _Output.GATE, out)
        return out

    def project_into(self, stream: Residual, x: Tensor, weight: Tensor) -> None:
        if (plan := self._plan(x, weight)) is None:
            return super().project_into(stream, x, weight)
        self._kernels.project(x, weight, None, 0.0, plan, _Output.ADD, stream.values)

    def project_logits(self, stream: Residual, norm: Norm, weight: Tensor, out: Tensor) -> None:
        if not (fused := self._fuse(stream, norm, weight)):
            return super().project_logits(stream, norm, weight, out)
        self._kernels.project(*fused, _Output.STORE, out)

    def _plan(self, x: Tensor, weight: Tensor, normed: bool = False) -> tuple[int, ...] | None:
        outputs, inputs = weight.shape
        product = cuda_plans.Product(x.shape[0], outputs, inputs, normed, weight.itemsize == 1)
        return cuda_plans.plan_projection(self.card, product)

    def _fuse(self, stream: Residual, norm: Norm, weight: Tensor) -> tuple[Any, ...]:
        """The leading arguments of a projection kernel; empty if cuBLAS takes this product."""
        normed = stream.pending is None and cuda_plans.fuses_norm(self.card, *stream.values.shape)
        if (plan := self._plan(stream.values, weight, normed)) is None:
            return ()
        if normed:
            return stream.values, weight, norm.weight, norm.eps, plan
        return self.add_rms_norm(stream, norm), weight, None, 0.0, plan


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=_DEVICE)


def _heads_destination(
    width: int, heads: Heads, kv: Tensor, batch: Batch
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    _, kv_heads, _, _, head_size = kv.shape
    q = _empty(batch.positions.shape[0], width // head_size - 2 * kv_heads, head_size)
    return q, (kv, heads.bias, heads.turns, batch.positions, batch.cache_rows)


def _aligned(logits: Tensor) -> Tensor:
    """The kernels read 8 logits at a time."""
    if logits.stride(0) % 8 == 0:
        return logits
    return torch.nn.functional.pad(logits, (0, -logits.shape[1] % 8))[:, : logits.shape[1]]


def _check_sizes(query_heads: int, kv_heads: int, head_size: int, widths: Iterable[int]) -> None:
    if head_size not in (64, 128):
        problem = f"heads of size 64 or 128, not {head_size}"
    elif query_heads > 8 * kv_heads:
        problem = f"at most 8 query heads per KV head, not {query_heads // kv_heads}"
    elif odd := [width for width in widths if width % 64]:
        problem = f"hidden and MLP sizes that are multiples of 64, not {odd[0]}"
    else:
        return
    raise build.KernelError(f"the GPU kernels take {problem}; this model runs with --device cpu")
