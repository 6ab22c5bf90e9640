"""Tries each new grammar in another process, which unlike a thread can be limited and killed.

A schema of 40 characters can take llguidance ten seconds, and a chain of rules can overflow its
stack.
"""

import os
import resource
import signal
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from pelton_common.children import BEAT_SECONDS, ChildProcess, attach

CPU_SECONDS = 2.0
_MEMORY_BYTES = 512 << 20
_PATIENCE_SECONDS = 30.0  # on the clock, for a process that is frozen or gets no CPU
_LIGHT_SECONDS = 0.1  # a process that took longer holds memory, and is not used again
_VERDICTS = 4096
_TOO_COMPLEX = f"it is too complex to compile in {CPU_SECONDS:g} s and {_MEMORY_BYTES >> 20} MiB"


class Outline:
    """What a compile needs of a vocabulary, without the seconds that a real one takes to load."""

    bos_token_id = None

    def __init__(self, size: int, special_tokens: Mapping[int, bytes], end_id: int) -> None:
        self.tokens = [special_tokens.get(token, b"") for token in range(size)]
        self.tokens += [bytes([byte]) for byte in range(256)]
        self.special_token_ids = list(special_tokens)
        self.eos_token_id = end_id

    def __call__(self, text: bytes) -> list[int]:
        return [len(self.tokens) - 256 + byte for byte in text]


class Sandbox:
    """Any thread may call `check`. Each check that runs at one time has its own process."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._idle: deque[ChildProcess] = deque()
        self._verdicts: OrderedDict[bytes, bool] = OrderedDict()  # by hash: whether it passed
        self._lock = threading.Lock()

    def check(self, grammar: str, dropped: threading.Event) -> None:
        """Raises ValueError if it costs too much; ChildProcessError if `dropped`, or on a kill."""
        key = sha256(grammar.encode(errors="surrogatepass")).digest()
        if (passed := self._verdicts.get(key)) is None:
            try:
                passed = self._run(grammar, dropped)
            finally:
                if not self._idle:  # so that the next grammar need not wait for one to start
                    self._idle.append(self._start_process())
            with self._lock:
                self._verdicts[key] = passed
                if len(self._verdicts) > _VERDICTS:
                    self._verdicts.popitem(last=False)
        if not passed:
            raise ValueError(_TOO_COMPLEX)

    def shrink(self) -> None:
        """Ends all idle processes but one."""
        with suppress(IndexError):
            while len(self._idle) > 1:
                self._idle.popleft().end()

    def _run(self, grammar: str, dropped: threading.Event) -> bool:
        process = self._take_process()
        process.send(grammar)
        with suppress(ConnectionError):
            while not (seconds := process.channel.receive(BEAT_SECONDS)):
                if dropped.is_set() or process.count_beat() > _PATIENCE_SECONDS:
                    break
            else:
                process.note_life()
                if seconds[0] < _LIGHT_SECONDS:
                    self._idle.append(process)
                return True
        cause = process.end()
        if process.status == -signal.SIGKILL:  # which says nothing about the grammar
            raise ChildProcessError(cause)
        return False

    def _take_process(self) -> ChildProcess:
        with suppress(IndexError):
            while (process := self._idle.pop()).status is not None:
                process.end()
            return process
        return self._start_process()

    def _start_process(self) -> ChildProcess:
        process = ChildProcess("a grammar's sandbox", "pelton_engine.grammar.sandbox")
        process.send(self._outline)
        return process


def main() -> None:
    worker = attach()
    os.nice(5)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Rust announces an abort
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    messages = iter(worker)
    tokenizer = LLTokenizer(TokenizerWrapper(next(messages)))
    for grammar in messages:
        start = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # whose signal ends the process
        LLMatcher(tokenizer, grammar, log_level=0).compute_bitmask()
        worker.send(time.process_time() - start)


if __name__ == "__main__":
    main()
