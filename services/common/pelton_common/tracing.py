"""OpenTelemetry spans, exported when the standard OTLP endpoint variable is set."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from pelton_common.errors import StartupError

if TYPE_CHECKING:
    import opentelemetry.trace

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


class TraceSpan:
    def __init__(self, span: "opentelemetry.trace.Span") -> None:
        self._span = span
        ids = span.get_span_context()
        self.traceparent = f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"

    def end(self, attributes: Mapping[str, str | int | float], *, failed: bool = False) -> None:
        from opentelemetry.trace import StatusCode

        self._span.set_attributes({f"pelton.{name}": value for name, value in attributes.items()})
        if failed:
            self._span.set_status(StatusCode.ERROR)
        self._span.end()


class Tracer:
    """Without an endpoint it imports nothing, and `start` returns None."""

    def __init__(self, service: str) -> None:
        self._tracer = None
        if not any(map(os.environ.get, _ENDPOINT_VARIABLES)):
            return
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            raise StartupError(
                "an OTLP endpoint is set, but OpenTelemetry is missing: install the `tracing` extra"
            ) from None
        name = os.environ.get("OTEL_SERVICE_NAME", service)
        provider = TracerProvider(resource=Resource.create({"service.name": name}))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))  # flushes at exit
        self._tracer = provider.get_tracer("pelton")

    def start(self, name: str, traceparent: str) -> TraceSpan | None:
        """Start a span, under the W3C `traceparent` if that is valid."""
        if self._tracer is None:
            return None
        from opentelemetry.propagate import extract
        from opentelemetry.trace import SpanKind

        parent = extract({"traceparent": traceparent})
        return TraceSpan(self._tracer.start_span(name, parent, SpanKind.SERVER))
