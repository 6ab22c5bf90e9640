"""On Arm, a mask and its stamp keep their order only if a fence stands between them."""

import torch

from pelton_engine.grammar import bitmasks
from pelton_engine.grammar.bitmasks import Board, Stamp
from pelton_kernels.reference import sampling
from pelton_kernels.types import MaskBoard


def test_a_mask_is_written_before_the_fence_and_its_stamp_after(monkeypatch):
    board, seen = Board(1, 32), []
    monkeypatch.setattr(bitmasks, "fence", lambda: seen.append((board.masks[0, 0], board.stamp(0))))
    board.post(0, Stamp(1, 2), b"\x05")
    assert seen == [(5, (0, 0))] and board.stamp(0) == (1, 2)


def test_a_stamp_is_read_before_the_fence_and_its_mask_after(monkeypatch):
    board = Board(1, 32)
    monkeypatch.setattr(sampling, "fence", lambda: board.post(0, Stamp(1, 2), b"\x05"))
    shared = MaskBoard(torch.from_numpy(board.stamps), torch.from_numpy(board.masks))
    masks, late = sampling.ReferenceSampling().fetch_masks(shared, torch.tensor([[0, 1, 2]]), 0)
    assert late.item() and masks[0, 0] == 5
