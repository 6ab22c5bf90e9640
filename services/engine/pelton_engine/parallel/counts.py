"""Which numbers of ranks a model takes."""

import sys

from pelton_common.errors import StartupError
from pelton_engine.model.spec import ModelSpec


def check_ranks(spec: ModelSpec, ranks: int) -> None:
    heads, sizes = spec.attention, spec.rank_counts
    if ranks not in sizes:
        raise StartupError(
            f"--tensor-parallel {ranks} does not divide the model's heads evenly: it has "
            f"{heads.query_heads} query heads and {heads.kv_heads} KV heads; use one of "
            f"{', '.join(map(str, sizes))}"
        )
    if ranks > 1 and sys.platform != "linux":
        raise StartupError("--tensor-parallel needs Linux")
