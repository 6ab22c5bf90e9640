"""Compiles the kernels through `torch.utils.cpp_extension`, and keeps the result on disk."""

import fcntl
import functools
import hashlib
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

PREBUILT = Path(__file__).parent / "prebuilt"  # only a wheel from `make wheel` has it
WHEEL_ARCHS = ("8.0", "9.0", "10.0", "12.0")  # the code for 8.0 also runs on 8.6 and 8.9, and so on

_SOURCES = Path(__file__).parent / "csrc"
_CXX_FLAGS = {"cpu": ["-O3", "-ffp-contract=off"], "cuda": ["-O2", "-fvisibility=hidden"]}
_NVCC_FLAGS = ["-O3"]
_HOPPER = "90"  # has kernels of its own; every other card runs the portable ones


class KernelError(RuntimeError):
    """The kernels cannot be built, or cannot run this model. The message says what to do."""


def build(device: str = "auto", archs: Sequence[str] = ()) -> Path:
    """Compile for "cpu", "cuda" or what is present, unless that is cached; return the library.

    `archs` are compute capabilities such as "8.0" or "90"; the default is that of the GPU.
    """
    if device == "auto":
        device = "cuda" if archs or torch.cuda.is_available() else "cpu"
    targets = _cuda_targets(archs) if device == "cuda" else []
    name = f"{device}-{_fingerprint(device)}"
    exact = bool(archs)
    if library := _cached(name, targets, exact):
        return library
    cache = cache_folders()[0]
    try:
        cache.mkdir(parents=True, exist_ok=True)
        lock = (cache / f"{name}.lock").open("w")
    except OSError as error:
        raise KernelError(
            f"cannot write the kernel cache {cache} ({error.strerror}); "
            "set PELTON_KERNEL_CACHE to a writable folder"
        ) from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # unlike torch's lock file, this ends with its process
        library = cache / f"{'-'.join([name, *targets])}.so"
        return _cached(name, targets, exact) or _compile(device, targets, library)


@functools.cache
def load(device: str) -> None:
    """Make `torch.ops.pelton_<device>` available. Only once: a second library would crash torch."""
    library = build(device)
    try:
        torch.ops.load_library(str(library))  # type: ignore[no-untyped-call]
    except OSError as error:
        raise KernelError(
            f"cannot load the kernels ({error.__cause__ or error}); if they were built on a newer "
            f"system, remove {library}, and they are compiled here"
        ) from None


def builds_for_hopper() -> bool:
    """Whether the GPU gets Hopper's own kernels. Refuses one that can run none."""
    return _cuda_targets(()) == [_HOPPER]


def nvcc_flags(targets: Sequence[str]) -> list[str]:
    """The portable kernels are one PTX, written for Ampere, which each card's code is made from."""
    flags = [*_NVCC_FLAGS, f"--threads={len(targets)}"]
    if portable := [f"sm_{target}" for target in targets if target != _HOPPER]:
        flags.append(f"-gencode=arch=compute_80,code=[{','.join(portable)},compute_80]")
    if _HOPPER in targets:
        flags.append("-gencode=arch=compute_90a,code=sm_90a")
    return flags


def packaged_toolkit() -> Path | None:
    """The root of the CUDA compiler that the `nvcc` extra installs."""
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        for file in package.files or ():
            if file.match("bin/nvcc"):
                return Path(file.locate()).parents[1]
    return None


def cache_folders() -> list[Path]:
    """Builds go to the first. Any others are only read."""
    if folders := os.environ.get("PELTON_KERNEL_CACHE"):
        return [Path(folder) for folder in folders.split(os.pathsep)]
    return [Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pelton", "kernels")]


def _cached(name: str, targets: list[str], exact: bool) -> Path | None:
    is_forced = not exact and bool(os.environ.get("PELTON_CUDA_ARCH"))
    folders = [PREBUILT, *cache_folders()]
    for library in (path for folder in folders for path in sorted(folder.glob(f"{name}*.so"))):
        built = library.stem.split("-")[2:]
        if is_forced and _HOPPER in built and _HOPPER not in targets:
            continue  # on Hopper, such a library always runs Hopper's kernels
        if all(_serves(built, target, exact) for target in targets):
            return library
    return None


def _serves(built: list[str], target: str, exact: bool) -> bool:
    """Code for 8.0 runs on every 8.x card. Unless `exact`, the driver may translate the PTX."""
    if target in built or f"{target[:-1]}0" in built:
        return True
    return not exact and target != _HOPPER and built != [_HOPPER]


def _cuda_targets(archs: Sequence[str]) -> list[str]:
    if not archs and (forced := os.environ.get("PELTON_CUDA_ARCH")):
        archs = [forced]
    archs = archs or [_arch_of_gpu()]
    targets = {arch.removeprefix("sm_").removesuffix("a").replace(".", "") for arch in archs}
    for target in targets:
        if not target.isdigit() or int(target) < 80:
            raise KernelError(f"the kernels need compute capability 8.0 or later, not {target}")
    return sorted(targets, key=int)


def _arch_of_gpu() -> str:
    if not torch.cuda.is_available():
        raise KernelError("no GPU found to build for; name one, as in --arch 9.0")
    major, minor = torch.cuda.get_device_capability()
    if major < 8:
        raise KernelError(
            f"the kernels need a GPU of compute capability 8.0 (Ampere) or later, but "
            f"{torch.cuda.get_device_name()} has {major}.{minor}: use --device cpu"
        )
    return f"{major}.{minor}"


def _fingerprint(device: str) -> str:
    """The stable ABI keeps torch's release out of it."""
    runtime = _cuda_major() if device == "cuda" else None
    settings = (platform.machine(), _CXX_FLAGS[device], _NVCC_FLAGS, runtime)
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted([*_SOURCES.glob("*.h"), *(_SOURCES / device).rglob("*.*")]):
        digest.update(source.name.encode() + source.read_bytes())
    return digest.hexdigest()[:16]


def _compile(device: str, targets: list[str], library: Path) -> Path:
    from torch.utils import cpp_extension  # slow to import, and a cached build needs none of it

    # pip puts ninja beside the interpreter, which is not on PATH unless the venv is activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), f"{sys.prefix}/bin"])
    if not shutil.which(os.environ.get("CXX", "c++")):
        raise KernelError("building the kernels needs a C++ compiler: install g++, or set CXX")
    toolkit = _toolkit(cpp_extension.CUDA_HOME) if device == "cuda" else None
    print(f"Compiling the {device} kernels; later starts reuse them.", file=sys.stderr, flush=True)
    started = time.monotonic()
    folder = library.with_suffix(".build")
    shutil.rmtree(folder, ignore_errors=True)  # what a killed build left, torch's lock included
    folder.mkdir()
    if toolkit:
        cpp_extension.CUDA_HOME = str(toolkit)
        # torch links with -lcudart, and PyPI's runtime has no file of that plain name.
        for runtime in toolkit.glob(f"lib/libcudart.so.{_cuda_major()}"):
            (folder / "libcudart.so").symlink_to(runtime)
    sources = sorted(p for p in (_SOURCES / device).rglob("*") if p.suffix in (".cpp", ".cu"))
    try:
        cpp_extension.load(
            name=f"pelton_{device}",
            sources=[str(source) for source in sources],
            extra_cflags=_CXX_FLAGS[device],
            extra_cuda_cflags=nvcc_flags(targets),
            extra_include_paths=[str(_SOURCES / device)],
            extra_ldflags=["-L."],
            build_directory=str(folder),
            is_python_module=False,
        )
    except RuntimeError as error:
        raise KernelError(f"the {device} kernels failed to compile: {error}") from None
    (folder / f"pelton_{device}.so").replace(library)
    shutil.rmtree(folder)
    print(f"Compiled in {time.monotonic() - started:.0f} s.", file=sys.stderr, flush=True)
    return library


def _toolkit(system: str | None) -> Path:
    """The machine's own if it goes with torch, else the one from PyPI."""
    if torch.version.cuda is None:
        raise KernelError("this torch is a CPU build: install a CUDA build of torch")
    for root in (Path(system) if system else None, packaged_toolkit()):
        if root and (nvcc := root / "bin" / "nvcc").exists():
            version = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
            if f"release {_cuda_major()}." in version:
                return root
    raise KernelError(
        f"building the GPU kernels needs nvcc {_cuda_major()}: install the `nvcc` extra, with "
        '`pip install ".[nvcc]"` in a clone, or set CUDA_HOME to such a toolkit'
    )


def _cuda_major() -> str:
    return str(torch.version.cuda).partition(".")[0]
