"""Prometheus metrics. Workers write theirs to PROMETHEUS_MULTIPROC_DIR, and a scrape sums them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest, values
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from pelton.v1.engine_pb2 import GetEngineInfoResponse
from pelton_tokenizer.telemetry.metrics_folder import MetricsFolder

_PATH = os.environ.get("PROMETHEUS_MULTIPROC_DIR")  # the supervisor sets it for its workers
_FOLDER = MetricsFolder(Path(_PATH)) if _PATH else None
if _FOLDER is not None:
    values.ValueClass = values.MultiProcessValue(_FOLDER.writer_name)  # type: ignore[no-untyped-call]

_SECONDS = [float(f"{digits}e{power}") for power in range(-3, 3) for digits in (1, 2.5, 5)]

REQUESTS = Counter("pelton_requests", "Calls of the model that ended", ["protocol", "outcome"])
REFUSALS = Counter("pelton_refusals", "Other calls that were refused", ["protocol", "outcome"])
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
    for _outcome in ("invalid_argument", "not_found", "permission_denied", "unauthenticated"):
        REFUSALS.labels(_protocol, _outcome)


def mend_files() -> None:
    """If this worker's files were deleted, start new ones. Its counters start again from 0."""
    with suppress(OSError):  # then at the next try
        if _FOLDER is not None and _FOLDER.renew_if_damaged():
            RESUMED.inc(0)  # any use of a metric opens them all


def is_speaker() -> bool:
    return _FOLDER is None or _FOLDER.is_speaker()


def generated_tokens() -> float:
    """Summed over the workers."""
    families = _FOLDER.read() if _FOLDER else ()
    counters = (family for family in families if family.name == "pelton_generated_tokens")
    return sum(sample.value for counter in counters for sample in counter.samples)


def kv_cache_usage(engine: GetEngineInfoResponse) -> float:
    return engine.used_pages / max(1, engine.total_pages)


def scrape(engine: GetEngineInfoResponse | None) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Collector(engine))
    return generate_latest(registry)


_TIER_METRICS: list[tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str]] = [
    (GaugeMetricFamily, "capacity_bytes", "The size of a tier of the KV cache"),
    (GaugeMetricFamily, "stored_bytes", "What a tier holds"),
    (CounterMetricFamily, "hit_tokens", "Prompt tokens that came from a tier"),
    (CounterMetricFamily, "evicted_bytes", "What a tier has evicted"),
]


class _Collector(Collector):
    def __init__(self, info: GetEngineInfoResponse | None) -> None:
        self._info = info

    def collect(self) -> Iterator[Metric]:
        yield from _FOLDER.read() if _FOLDER else ()
        info = self._info
        yield GaugeMetricFamily("pelton_engine_up", "Whether the engine answers", info is not None)
        if info is None:
            return
        kv_use = kv_cache_usage(info)
        for name, router_name, meaning, value in (
            ("requests_running", "num_requests_running", "Completions running", info.running),
            ("requests_waiting", "num_requests_waiting", "Completions queued", info.waiting),
            ("kv_cache_usage_ratio", "kv_cache_usage_perc", "Share of KV pages in use", kv_use),
        ):
            yield GaugeMetricFamily(f"pelton_{name}", meaning, value)
            # Kubernetes' inference routers look for these names unless told otherwise.
            yield GaugeMetricFamily(f"vllm:{router_name}", meaning, value)
        yield CounterMetricFamily("pelton_preemptions", "Sequences preempted", info.preemptions)
        prefilled = info.prefilled_tokens
        yield CounterMetricFamily("pelton_prefilled_tokens", "Prompt tokens computed", prefilled)
        yield CounterMetricFamily("pelton_drafted_tokens", "Drafts checked", info.drafted_tokens)
        accepted = info.accepted_draft_tokens
        yield CounterMetricFamily("pelton_accepted_draft_tokens", "Drafts kept", accepted)
        for kind, name, meaning in _TIER_METRICS:
            family = kind(f"pelton_kv_tier_{name}", meaning, labels=["tier"])
            for tier in info.cache_tiers:
                family.add_metric([tier.name], getattr(tier, name))
            yield family
