"""Names the code that runs here, which decides a result's bits as the weights do."""

import platform
from functools import cache
from hashlib import sha256
from pathlib import Path

import torch

import pelton_engine
import pelton_kernels
from pelton_kernels.cpu import instruction_sets

_SOURCES = (".py", ".cpp", ".h", ".cu", ".cuh")


def describe_code(device_type: str) -> list[str]:
    """The release, torch's, and a CPU's instruction sets."""
    facts = [_release(), torch.__version__]
    if device_type == "cpu":
        facts += [platform.machine(), torch.backends.cpu.get_cpu_capability(), *instruction_sets()]
    return facts


@cache
def _release() -> str:
    """Of the sources themselves, since an install from a clone has no number of its own."""
    digest = sha256()
    for package in (pelton_engine, pelton_kernels):
        for path in sorted(Path(package.__path__[0]).rglob("*")):
            if path.suffix in _SOURCES:
                digest.update(path.read_bytes())
    return digest.hexdigest()
