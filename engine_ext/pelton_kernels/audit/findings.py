"""How far each op's rows were from the reference's, and whether rounding explains that."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pelton_kernels.audit.arguments import Arguments, caches, leaves
from pelton_kernels.types import Experts
from pelton_kernels.weights import FP8, Weight

# Of a row's length. One rounding to bf16 moves a value by up to 0.4%, and one to FP8 by 6%.
_TOLERANCE, _FP8_TOLERANCE = 0.03, 0.15
_REROUTED = 0.25  # the share of rows that may take other experts, after a near tie in the router
_SHORT_ROW = 0.1  # of the usual length. A shorter row's error is measured against this


@dataclass(slots=True)
class Finding:
    rows: int = 0
    wrong_rows: int = 0
    may_be_wrong: float = 0.0  # a share of the rows
    error: float = 0.0  # the largest
    call: str = ""  # that had it

    @property
    def passes(self) -> bool:
        return self.wrong_rows <= self.may_be_wrong * self.rows


class Findings(dict[str, Finding]):
    """By the op's name."""

    def add(
        self, op: str, call: str, arguments: Arguments, pairs: list[tuple[Tensor, Tensor]]
    ) -> None:
        """`pairs` has each tensor of the back end's beside the reference's."""
        finding = self.setdefault(op, Finding())
        if leaves(arguments, Experts):
            finding.may_be_wrong = _REROUTED
        each = [row_errors(*pair) for pair in pairs if pair[1].numel()]
        worst = max(each, key=lambda errors: float(errors.max()))
        finding.rows += len(worst)
        finding.wrong_rows += int((worst > _tolerance(arguments)).sum())
        if (error := float(worst.max())) >= finding.error:
            finding.error, finding.call = error, call


def row_errors(found: Tensor, expected: Tensor) -> Tensor:
    """The distance between each two rows, over the expected one's length. Integers must agree."""
    rows = len(expected) if expected.dim() else 1
    found, expected = found.reshape(rows, -1), expected.reshape(rows, -1)
    if not expected.is_floating_point():
        return (found != expected).any(1).float()
    found, expected = found.float(), expected.float()
    is_same = (found == expected) | (found.isnan() & expected.isnan())  # as unused memory is
    distances = torch.where(is_same, 0, found - expected).norm(dim=1)
    lengths = expected.nan_to_num(0, 0, 0).norm(dim=1)
    errors: Tensor = distances / lengths.clamp(min=_SHORT_ROW * float(lengths.median()) + 1e-20)
    return errors.nan_to_num(torch.inf, torch.inf)


def _tolerance(arguments: Arguments) -> float:
    rounds_inputs = any(weight.quantizes_inputs for weight in leaves(arguments, Weight))
    in_fp8 = rounds_inputs or any(cache.dtype == FP8 for cache in caches(arguments))
    return _FP8_TOLERANCE if in_fp8 else _TOLERANCE
