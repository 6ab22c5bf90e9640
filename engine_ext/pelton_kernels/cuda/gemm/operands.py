"""The arguments of the four GEMM kernels, and the choice between them."""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from pelton_kernels.cuda.gemm import quant
from pelton_kernels.cuda.gemm.dense_plans import DensePlan
from pelton_kernels.cuda.gemm.quant_plans import QuantPlan
from pelton_kernels.cuda.native import kernels
from pelton_kernels.types import SILU, Activation, Norm, Pointwise
from pelton_kernels.weights import Weight


class Epilogue(IntEnum):
    STORE = 0
    ADD = 1
    GATE = 2
    ACTIVATE = 3
    HEADS = 4
    POINTWISE = 5


class Output(NamedTuple):
    """See launchers.h."""

    epilogue: Epilogue
    data: Tensor | None
    shares_x: bool = False
    activation: Activation | None = None
    bias: Tensor | None = None
    heads: tuple[object, object] | None = None  # where they go, and the keys to prefetch
    function: Pointwise = Pointwise.IDENTITY


def gated_output(out: Tensor, activation: Activation, bias: Tensor | None = None) -> Output:
    if activation == SILU and bias is None:
        return Output(Epilogue.GATE, out)
    return Output(Epilogue.ACTIVATE, out, False, activation, bias)


class Operands(NamedTuple):
    x: Tensor
    weight: Weight
    norm: Norm | None  # that the kernel applies to x. Only Hopper's can
    plan: tuple[int, ...]  # its type names the kernel
    next_weights: Tensor | None = None  # that Hopper's quantized GEMM prefetches

    def multiply(self, output: Output, experts: int = 1, groups: object = None) -> None:
        x, weight, norm, plan, next_weights = self
        if isinstance(plan, DensePlan):
            matrix = quant.dequantized(weight)
            kernels.dense_gemm_sm90((x, matrix, experts, groups), norm, output, plan)
        elif isinstance(plan, QuantPlan):
            gemm = (x, quant.fields(weight), experts, groups, norm, weight.quantizes_inputs)
            kernels.quant_gemm_sm90((*gemm, next_weights), output, plan)
        elif isinstance(plan, quant.QuantSm80Plan):
            kernels.quant_gemm_sm80(x, quant.fields(weight), experts, groups, output, plan)
        else:
            kernels.dense_gemm_sm80((x, quant.dequantized(weight), experts, groups), output)

    def pointwise(
        self, out: Tensor, function: Pointwise, experts: int = 1, groups: object = None
    ) -> Tensor:
        """With no bias. Only Hopper's dense kernel has this epilogue."""
        if isinstance(self.plan, DensePlan):
            self.multiply(Output(Epilogue.POINTWISE, out, function=function), experts, groups)
        else:
            self.multiply(Output(Epilogue.STORE, out), experts, groups)
            kernels.pointwise(out, None, function)
        return out
