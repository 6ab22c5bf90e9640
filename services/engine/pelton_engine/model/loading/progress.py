"""Shows that a long load is getting on."""

import logging
import time
from collections.abc import Iterator

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5.0


def loading_layers(count: int) -> Iterator[int]:
    """Each layer's index. A load that is soon over says nothing."""
    started = said = time.monotonic()
    for index in range(count):
        if index and (now := time.monotonic()) - said >= _SECONDS_BETWEEN_LINES:
            said, left = now, (now - started) / index * (count - index)
            log.info("loaded %d of %d layers; about %.0f s to go", index, count, left)
        yield index
