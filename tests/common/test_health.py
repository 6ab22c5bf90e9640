"""The health service, as a client of the standard protocol meets it."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from pelton_common.access import Access
from pelton_common.serving import GrpcServer
from tests.server import free_port

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


@asynccontextmanager
async def served():
    port = free_port()
    server = GrpcServer("127.0.0.1", port, ["some.Service"], Access())
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel, asyncio.timeout(10):
            yield server, HealthStub(channel)
    finally:
        await server.stop(0)


@pytest.mark.parametrize("service", ["", "some.Service"])
def test_a_watcher_hears_every_change_while_others_come_and_go(service):
    async def run():
        async with served() as (server, stub):
            staying = stub.Watch(HealthCheckRequest(service=service))
            assert (await staying.read()).status == NOT_SERVING
            for status in (SERVING, NOT_SERVING, SERVING):
                leaving = stub.Watch(HealthCheckRequest(service=service))
                await leaving.read()
                leaving.cancel()
                await stub.Check(HealthCheckRequest())  # by when the server has seen it leave
                await server.set_serving(status == SERVING)
                assert (await staying.read()).status == status
            stopping = asyncio.create_task(server.stop(5))
            assert (await staying.read()).status == NOT_SERVING
            staying.cancel()
            await stopping

    asyncio.run(run())


def test_an_unknown_service_is_reported_as_the_protocol_says():
    async def run():
        async with served() as (_, stub):
            request = HealthCheckRequest(service="other.Service")
            assert (await stub.Watch(request).read()).status == HealthCheckResponse.SERVICE_UNKNOWN
            with pytest.raises(grpc.aio.AioRpcError) as refusal:
                await stub.Check(request)
            assert refusal.value.code() is grpc.StatusCode.NOT_FOUND

    asyncio.run(run())
