"""Orders the accesses to memory that processes share. Standard library only."""

from threading import Lock


def fence() -> None:
    """Other cores see no access that follows this before one that precedes it.

    x86 keeps stores in order anyway, and loads. Arm does so only across a release and a later
    acquire, and a lock is Python's one way to those.
    """
    lock = Lock()
    with lock:
        pass
    with lock:
        pass
