"""The plain data that passes between the scheduler and what copies its cache to and from tiers.

A unit is a page or a snapshot. Its kind is 0 for the full pages, and then counts the cache groups.
"""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple, Protocol

DEVICE, HOST, DISK = "device", "host", "disk"


class TierSizes(NamedTuple):
    unit_bytes: Sequence[int] = ()  # by kind, over all ranks
    host_units: Sequence[int] = ()  # by kind; empty without a host tier
    disk_bytes: int = 0


class Action(Enum):
    STORE = "store"
    LOAD = "load"
    FIND = "find"  # the full pages' keys only as far as the first that is missing


class Copy(NamedTuple):
    """It follows every step that has been launched. No later step waits for it."""

    number: int
    tier: str
    action: Action
    kind: int
    units: Sequence[int]  # on the device
    places: Sequence[Any]  # of each: an index on the host, a key on the disk


class Copies(NamedTuple):
    # By kind: units that are about to be written to, so that no earlier copy may use them.
    withdrawn: Sequence[Sequence[int]]
    started: Sequence[Copy]


class Copied(NamedTuple):
    number: int
    done: Sequence[bool]  # for each place
    stored_bytes: int = 0  # the disk's, which has a ledger of its own
    evicted_bytes: int = 0
    lacks_memory: bool = False  # the host's: it can grow no further


class Copier(Protocol):
    def start(self, copies: Copies) -> None:
        """Before the step that was planned with them is launched."""

    def finished(self, timeout: float) -> list[Copied]:
        """Each copy once. It waits for so many seconds if there is none."""
