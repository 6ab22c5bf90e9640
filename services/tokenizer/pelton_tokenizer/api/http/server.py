"""uvicorn on the worker's own event loop and shared port."""

import math
import socket
import ssl
from contextlib import AbstractContextManager, nullcontext

import uvicorn
from starlette.types import ASGIApp

from pelton_common.access import Access
from pelton_common.errors import StartupError
from pelton_common.network import bind
from pelton_tokenizer.api.http.connection import Connection


class HttpServer:
    def __init__(self, app: ASGIApp, host: str, port: int, access: Access) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=8192,
            timeout_keep_alive=75,  # outlast the 60 s for which proxies reuse a connection
            ssl_certfile=access.tls_cert,
            ssl_keyfile=access.tls_key,
            ssl_ca_certs=access.tls_client_ca,
            ssl_cert_reqs=ssl.CERT_REQUIRED if access.tls_client_ca else ssl.CERT_NONE,
        )
        try:
            config.load()
        except OSError as error:
            raise StartupError(
                f"{access.tls_cert}, its key or the client authority cannot be used ({error}): "
                "give matching PEM files"
            ) from None
        self._server = _Server(config)
        self._socket: socket.socket = bind(host, port, shared=True)
        self._socket.listen(config.backlog)

    async def run(self) -> None:
        await self._server.serve([self._socket])

    def stop(self, seconds: float) -> None:
        self._server.config.timeout_graceful_shutdown = math.ceil(seconds)
        self._server.should_exit = True


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # the worker handles them, for both protocols
