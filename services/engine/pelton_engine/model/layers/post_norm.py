"""How a part's result joins the stream: as it is, or through a norm."""

from torch import Tensor

from pelton_engine.model.loading.loader import Loader
from pelton_kernels.ops import Ops
from pelton_kernels.types import Closing, Residual
from pelton_kernels.weights import Weight


def load_closing(load: Loader, index: int, part: str) -> Closing | None:
    """The last part of a layer also applies the layer's factor on the stream."""
    spec, layer = load.source.spec, load.source.spec.layers[index]
    if (key := f"{index}.{part}_closing") not in load.source.table:
        return None
    scales = layer.scales_stream and part == ("input" if layer.input_width else "feed_forward")
    scale = load.floats(f"{index}.stream_scale") if scales else None
    return Closing(load.norm(key, spec.norm_eps), scale)


def add_product(
    ops: Ops, stream: Residual, x: Tensor, weight: Weight, closing: Closing | None
) -> None:
    if closing:
        stream.pending, stream.closing = ops.add_up(ops.linear(x, weight)), closing
    else:
        ops.project_into(stream, x, weight)
