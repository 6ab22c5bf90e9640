"""The process of a rank after the first. It launches the plans and runs the errands it is sent.

It sends only beats, its finished copies, and a StartupError if it cannot load.
"""

import gc
import time

from pelton_common.children import attach, start_beating
from pelton_common.errors import StartupError
from pelton_engine.core.copies import Copies
from pelton_engine.core.plan import StepPlan
from pelton_engine.parallel.processes import CAUSE_SECONDS


def main() -> None:
    leader = attach()
    gc.disable()  # importing torch goes faster without it
    from pelton_engine.parallel.rank import Setup

    gc.freeze()  # and a full collection of its objects would hold up every rank
    gc.enable()
    start_beating(leader)
    messages = iter(leader)
    try:
        rendezvous, rank = next(messages)
        setup: Setup = next(messages)
        runner, updater = setup.load(setup.join(rendezvous, rank))
        if runner.copier:
            runner.copier.report = leader.send
        for message in messages:
            if isinstance(message, StepPlan):
                runner.launch(message)
            elif isinstance(message, Copies):
                assert runner.copier
                runner.copier.start(message)
            else:
                message(updater)
    except StartupError as error:
        leader.send(error)
    except ConnectionError:
        time.sleep(CAUSE_SECONDS)  # if another rank is the cause, this one is ended meanwhile
        raise


if __name__ == "__main__":
    main()
