"""The engine service: a gRPC front with no torch, and the loop process behind it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from pelton_engine.front.child import EngineFailure, LoopProcess
from pelton_engine.options import EngineOptions, ServiceOptions

if TYPE_CHECKING:
    from pelton.v1.engine_pb2 import GetEngineInfoResponse

__all__ = ["EngineFailure", "serve"]


def serve(
    options: EngineOptions,
    service: ServiceOptions,
    on_ready: "Callable[[GetEngineInfoResponse], None] | None" = None,
) -> None:
    """Serves until SIGINT, or until SIGTERM and the end of the requests that were running.

    Raises StartupError if the engine cannot start, and EngineFailure if its loop dies or hangs.
    """
    with LoopProcess(options) as child:
        from pelton_engine.front.server import run  # while the child imports torch

        run(child, service, on_ready)
