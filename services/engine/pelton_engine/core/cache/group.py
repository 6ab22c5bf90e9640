"""What the cache asks of layers that keep something other than every page.

A group has a pool of its own. It sets aside what a sequence will hold when that is admitted, and
whenever its full pages grow, so laying a step out never fails.
"""

from typing import NamedTuple, Protocol

from pelton_engine.core.cache.pool import PagePool
from pelton_engine.core.plan import PAGE_TOKENS
from pelton_engine.core.sequence import Sequence
from pelton_engine.core.step import PlannedStep

SPARE_SHARE = 8  # one in so many of a group's units may keep a prefix that no request ended at
_REWRITTEN_TOKENS = 8  # the next turn may drop this many from a prompt's end, such as "<think>\n"


def prompt_pages(sequence: Sequence) -> int:
    """Those that its session's next turn is likely to begin with, whatever it does to the reply."""
    return max(0, len(sequence.request.prompt_ids) - _REWRITTEN_TOKENS) // PAGE_TOKENS


class Wait(NamedTuple):
    """In place of a prefix: another sequence is computing a longer one."""

    producer: Sequence


class Kind(Protocol):
    """The full pages, or a group: all that eviction and the tiers know of either.

    Prefixes are counted in pages, and `sequence.keys` has a key for each page of one.
    """

    pool: PagePool

    def parts(self, pages: int) -> range:
        """The pages whose keys name the units that it takes to go on from so many."""


class CacheGroup(Kind, Protocol):
    total: int  # units in its pool

    @property
    def used(self) -> int:
        """Units that sequences, uncommitted steps or loads hold, or that are set aside for them."""

    def restorable(self, sequence: Sequence, pages: int) -> int | Wait:
        """The longest prefix, up to `pages`, that it can go on from."""

    def needs(self, sequence: Sequence, pages: int) -> int:
        """By how much `used` would grow if the sequence were admitted after that prefix."""

    def admit(self, sequence: Sequence, pages: int, found: int) -> None:
        """It starts after `pages`, though the full pages had `found`. It has its slot."""

    def grow(self, sequence: Sequence, pages: int) -> bool:
        """Sets aside what the sequence needs to have so many full pages, if there is room."""

    def expect(self, producer: Sequence, pages: int) -> None:
        """Another sequence waits to go on from so many of the producer's pages."""

    def lay_out(self, step: PlannedStep) -> object:
        """What the runner needs for the step's spans, which are final, as plain data.

        A span may be followed by one that starts as far back as its sequence's last known token.
        What the step reads or writes must not be handed to another of its spans.
        """

    def commit(self, step: PlannedStep) -> None:
        """The oldest uncommitted step has run, and its sequences' full pages are published."""

    def release(self, sequence: Sequence) -> None:
        """It stops running. It has no span in a step that is still being planned."""

    def abandon(self) -> None:
        """The uncommitted steps may never have run. Every sequence is about to be released."""
