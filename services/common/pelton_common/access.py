"""Who may call a service, and how its connections are secured. Standard library only."""

import hmac
from dataclasses import dataclass, field

from pelton_common.errors import Code, RequestError


@dataclass(frozen=True, slots=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    tls_cert: str | None = None  # PEM files: this service's certificate chain and its key
    tls_key: str | None = None
    tls_client_ca: str | None = None  # set: callers need a certificate signed by this authority

    def check(self, authorization: str | bytes) -> None:
        """Refuse a call unless this `authorization` header carries the key."""
        if not self.api_key:
            return
        header = authorization.encode() if isinstance(authorization, str) else authorization
        scheme, _, key = header.partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(key, self.api_key.encode()):
            message = "missing or wrong API key: send `authorization: Bearer KEY`"
            raise RequestError(message, Code.UNAUTHENTICATED)
