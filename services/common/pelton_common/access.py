"""Who may call a service, and how its connections are secured. Standard library only."""

import hmac
from dataclasses import dataclass, field

from pelton_common.errors import Code, RequestError

# The gRPC methods that change what is served.
CHANGES = frozenset(("UpdateWeights", "LoadAdapter", "UnloadAdapter", "Pause", "Resume"))


@dataclass(frozen=True, slots=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    tls_cert: str | None = None  # PEM files: this service's certificate chain and its key
    tls_key: str | None = None
    tls_client_ca: str | None = None  # set: callers need a certificate signed by this authority
    control_key: str | None = field(default=None, repr=False)  # opens all, and alone the changes
    health_port: int | None = None  # set: health is there too, with no TLS

    def check(self, *authorizations: str | bytes, changes: bool = False) -> None:
        """Refuse a call unless one of these `authorization` headers carries a key that opens it."""
        if _carries(authorizations, self.control_key):
            return
        has_api_key = _carries(authorizations, self.api_key)
        if changes and self.control_key:
            message = "a change of what is served needs the server's --control-key"
            code = Code.PERMISSION_DENIED if has_api_key else Code.UNAUTHENTICATED
            raise RequestError(f"{message}: send `authorization: Bearer KEY`", code)
        if self.api_key and not has_api_key:
            message = "missing or wrong API key: send `authorization: Bearer KEY`"
            raise RequestError(message, Code.UNAUTHENTICATED)


def _carries(authorizations: tuple[str | bytes, ...], key: str | None) -> bool:
    for header in authorizations:
        scheme, _, given = (header.encode() if isinstance(header, str) else header).partition(b" ")
        if key and scheme.lower() == b"bearer" and hmac.compare_digest(given, key.encode()):
            return True
    return False
