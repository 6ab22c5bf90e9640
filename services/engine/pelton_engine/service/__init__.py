"""The engine service: a gRPC frontend with no torch, and the loop process behind it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from pelton_common.children import ChildProcess
from pelton_engine.options import EngineOptions, ServiceOptions
from pelton_engine.service.control.journal import Changes, Journal, SupervisorCopy

if TYPE_CHECKING:
    from pelton.v1.engine_pb2 import GetEngineInfoResponse

LOOP_MODULE = "pelton_engine.service.loop_process"


def serve(
    options: EngineOptions,
    service: ServiceOptions,
    on_ready: "Callable[[GetEngineInfoResponse], None] | None" = None,
    copy: SupervisorCopy | None = None,
) -> None:
    """Serves until SIGINT, or until SIGTERM and the end of the requests that were running.

    Raises StartupError if the engine cannot start, and EngineFailure if its loop dies or hangs.
    """
    journal = Journal(service.weights_journal, copy or SupervisorCopy())
    child = ChildProcess("the engine's loop", LOOP_MODULE)
    try:
        child.send((options, Changes() if service.weights_root is None else journal.changes))
        from pelton_engine.service.frontend.server import run  # while the child imports torch

        run(child, service, journal, frozenset(options.lora), on_ready)
    finally:
        child.end()  # the loop has nothing to save, and tearing torch down in order takes a second
