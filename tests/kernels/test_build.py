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


def test_a_wheels_library_is_used_and_one_that_cannot_load_is_named(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "PREBUILT", tmp_path)
    library = tmp_path / f"cpu-{build._fingerprint('cpu')}.so"
    library.touch()
    with pytest.raises(build.KernelError, match=f"file too short.*remove {library}"):
        build.load.__wrapped__("cpu")
    assert not cache.exists()


def toolkit(folder, release):
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/nvcc").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}'")
    (folder / "bin/nvcc").chmod(0o755)
    return folder


def test_the_machines_nvcc_is_used_if_it_goes_with_torch_and_else_that_from_pypi(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    fitting, old = toolkit(tmp_path / "new", "13.1"), toolkit(tmp_path / "old", "12.8")
    assert build._toolkit(str(fitting)) == fitting
    for system in (None, str(old), str(tmp_path)):
        assert build._toolkit(system).is_relative_to(sys.prefix)


def test_a_gpu_without_nvcc_is_told_what_to_install(cache, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", None)
    monkeypatch.setattr(build, "packaged_toolkit", lambda: None)
    with pytest.raises(build.KernelError, match=r"needs nvcc 13: install the `nvcc` extra"):
        build.build("cuda", ["9.0"])


@pytest.fixture
def card(monkeypatch):
    monkeypatch.delenv("PELTON_CUDA_ARCH", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    return lambda *version: monkeypatch.setattr(
        torch.cuda, "get_device_capability", lambda: version
    )


def test_a_forced_architecture_takes_no_build_with_hoppers_kernels(cache, card, monkeypatch):
    cache.mkdir()
    (cache / f"cuda-{build._fingerprint('cuda')}-80-90.so").touch()
    monkeypatch.setattr(build, "_compile", lambda _, targets, __: targets)
    monkeypatch.setenv("PELTON_CUDA_ARCH", "80")
    card(9, 0)
    assert build.build() == ["80"]


def test_a_card_older_than_ampere_is_refused(cache, card):
    with pytest.raises(build.KernelError, match=r"8\.0 or later, not 75"):
        build.build("cuda", ["7.5"])
    card(7, 5)
    with pytest.raises(build.KernelError, match=r"a card has 7\.5: use --device cpu"):
        build.build()


@pytest.mark.parametrize(
    ("built", "version", "reused"),
    [
        ("80-90-100-120", (12, 1), True),
        ("80-90", (8, 9), True),
        ("80-90", (10, 0), True),  # the driver translates the PTX
        ("80", (9, 0), False),  # which would leave Hopper's own kernels unused
        ("90", (12, 0), False),
    ],
)
def test_a_card_takes_any_build_that_suits_it(cache, card, monkeypatch, built, version, reused):
    cache.mkdir()
    library = cache / f"cuda-{build._fingerprint('cuda')}-{built}.so"
    library.touch()
    monkeypatch.setattr(build, "_compile", lambda *_: None)
    card(*version)
    assert (build.build() == library) == reused
    assert build.build("cuda", ["11.0"]) != library  # a card that is named gets its own code
