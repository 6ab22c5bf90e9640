"""The ops on an NVIDIA GPU, in bf16."""

import torch

from pelton_kernels import build
from pelton_kernels.cuda.attention import CudaAttention
from pelton_kernels.cuda.attention_encoder import CudaEncoderAttention
from pelton_kernels.cuda.encoder import CudaEncoder
from pelton_kernels.cuda.gemm import cublas
from pelton_kernels.cuda.gemm.dense_plans import Card
from pelton_kernels.cuda.graphs import CudaGraphs
from pelton_kernels.cuda.moe import CudaMoe
from pelton_kernels.cuda.native import kernels
from pelton_kernels.cuda.recurrent import CudaRecurrent
from pelton_kernels.cuda.sampling import CudaSampling
from pelton_kernels.types import PAGE_TOKENS, AttentionKind

_HEAD_SIZES = (64, 96, 128, 256, 512)
_NORMED_HEAD_SIZES = (64, 128, 256, 512)  # a head's lanes must be a power of two to sum its squares
_MAX_GROUP = 16
_WIDTH_MULTIPLE = 64


class CudaOps(
    CudaMoe, CudaAttention, CudaRecurrent, CudaSampling, CudaEncoder, CudaEncoderAttention
):
    def __init__(self) -> None:
        build.load("cuda")
        card = Card(
            torch.cuda.get_device_properties().multi_processor_count, kernels.has_sm90_kernels()
        )
        if not card.hopper:
            cublas.forbid_split_sums()
        CudaMoe.__init__(self, card)
        CudaAttention.__init__(self, card.multiprocessors)
        self.graphs = CudaGraphs(rehearses=not card.hopper)


def check_sizes(hidden_size: int, kind: AttentionKind, head_norms: bool) -> None:
    query_heads, kv_heads, head_size, window = kind
    sizes = _NORMED_HEAD_SIZES if head_norms else _HEAD_SIZES
    cure = "--device cpu"
    if head_size not in sizes:
        heads = "heads with norms" if head_norms else "heads"
        problem = f"{heads} of size {' or '.join(map(str, sizes))}, not {head_size}"
    elif query_heads > _MAX_GROUP * kv_heads:
        problem = f"at most {_MAX_GROUP} query heads per KV head, not {query_heads // kv_heads}"
        cure = "a --tensor-parallel that repeats its KV heads, or with --device cpu"
    elif odd := [n for n in (hidden_size, query_heads * head_size) if n % _WIDTH_MULTIPLE]:
        problem = f"hidden and attention sizes that are multiples of 64, not {odd[0]}"
    elif window and window < PAGE_TOKENS:
        problem = f"a sliding window of at least {PAGE_TOKENS} tokens, not {window}"
    else:
        return
    raise build.KernelError(f"the GPU kernels take {problem}; this model runs with {cure}")
