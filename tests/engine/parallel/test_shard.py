"""What a rank holds of a checkpoint, and which sizes are refused."""

import pytest
import torch

from pelton_common.errors import StartupError
from pelton_engine.model.loading.checkpoint import Checkpoint
from pelton_engine.options import EngineOptions
from pelton_engine.parallel.leader import choose_backend
from pelton_engine.parallel.shard import Shard
from tests.checkpoints import save_checkpoint
from tests.engine.reference import make_engine


def test_a_rank_is_given_views_of_its_slices_and_together_they_are_the_checkpoint(tmp_path):
    whole = Checkpoint(save_checkpoint(tmp_path, "qwen2"))
    sources, cpu = [whole, *(Shard(whole, rank, 2) for rank in range(2))], torch.device("cpu")
    for piece in (piece for parameter in whole.table.values() for piece in parameter.pieces):
        name, (tensor, *parts) = piece.name, [source.read(piece, cpu) for source in sources]
        if "norm" in name:
            assert all(part.equal(tensor) for part in parts)
            continue
        assert torch.cat(parts, dim=int("o_proj" in name or "down_proj" in name)).equal(tensor)
        assert parts[1].storage_offset() > 0, "it is a copy, not a view of the mapped file"


@pytest.mark.parametrize("ranks", [0, -2, 4, 24])
def test_a_size_that_does_not_divide_the_heads_is_refused_with_those_that_do(tmp_path, ranks):
    save_checkpoint(tmp_path, hidden_size=96, num_attention_heads=12, num_key_value_heads=6)
    with pytest.raises(StartupError, match=rf"parallel {ranks} .* 6 KV heads; .* 1, 2, 3, 6, 12$"):
        make_engine(tmp_path, tensor_parallel=ranks)


def test_gpus_use_nccl_and_each_rank_needs_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert choose_backend(EngineOptions(tensor_parallel=2)) == "nccl"
    assert choose_backend(EngineOptions(tensor_parallel=4, device="cpu")) == "gloo"
    with pytest.raises(StartupError, match="4 needs a GPU for each rank, and found 2"):
        choose_backend(EngineOptions(tensor_parallel=4))
