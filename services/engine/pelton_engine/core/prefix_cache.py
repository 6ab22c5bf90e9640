"""Finds pages that already hold a prefix, by a hash chained over its salt and its tokens."""

from hashlib import sha256

from pelton_engine.core.pages import PagePool
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.core.request import Request
from pelton_engine.core.sequence import Sequence


class PrefixCache:
    """Pages are hashed one at a time as they are needed, so a cold prompt starts after one hash."""

    def __init__(self, pool: PagePool, enabled: bool) -> None:
        self._pool = pool
        self._enabled = enabled
        # Each running sequence claims the next page it will publish. That is the very page at
        # which another sequence with the same prefix first misses.
        self._claims: dict[bytes, Sequence] = {}
        self._newest: tuple[Request, list[bytes]] | None = None  # and its prompt's keys

    def share_keys(self, sequence: Sequence) -> None:
        """A call's completions arrive in a row, and then hash their prompt once between them."""
        request = sequence.request
        if self._newest and _have_one_prompt(self._newest[0], request):
            sequence.keys = self._newest[1]
        self._newest = (request, sequence.keys)

    def match(self, sequence: Sequence, ahead: Sequence | None = None) -> list[int] | None:
        """The pages that a waiting sequence can reuse, or None if more are being computed.

        So they are if the one `ahead` of it, which is about to start, has the same prompt.
        """
        last_looked_at = len(sequence.keys) - 1  # so that waiting does not walk the whole prefix
        if last_looked_at > 0 and self._walk(sequence, last_looked_at) is None:
            return None
        pages = self._walk(sequence, 0)
        if pages is not None and ahead and ahead.keys is sequence.keys:
            return pages if len(pages) == self._reusable(sequence) else None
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

    def _reusable(self, sequence: Sequence) -> int:
        return sequence.first_logit_row // PAGE_TOKENS if self._enabled else 0

    def _walk(self, sequence: Sequence, first: int) -> list[int] | None:
        pages: list[int] = []
        keys, find = sequence.keys, self._pool.find
        for index in range(first, self._reusable(sequence)):
            key = keys[index] if index < len(keys) else _key(sequence, index)
            page = find(key)
            if page is None:
                claimant = self._claims.get(key)  # a less urgent one may not get to it soon
                return None if claimant and claimant.priority <= sequence.priority else pages
            pages.append(page)
        return pages


def _have_one_prompt(one: Request, other: Request) -> bool:
    return one.cache_salt == other.cache_salt and one.prompt_ids == other.prompt_ids


def _key(sequence: Sequence, index: int) -> bytes:
    """The key of a full page. Those of the pages before it must have been asked for."""
    keys = sequence.keys
    if index == len(keys):
        if index == len(sequence.request.prompt_ids) // PAGE_TOKENS:
            keys = sequence.keys = keys.copy()  # from here on, they are its own
        # Two hashes of the salt: no salt can then pose as the key and tokens of another's page.
        parent = keys[-1] if keys else _hash(_hash(sequence.request.cache_salt.encode()))
        start = index * PAGE_TOKENS
        keys.append(_hash(parent + sequence.tokens[start : start + PAGE_TOKENS].tobytes()))
    return keys[index]


def _hash(content: bytes) -> bytes:
    return sha256(content).digest()
