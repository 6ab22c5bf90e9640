"""The kernel cache, on a small source of its own."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from pelton_kernels import build
from tests.server import wait_for

BUILD = """
import ctypes, pathlib, sys
from pelton_kernels import build
build._SOURCES = pathlib.Path(sys.argv[1])
print(ctypes.CDLL(build.build("cpu")).answer())
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PELTON_KERNEL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.slow
def test_a_killed_build_does_not_block_the_next_and_a_changed_source_is_built_again(
    tmp_path, cache
):
    source, stuck_compiler = tmp_path / "csrc" / "cpu" / "answer.cpp", tmp_path / "stuck-g++"
    source.parent.mkdir(parents=True)
    source.write_text('extern "C" int answer() { return 1; }')
    compiling = tmp_path / "compiling"
    stuck_compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *answer.cpp*) touch {compiling}; sleep 20;; esac\nexec g++ "$@"\n'
    )
    stuck_compiler.chmod(0o755)
    command = [sys.executable, "-c", BUILD, source.parent.parent]

    environment = os.environ | {"CXX": str(stuck_compiler)}
    with subprocess.Popen(command, env=environment, start_new_session=True) as killed:
        try:
            wait_for(compiling.exists, timeout=120)
        finally:
            os.killpg(killed.pid, signal.SIGKILL)
    assert not list(cache.glob("*.so"))
    assert subprocess.check_output(command, timeout=120) == b"1\n"

    source.write_text('extern "C" int answer() { return 2; }')
    assert subprocess.check_output(command, timeout=120) == b"2\n"


def test_a_missing_compiler_is_named(cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(build.KernelError, match=r"install g\+\+"):
        build.build("cpu")


def test_a_gpu_without_nvcc_is_told_what_to_install(cache, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", None)
    with pytest.raises(build.KernelError, match=r"needs nvcc: install the CUDA 13\.0 toolkit"):
        build.build("cuda", ["9.0"])


def test_a_card_older_than_ampere_is_refused(cache):
    with pytest.raises(build.KernelError, match=r"8\.0 or later, not 75"):
        build.build("cuda", ["7.5"])
