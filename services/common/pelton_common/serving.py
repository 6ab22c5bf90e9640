"""A gRPC server as both services run it: limits, keepalive, access, health and reflection."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse
from grpc_reflection.v1alpha import reflection

from pelton_common.access import CHANGES, Access
from pelton_common.errors import RequestError, StartupError
from pelton_common.network import address, check_port

MAX_REQUEST_BYTES = 16 << 20
_PENDING_CALLS = 1 << 16  # past its default of 1,000, gRPC drops a burst of calls unseen

_HEALTH = "grpc.health.v1.Health"


class GrpcServer:
    """Add servicers to `.server`, then `start()`. Health is NOT_SERVING until `set_serving`."""

    def __init__(
        self,
        host: str,
        port: int,
        services: Sequence[str],
        access: Access,
        *,
        max_request_bytes: int = MAX_REQUEST_BYTES,
        shared_port: bool = False,
        on_refusal: Callable[[str, RequestError], None] = lambda _method, _error: None,
    ) -> None:
        if not shared_port:  # whoever starts several servers on one port checks it first
            check_port(host, port)
        has_key = access.api_key or access.control_key
        self.server = grpc.aio.server(
            interceptors=[_RequireKey(access, on_refusal)] if has_key else [],
            options=[
                ("grpc.so_reuseport", int(shared_port)),
                ("grpc.max_receive_message_length", max_request_bytes),
                ("grpc.server.max_pending_requests", _PENDING_CALLS),
                ("grpc.server.max_pending_requests_hard_limit", _PENDING_CALLS),
                ("grpc.server_max_unrequested_time_in_server", 3600),  # or it cancels them at 30 s
                # Clients may ping as they like; one that has vanished is noticed within a minute.
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.max_ping_strikes", 0),
                ("grpc.keepalive_time_ms", 30_000),
                ("grpc.keepalive_timeout_ms", 30_000),
            ],
        )
        self._services = ("", *services)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        reflection.enable_server_reflection([*services, _HEALTH], self.server)
        _listen(self.server, address(host, port), access)
        self._servers = [self.server]
        if access.health_port:
            self._servers.append(self._health_server(host, access.health_port, shared_port))

    async def start(self) -> None:
        await self.set_serving(False)
        for server in self._servers:
            await server.start()

    async def set_serving(self, serving: bool, service: str | None = None) -> None:
        """Set the health of one service, or of the whole server and all its services."""
        status = HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING
        for name in self._services if service is None else [service]:
            await self._health.set(name, status)

    async def stop(self, grace: float) -> None:
        """Refuse new calls, give running ones `grace` seconds, then cancel them."""
        await self._health.enter_graceful_shutdown()
        await asyncio.gather(*(server.stop(grace) for server in self._servers))

    def _health_server(self, host: str, port: int, shared_port: bool) -> grpc.aio.Server:
        """A kubelet's gRPC probe speaks no TLS, and none of its probes has a certificate."""
        if not shared_port:
            check_port(host, port)
        server = grpc.aio.server(options=[("grpc.so_reuseport", int(shared_port))])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        _listen(server, address(host, port), Access())
        return server


def _listen(server: grpc.aio.Server, where: str, access: Access) -> None:
    try:
        if access.tls_cert and access.tls_key:
            authority = read_pem(access.tls_client_ca) if access.tls_client_ca else None
            credentials = grpc.ssl_server_credentials(
                [(read_pem(access.tls_key), read_pem(access.tls_cert))],
                root_certificates=authority,
                require_client_auth=authority is not None,
            )
            server.add_secure_port(where, credentials)
        else:
            server.add_insecure_port(where)
    except RuntimeError:
        raise StartupError(f"cannot listen on {where}: check the port and TLS files") from None


def read_pem(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}") from None


async def abort(context: grpc.aio.ServicerContext[Any, Any], error: RequestError) -> NoReturn:
    """End a call with the error as its status."""
    # The message travels as metadata, which peers drop past 8 KiB, percent-encoded.
    await context.abort(grpc.StatusCode[error.code.name], error.message[:600])


class _RequireKey(grpc.aio.ServerInterceptor):
    def __init__(self, access: Access, on_refusal: Callable[[str, RequestError], None]) -> None:
        self._access = access
        self._on_refusal = on_refusal

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        headers = dict(handler_call_details.invocation_metadata)
        method = handler_call_details.method
        try:
            if not method.startswith(f"/{_HEALTH}/"):
                changes = method.rpartition("/")[2] in CHANGES
                self._access.check(headers.get("authorization", ""), changes=changes)
        except RequestError as error:
            self._on_refusal(method, error)
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, error))
        return await continuation(handler_call_details)


async def _refuse(error: RequestError, requests: object, context: Any) -> NoReturn:
    await abort(context, error)
