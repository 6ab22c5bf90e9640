"""The line that a busy service logs about its load."""

import asyncio
import logging
import time
from collections.abc import Sequence

from pelton.v1.engine_pb2 import CacheTier
from pelton_tokenizer.engine_client.link import EngineLink
from pelton_tokenizer.telemetry import metrics

log = logging.getLogger(__name__)

_SECONDS = 10.0


async def log_load(link: EngineLink) -> None:
    """Until cancelled. Every worker counts, so that another can go on when the speaker ends."""
    generated_before, since = await asyncio.to_thread(metrics.generated_tokens), time.monotonic()
    engine = None
    while True:
        await asyncio.sleep(_SECONDS)
        before, engine = engine or link.info, await link.fetch_info()
        total, now = await asyncio.to_thread(metrics.generated_tokens), time.monotonic()
        generated, seconds = _growth(generated_before, total), now - since
        generated_before, since = total, now
        if engine is None or before is None or not metrics.is_speaker():
            continue
        prefilled = _growth(before.prefilled_tokens, engine.prefilled_tokens)
        cached = _growth(before.cached_tokens, engine.cached_tokens)
        # A sequence gets one token from each of its steps, and the drafts that were kept.
        steps = generated - _growth(before.accepted_draft_tokens, engine.accepted_draft_tokens)
        if prefilled or generated or engine.running or engine.waiting:
            fields = {
                "prompt_tokens_per_second": round(prefilled / seconds, 1),
                "generated_tokens_per_second": round(generated / seconds, 1),
                "tokens_per_step": round(generated / steps, 2) if steps > 0 else 0,
                "running": engine.running,
                "waiting": engine.waiting,
                "kv_cache_usage": round(metrics.kv_cache_usage(engine), 3),
                "cache_hit_ratio": round(cached / max(1, cached + prefilled), 3),
                **_tier_fields(before.cache_tiers, engine.cache_tiers),
                "state": engine.state,
            }
            log.info("load", extra={"fields": fields})


def _tier_fields(before: Sequence[CacheTier], now: Sequence[CacheTier]) -> dict[str, float]:
    fields = {}
    for old, new in zip(before, now, strict=False):
        evicted = _growth(old.evicted_bytes, new.evicted_bytes)
        fields[f"{new.name}_hit_tokens"] = _growth(old.hit_tokens, new.hit_tokens)
        fields[f"{new.name}_mb"] = round(new.stored_bytes / 1e6)
        fields[f"{new.name}_evicted_mb"] = round(evicted / 1e6)
    return fields


def _growth(before: float, now: float) -> float:
    """A counter that has fallen has started again from 0."""
    return now - before if now >= before else now
