"""Finds pages that already hold a prefix, by a hash chained over its salt, tokens and images."""

from collections.abc import Iterator
from hashlib import sha256
from weakref import WeakValueDictionary

from pelton_engine.core.cache.group import Wait
from pelton_engine.core.cache.pool import PagePool
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.core.sequence import Sequence
from pelton_engine.core.vision.image import keys_starting_between


class PrefixCache:
    """Pages are hashed one at a time as they are needed, so a cold prompt starts after one hash."""

    def __init__(self, pool: PagePool, enabled: bool) -> None:
        self.pool = pool
        self._enabled = enabled
        # Each running sequence claims the next page it will publish. That is the very page at
        # which another sequence with the same prefix first misses.
        self._claims: dict[bytes, Sequence] = {}
        # By its first key: the sequence that last hashed a prefix, whose keys others may borrow.
        self._lenders: WeakValueDictionary[bytes, Sequence] = WeakValueDictionary()

    def parts(self, pages: int) -> range:
        return range(pages)

    def match(self, sequence: Sequence, ahead: Sequence | None = None) -> list[int] | Wait:
        """The pages that a waiting sequence can reuse, unless more are being computed.

        So they are if the one `ahead` of it, which is about to start, lacks the same page.
        """
        reusable = sequence.reusable // PAGE_TOKENS if self._enabled else 0
        # It goes on from where it last looked, so that waiting does not walk the whole prefix.
        first = max(0, len(sequence.keys) - 1)
        pages = self._walk(sequence, first, reusable, ahead)
        if first and not isinstance(pages, Wait):
            return self._walk(sequence, 0, reusable, ahead)
        return pages

    def publish(self, sequence: Sequence, written: int) -> None:
        """Keys the full pages among the first `written` positions, and claims the next."""
        self.drop_claim(sequence)
        first = sequence.published // PAGE_TOKENS
        count = min(written, len(sequence.tokens)) // PAGE_TOKENS  # accepted drafts follow later
        sequence.published = count * PAGE_TOKENS
        if not self._enabled:
            return
        if count and not first:
            self._lenders.setdefault(_key(sequence, 0), sequence)
        for index in range(first, count):
            self.pool.set_key(sequence.pages[index], _key(sequence, index))
        if sequence.published + PAGE_TOKENS <= sequence.computable:
            self._claims.setdefault(_key(sequence, count), sequence)

    def drop_claim(self, sequence: Sequence) -> None:
        index = sequence.published // PAGE_TOKENS
        if index < len(sequence.keys) and self._claims.get(sequence.keys[index]) is sequence:
            del self._claims[sequence.keys[index]]

    def _walk(
        self, sequence: Sequence, first: int, end: int, ahead: Sequence | None
    ) -> list[int] | Wait:
        pages: list[int] = []
        if first < end and self.pool.find(_key(sequence, first)) is not None:
            keys = sequence.keys
            keys += _common_keys(sequence, self._lenders.get(keys[0], sequence))
            pages = self.pool.find_run(keys[first:end])
            if first + len(pages) == len(keys) < end:  # it is about to hash further
                self._lenders[keys[0]] = sequence
        for index in range(first + len(pages), end):
            key = _key(sequence, index)
            if (page := self.pool.find(key)) is not None:
                pages.append(page)
                continue
            claimant = self._claims.get(key)
            if ahead and not claimant and key in ahead.keys[index : index + 1]:
                claimant = ahead
            if not claimant or claimant.priority > sequence.priority:  # it may not get to it soon
                return pages
            return Wait(claimant)
        return pages


def page_keys(sequence: Sequence, first: int, end: int) -> Iterator[bytes]:
    """Hashed as they are asked for. The keys before `first` must be known."""
    yield from sequence.keys[first:end]
    for index in range(max(first, len(sequence.keys)), end):
        yield _key(sequence, index)


def _common_keys(sequence: Sequence, lender: Sequence) -> list[bytes]:
    """The lender's keys that come next for the sequence. Comparing is far quicker than hashing."""
    known = len(sequence.keys)
    if len(lender.keys) <= known or lender.keys[known - 1] != sequence.keys[-1]:
        return []
    return lender.keys[known : sequence.common_pages(lender, known, len(lender.keys))]


def _key(sequence: Sequence, index: int) -> bytes:
    """The key of a full page. Those of the pages before it must have been asked for."""
    keys = sequence.keys
    if index == len(keys):
        # Two hashes of the salt: no salt can then pose as the key and tokens of another's page.
        parent = keys[-1] if keys else _hash(_hash(sequence.request.cache_salt.encode()))
        start = index * PAGE_TOKENS
        content = sequence.tokens[start : start + PAGE_TOKENS].tobytes()
        if images := sequence.request.images:
            content += keys_starting_between(images, start, start + PAGE_TOKENS)
        keys.append(_hash(parent + content))
    return keys[index]


def _hash(content: bytes) -> bytes:
    return sha256(content).digest()
