"""What a model asks of the other tensor-parallel ranks."""

from torch import Tensor

from pelton_engine.model.loading.source import WeightSource


class Ranks:
    """As it stands, there is one. `parallel.group.Group` is several."""

    rank = 0
    size = 1

    def shard(self, whole: WeightSource) -> WeightSource:
        return whole

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        return [tensor]

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The first rank's values."""
        return tensor

    def least(self, count: int) -> int:
        return count
