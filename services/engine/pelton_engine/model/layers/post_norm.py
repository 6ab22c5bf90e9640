"""How a part's result joins the stream: as it is, or through a norm."""

from torch import Tensor

from pelton_engine.model.loading.loader import Loader
from pelton_kernels.ops import Ops
from pelton_kernels.types import PostNorm, Residual
from pelton_kernels.weights import Weight


def load_post_norm(load: Loader, index: int, part: str) -> PostNorm | None:
    """The last part of a layer also applies the layer's factor on the stream."""
    spec, layer = load.source.spec, load.source.spec.layers[index]
    if (key := f"{index}.{part}_post_norm") not in load.source.table:
        return None
    scales = layer.scales_stream and part == ("ple" if layer.ple_width else "feed_forward")
    scale = load.floats(f"{index}.stream_scale") if scales else None
    return PostNorm(load.norm(key, spec.norm_eps), scale)


def add_product(
    ops: Ops, stream: Residual, x: Tensor, weight: Weight, post_norm: PostNorm | None
) -> None:
    if post_norm:
        stream.pending, stream.post_norm = ops.all_reduce(ops.linear(x, weight)), post_norm
    else:
        ops.residual_gemm(stream, x, weight)
