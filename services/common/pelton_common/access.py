"""Who may call a service, and how its connections are secured. Standard library only."""

import hmac
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    tls_cert: str | None = None  # PEM files: this service's certificate chain and its key
    tls_key: str | None = None
    tls_client_ca: str | None = None  # set: callers need a certificate signed by this authority

    def admits(self, authorization: str | bytes) -> bool:
        """Whether a call with this `authorization` header may go ahead."""
        if not self.api_key:
            return True
        header = authorization.encode() if isinstance(authorization, str) else authorization
        scheme, _, key = header.partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key, self.api_key.encode())
