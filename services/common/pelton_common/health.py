"""gRPC's standard health service.

Older releases of grpcio-health-checking stop telling a service's watchers of changes once any of
them has left. Tokenizer workers are such watchers, and would miss their engine's start or drain.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer


class Health(HealthServicer):
    def __init__(self, services: Sequence[str]) -> None:
        self._serving = dict.fromkeys(services, False)
        self._changed = asyncio.Event()

    def set(self, services: Sequence[str], serving: bool) -> None:
        self._serving |= dict.fromkeys(services, serving)
        self._changed.set()
        self._changed = asyncio.Event()

    async def Check(
        self, request: HealthCheckRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> HealthCheckResponse:
        if request.service not in self._serving:
            await context.abort(grpc.StatusCode.NOT_FOUND)
        return self._report(request.service)

    async def Watch(
        self, request: HealthCheckRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[HealthCheckResponse]:
        told = None
        while True:
            changed = self._changed  # taken first, since a change may come while it sends
            if (report := self._report(request.service)) != told:
                yield (told := report)
            await changed.wait()

    def _report(self, service: str) -> HealthCheckResponse:
        if service not in self._serving:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self._serving[service] else "NOT_SERVING")
