"""What a client can tell from a server's address."""

from ipaddress import ip_address


def is_local(address: str) -> bool:
    """Whether HOST:PORT, with or without gRPC's scheme, names this machine."""
    target = (
        address.rpartition("/")[2].removeprefix("dns:").removeprefix("ipv4:").removeprefix("ipv6:")
    )
    host = target.rpartition(":")[0].strip("[]").lower()
    try:
        ip = ip_address(host)
    except ValueError:
        return host == "localhost"
    return ip.is_loopback or ip.is_unspecified
