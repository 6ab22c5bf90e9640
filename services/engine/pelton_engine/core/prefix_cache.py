"""Finds pages that already hold a prefix, by a hash chained over its salt and its tokens."""

from hashlib import sha256

from pelton_engine.core.pages import PagePool
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.core.sequence import Sequence


class PrefixCache:
    """Pages are hashed one at a time as they are needed, so a cold prompt starts after one hash."""

    def __init__(self, pool: PagePool, enabled: bool) -> None:
        self._pool = pool
        self._enabled = enabled
        # Each running sequence claims the next page it will publish. That is the very page at
        # which another sequence with the same prefix first misses.
        self._claims: dict[bytes, Sequence] = {}

    def match(self, sequence: Sequence) -> list[int] | None:
        """The pages that a waiting sequence can reuse, or None if more are being computed."""
        pages: list[int] = []
        for index in range(sequence.first_logit_row // PAGE_TOKENS if self._enabled else 0):
            key = _key(sequence, index)
            page = self._pool.find(key)
            if page is None:
                return None if key in self._claims else pages
            pages.append(page)
        return pages

    def publish(self, sequence: Sequence, written: int) -> None:
        """Keys the full pages among the first `written` positions, and claims the next."""
        self.drop_claim(sequence)
        first = sequence.published // PAGE_TOKENS
        count = min(written, len(sequence.tokens)) // PAGE_TOKENS  # accepted drafts follow later
        sequence.published = count * PAGE_TOKENS
        if not self._enabled:
            return
        for index in range(first, count):
            self._pool.set_key(sequence.pages[index], _key(sequence, index))
        if sequence.published + PAGE_TOKENS <= sequence.computable:
            self._claims.setdefault(_key(sequence, count), sequence)

    def drop_claim(self, sequence: Sequence) -> None:
        index = sequence.published // PAGE_TOKENS
        if index < len(sequence.keys) and self._claims.get(sequence.keys[index]) is sequence:
            del self._claims[sequence.keys[index]]


def _key(sequence: Sequence, index: int) -> bytes:
    """The key of a full page. Those of the pages before it must have been asked for."""
    keys = sequence.keys
    if index == len(keys):
        # Two hashes of the salt: no salt can then pose as the key and tokens of another's page.
        parent = keys[-1] if keys else _hash(_hash(sequence.request.cache_salt.encode()))
        start = index * PAGE_TOKENS
        keys.append(_hash(parent + sequence.tokens[start : start + PAGE_TOKENS].tobytes()))
    return keys[index]


def _hash(content: bytes) -> bytes:
    return sha256(content).digest()
