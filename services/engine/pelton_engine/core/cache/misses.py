"""Says why a prompt's prefix was not in the cache, from a record of those that have been.

The record is keyed as the pages are, from the salt on, so a request meets only its own salt's.
"""

import struct
from hashlib import sha256
from operator import itemgetter

from pelton_engine.core.output import Miss
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.core.sequence import Sequence
from pelton_engine.core.vision.image import images_between

_TOKEN_BYTES = 4
_PAGE = struct.Struct(f"{PAGE_TOKENS * _TOKEN_BYTES}s")
_LEAST_PAGES, _MOST_PAGES = 1 << 13, 1 << 18  # of a generation; a page takes about 200 bytes


class MissLog:
    def __init__(self, pool_pages: int) -> None:
        self._size = min(max(2 * pool_pages, _LEAST_PAGES), _MOST_PAGES)
        # By a page's key: the tokens that last followed it. The older half is forgotten at once.
        self._recent: dict[bytes | str, bytes] = {}
        self._older: dict[bytes | str, bytes] = {}

    def remember(self, sequence: Sequence) -> None:
        pages = sequence.published // PAGE_TOKENS
        keys: list[bytes | str] = [_root(sequence), *sequence.keys[:pages]]
        tokens = memoryview(sequence.tokens[: (pages + 1) * PAGE_TOKENS]).cast("B")
        whole, rest = tokens[: pages * _PAGE.size], tokens[pages * _PAGE.size :]
        if len(self._recent) >= self._size:
            self._recent, self._older = {}, self._recent
        self._recent.update(zip(keys, map(itemgetter(0), _PAGE.iter_unpack(whole)), strict=False))
        self._recent[keys[-1]] = bytes(rest)

    def explain(self, sequence: Sequence, found: int, restored: int) -> Miss | None:
        """Of its pages, the pool had `found`, and every cache group could restore `restored`."""
        start = found * PAGE_TOKENS
        if (
            found < sequence.reusable // PAGE_TOKENS
            and self._after(sequence.keys[found]) is not None
        ):
            return Miss("evicted", start)
        earlier = self._after(sequence.keys[found - 1] if found else _root(sequence)) or b""
        own = sequence.request.prompt_ids[start : start + PAGE_TOKENS]
        pairs = zip(own, memoryview(earlier).cast("i"), strict=False)
        if changed := next((at for at, (a, b) in enumerate(pairs, start) if a != b), 0):
            return Miss("changed", changed)
        if len(earlier) == _PAGE.size and found < sequence.reusable // PAGE_TOKENS:
            # The page has the same tokens and another key.
            for image in images_between(sequence.request.images, start, start + PAGE_TOKENS):
                if image.start >= start:
                    return Miss("changed", image.start)
        if restored < found:
            return Miss("incomplete", restored * PAGE_TOKENS)
        return Miss("new", 0) if not found and sequence.reusable >= PAGE_TOKENS else None

    def _after(self, key: bytes | str) -> bytes | None:
        return self._recent.get(key, self._older.get(key))


def _root(sequence: Sequence) -> str:
    """Text, which no page's key can equal."""
    return sha256(sequence.request.cache_salt.encode()).hexdigest()
