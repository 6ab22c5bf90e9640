"""Tries a large grammar in a throwaway process, which unlike a thread can be given limits.

llguidance bounds its work on small grammars, but a long chain of rules takes it quadratic time
and can overflow its stack.
"""

import resource
import subprocess
import sys

from llguidance import LLMatcher

_SMALL_LENGTH = 16_384
_CPU_SECONDS = 5
_MEMORY_BYTES = 2 << 30


def check_cost(grammar: str) -> None:
    if len(grammar) <= _SMALL_LENGTH:
        return
    command = [sys.executable, "-P", "-m", __name__]
    if subprocess.run(command, input=grammar.encode(), capture_output=True).returncode:
        raise ValueError(
            f"it is too complex to compile within {_CPU_SECONDS} s and {_MEMORY_BYTES >> 30} GiB"
        )


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    LLMatcher.validate_grammar(sys.stdin.buffer.read().decode())
