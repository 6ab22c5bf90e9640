"""GEMMs of many rows on cards other than Hopper.

Without split-K, cuBLASLt has been seen to sum in the order of our kernels. Nothing promises that,
so it is given only a few row counts, and each is tried at start.
"""

import os
from bisect import bisect_left

import torch
from torch import Tensor

from pelton_kernels.cuda.graphs import STEP_SHAPES
from pelton_kernels.cuda.native import empty
from pelton_kernels.cuda.rounding import round_up

_GRAPH_ROWS = sorted({shape.rows for shape in STEP_SHAPES})
_LARGE_MULTIPLE = 512


def forbid_split_sums() -> None:
    """For the whole process."""
    # torch calls this choice experimental, in a warning that bypasses Python's filters.
    with os.fdopen(os.dup(2)) as stderr, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            torch.backends.cuda.preferred_blas_library("cublaslt")
        finally:
            os.dup2(stderr.fileno(), 2)
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)


def padded_rows(rows: int) -> int:
    if rows > _GRAPH_ROWS[-1]:
        return round_up(rows, _LARGE_MULTIPLE)
    return _GRAPH_ROWS[bisect_left(_GRAPH_ROWS, rows)]


def multiply(x: Tensor, matrix: Tensor, out: Tensor) -> None:
    if (rows := padded_rows(len(x))) == len(x):
        torch.mm(x, matrix.T, out=out)
    else:
        padded = empty(rows, x.shape[1])
        padded[: len(x)] = x
        out.copy_(torch.mm(padded, matrix.T)[: len(x)])
