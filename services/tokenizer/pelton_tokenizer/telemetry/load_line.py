"""The line that a busy service logs about its load."""

import asyncio
import logging
import time

from pelton_tokenizer.engine_client.link import EngineLink
from pelton_tokenizer.telemetry import metrics

log = logging.getLogger(__name__)

_SECONDS = 10.0
_COUNTERS = ("pelton_prompt_tokens", "pelton_cached_tokens", "pelton_generated_tokens")


async def log_load(link: EngineLink) -> None:
    """Until cancelled. Every worker counts, so that another can go on when the speaker ends."""
    before, since = await asyncio.to_thread(metrics.totals, _COUNTERS), time.monotonic()
    while True:
        await asyncio.sleep(_SECONDS)
        totals, now = await asyncio.to_thread(metrics.totals, _COUNTERS), time.monotonic()
        prompt, cached, generated = (max(0, a - b) for a, b in zip(totals, before, strict=True))
        before, since, seconds = totals, now, now - since
        engine = await link.fetch_info() if metrics.is_speaker() else None
        if engine is not None and (prompt or generated or engine.running or engine.waiting):
            fields = {
                "prompt_tokens_per_second": round(prompt / seconds, 1),
                "generated_tokens_per_second": round(generated / seconds, 1),
                "running": engine.running,
                "waiting": engine.waiting,
                "kv_cache_usage": round(metrics.kv_cache_usage(engine), 3),
                "cache_hit_ratio": round(cached / max(1, prompt), 3),
            }
            log.info("load", extra={"fields": fields})
