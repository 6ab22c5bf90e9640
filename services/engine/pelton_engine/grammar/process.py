"""A grammar process, which serves one worker. It ends when its channel closes.

In the loop's process, loading the vocabulary would hold the GIL for seconds, and a grammar that
crashed llguidance would take every request with it.
"""

import gc
import os
import socket
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

from pelton_common import heap
from pelton_common.channel import Channel
from pelton_common.children import attach
from pelton_engine.grammar.bitmasks import Bitmasks
from pelton_engine.grammar.matchers import Compiler
from pelton_engine.grammar.messages import Begin, Ping, Rejected, VocabularySource
from pelton_engine.grammar.worker import Worker

# Far more than a sandbox has, since llguidance recurses. Only what it touches is ever resident.
_STACK_BYTES = 256 << 20


def serve(channels: list[Channel], bitmasks: Bitmasks, source: VocabularySource) -> None:
    try:
        compiler = Compiler(source)
    except Exception as error:  # llguidance documents no type for a vocabulary it cannot use
        _refuse_all(_fork_workers(channels), str(error))
        return
    heap.release()
    gc.freeze()  # a collection would copy the pages that the workers share
    worker = Worker(_fork_workers(channels), bitmasks, compiler)
    ThreadPoolExecutor(1).submit(worker.serve).result()  # for the sake of its stack


def _fork_workers(channels: list[Channel]) -> Channel:
    """Returns in a process for each channel, and they all share the vocabulary's memory."""
    warnings.filterwarnings("ignore", ".*multi-threaded")  # the keeper's thread holds no lock
    own = next((each for each in channels[1:] if not os.fork()), channels[0])
    for channel in channels:
        if channel is not own:
            channel.socket.close()
    return own


def _refuse_all(channel: Channel, error: str) -> None:
    for message in channel:
        if isinstance(message, Begin):
            channel.send(Rejected(message.ticket, error))
        elif isinstance(message, Ping):
            channel.send(message)


def main() -> None:
    parent = attach()
    threading.stack_size(_STACK_BYTES)
    try:
        source, rows, bitmasks_descriptor, *descriptors = next(iter(parent))
        channels = [Channel(socket.socket(fileno=descriptor)) for descriptor in descriptors]
        serve(channels, Bitmasks(rows, source.size, bitmasks_descriptor), source)
    except ConnectionError:
        os._exit(0)  # without waiting for the compilers


if __name__ == "__main__":
    main()
