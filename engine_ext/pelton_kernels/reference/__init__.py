"""Every op in plain torch, on any device."""

from collections.abc import Callable, Sequence

from pelton_kernels.reference.attention import ReferenceAttention
from pelton_kernels.reference.deltanet import ReferenceDeltaNet
from pelton_kernels.reference.lora import ReferenceLora
from pelton_kernels.reference.moe import ReferenceMoe
from pelton_kernels.reference.sampling import ReferenceSampling
from pelton_kernels.types import StepShape


class ReferenceOps(
    ReferenceLora,
    ReferenceMoe,
    ReferenceAttention,
    ReferenceDeltaNet,
    ReferenceSampling,
):
    step_shapes: Sequence[StepShape] = ()

    def capture(self, step: Callable[[], None]) -> Callable[[int], None]:
        return lambda _live_rows: step()
