"""Addresses and ports. Standard library only."""

import socket

from pelton_common.errors import StartupError


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bind(host: str, port: int, *, shared: bool = False) -> socket.socket:
    """Bind a TCP socket. Several `shared` ones may hold one port and split its connections."""
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
    try:
        sock.bind((host, port))
    except (OSError, OverflowError) as error:
        sock.close()
        raise StartupError(
            f"cannot listen on {address(host, port)} ({error}): choose another port or host"
        ) from None
    return sock


def check_port(host: str, port: int) -> None:
    """Refuse a port that is taken, which a server that shares its port would join silently."""
    bind(host, port).close()
