"""Every op in plain torch, on any device."""

from pelton_kernels.reference.attention import ReferenceAttention
from pelton_kernels.reference.deltanet import ReferenceDeltaNet
from pelton_kernels.reference.encoder import ReferenceEncoder
from pelton_kernels.reference.lora import ReferenceLora
from pelton_kernels.reference.mamba import ReferenceMamba
from pelton_kernels.reference.moe import ReferenceMoe
from pelton_kernels.reference.sampling import ReferenceSampling


class ReferenceOps(
    ReferenceLora,
    ReferenceMoe,
    ReferenceAttention,
    ReferenceDeltaNet,
    ReferenceMamba,
    ReferenceSampling,
    ReferenceEncoder,
):
    pass
