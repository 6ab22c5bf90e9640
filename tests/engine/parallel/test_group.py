"""The collectives, with a thread for each rank."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pelton_engine.parallel.group import Group

RANKS = 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_sum_of_any_size_is_taken_in_order_of_rank_and_rounded_once(tmp_path, dtype):
    parts = torch.randn(RANKS, 700, 1001, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = (parts[0].float() + parts[1].float() + parts[2].float()).to(dtype)
    heights = (1, 5, 700)  # the last is added in shares, which are uneven

    def all_reduce(rank):
        group = Group("gloo", rendezvous.fileno(), rank, RANKS)
        return group, [group.all_reduce(parts[rank, :rows]) for rows in heights]

    with (tmp_path / "rendezvous").open("w+b") as rendezvous, ThreadPoolExecutor(RANKS) as threads:
        for _, sums in list(threads.map(all_reduce, range(RANKS))):
            assert all(map(torch.equal, sums, (expected[:rows] for rows in heights)))
