"""Makes a process of the engine fail at a named point. A file says where and how, for one time."""

import errno
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

VARIABLE = "FAULT_FILE"


def reach(point, on_progress=None):
    path, wanted = Path(os.environ.get(VARIABLE, "")), []
    with suppress(OSError):
        *wanted, fault = path.read_text().split()
    if " ".join(wanted) != point:
        return
    path.unlink()
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "full":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    elif fault == "hang":
        time.sleep(600)
    elif fault == "crawl":
        for _ in range(30):
            time.sleep(0.1)
            on_progress()


def lay_in_journal():
    """Adds a point before and after each of the journal's two steps."""
    from pelton_engine.service.control.journal import Journal

    def with_points(name, method):
        def run(*arguments):
            reach(f"before {name}")
            method(*arguments)
            reach(f"after {name}")

        return run

    for name in ("stage", "commit"):
        setattr(Journal, name, with_points(name, getattr(Journal, name)))
