"""Prometheus metrics. Workers write theirs to PROMETHEUS_MULTIPROC_DIR, and a scrape sums them."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from pelton.v1.engine_pb2 import GetEngineInfoResponse

_SECONDS = [float(f"{digits}e{power}") for power in range(-3, 3) for digits in (1, 2.5, 5)]

REQUESTS = Counter("pelton_requests", "Generation calls that ended", ["protocol", "outcome"])
RESUMED = Counter("pelton_resumed", "Completions carried over from a lost engine")
PROMPT_TOKENS = Counter("pelton_prompt_tokens", "Prompt tokens, once for each completion")
CACHED_TOKENS = Counter("pelton_cached_tokens", "Prompt tokens that came from the prefix cache")
GENERATED_TOKENS = Counter("pelton_generated_tokens", "Generated tokens passed on to clients")
QUEUE_TIME = Histogram("pelton_queue_seconds", "Wait in the engine's queue", buckets=_SECONDS)
FIRST_TOKEN_TIME = Histogram("pelton_first_token_seconds", "Time to first token", buckets=_SECONDS)
TOKEN_TIME = Histogram("pelton_token_seconds", "A call's mean time per token", buckets=_SECONDS)
REQUEST_TIME = Histogram("pelton_request_seconds", "Time of a successful call", buckets=_SECONDS)

# A series that appears with its first event would have that event missed by `rate()`.
for _protocol in ("grpc", "http"):
    for _outcome in ("ok", "cancelled", "invalid_argument", "resource_exhausted", "unavailable"):
        REQUESTS.labels(_protocol, _outcome)


def scrape(engine: GetEngineInfoResponse | None) -> bytes:
    registry = CollectorRegistry()
    MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    registry.register(_EngineCollector(engine))
    return generate_latest(registry)


class _EngineCollector(Collector):
    def __init__(self, info: GetEngineInfoResponse | None) -> None:
        self._info = info

    def collect(self) -> Iterator[Metric]:
        info = self._info
        yield GaugeMetricFamily("pelton_engine_up", "Whether the engine answers", info is not None)
        if info is None:
            return
        kv_use = info.used_pages / max(1, info.total_pages)
        for name, router_name, meaning, value in (
            ("requests_running", "num_requests_running", "Completions running", info.running),
            ("requests_waiting", "num_requests_waiting", "Completions queued", info.waiting),
            ("kv_cache_usage_ratio", "kv_cache_usage_perc", "Share of KV pages in use", kv_use),
        ):
            yield GaugeMetricFamily(f"pelton_{name}", meaning, value)
            # Kubernetes' inference routers look for these names unless told otherwise.
            yield GaugeMetricFamily(f"vllm:{router_name}", meaning, value)
        yield CounterMetricFamily("pelton_preemptions", "Sequences preempted", info.preemptions)
        yield CounterMetricFamily("pelton_drafted_tokens", "Guesses checked", info.drafted_tokens)
        accepted = info.accepted_draft_tokens
        yield CounterMetricFamily("pelton_accepted_draft_tokens", "Guesses kept", accepted)
