"""Reads pickled options, prints the trial's findings, and exits with 1 if any is a failure."""

import faulthandler
import logging
import pickle
import sys

from pelton_common.errors import StartupError
from pelton_engine.runtime.device import choose_device
from pelton_engine.self_test import REFUSED
from pelton_engine.trial import Line, examine
from pelton_kernels.audit import Audit

_GPU_SECONDS = 600  # after which a kernel is taken to hang


def main() -> int:
    options, audit = pickle.load(sys.stdin.buffer), Audit()
    logging.disable(logging.WARNING)  # the real start gives the same notes
    faulthandler.enable()
    if choose_device(options)[0].type == "cuda":
        faulthandler.dump_traceback_later(_GPU_SECONDS, exit=True)
    try:
        lines = list(examine(options, audit))
    except StartupError as error:
        print(error)
        return REFUSED
    except Exception:
        print(Line(False, "a crash", f"in or after {audit.running or 'loading'}"))
        raise
    print(*lines, sep="\n")
    return 0 if all(line.passes for line in lines) else 1


if __name__ == "__main__":
    sys.exit(main())
