"""Every op in plain torch, on any device."""

from collections.abc import Callable, Sequence

from pelton_kernels.reference.attention import ReferenceAttention
from pelton_kernels.reference.deltanet import ReferenceRecurrence
from pelton_kernels.reference.lora import ReferenceLowRank
from pelton_kernels.reference.moe import ReferenceExperts
from pelton_kernels.reference.sampling import ReferenceSampling
from pelton_kernels.types import StepShape


class ReferenceOps(
    ReferenceLowRank,
    ReferenceExperts,
    ReferenceAttention,
    ReferenceRecurrence,
    ReferenceSampling,
):
    step_shapes: Sequence[StepShape] = ()

    def record(self, step: Callable[[], None]) -> Callable[[int], None]:
        return lambda _live_rows: step()
