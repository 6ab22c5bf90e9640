"""Compiles the kernels through `torch.utils.cpp_extension`, and keeps the result on disk."""

import fcntl
import hashlib
import os
import platform
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

_SOURCES = Path(__file__).parent / "csrc"
_CXX_FLAGS = {"cpu": ["-O3", "-ffp-contract=off"], "cuda": ["-O1"]}
_NVCC_FLAGS = ["-O3"]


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
    if library := _cached(name, targets):
        return library
    cache = _cache_folders()[0]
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
        return _cached(name, targets) or _compile(device, targets, library)


def load(device: str) -> None:
    """Make `torch.ops.pelton_<device>` available."""
    torch.ops.load_library(str(build(device)))  # type: ignore[no-untyped-call]


def _cache_folders() -> list[Path]:
    """Builds go to the first. Any others are only read, as an image's own kernels are."""
    if folders := os.environ.get("PELTON_KERNEL_CACHE"):
        return [Path(folder) for folder in folders.split(os.pathsep)]
    return [Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pelton", "kernels")]


def _cached(name: str, targets: list[str]) -> Path | None:
    for library in sorted(
        path for folder in _cache_folders() for path in folder.glob(f"{name}*.so")
    ):
        built = library.stem.split("-")[2:]
        # Code for 8.0 runs on every 8.x card.
        if all(t in built or (t.startswith("8") and "80" in built) for t in targets):
            return library
    return None


def _cuda_targets(archs: Sequence[str]) -> list[str]:
    if not archs and (forced := os.environ.get("PELTON_CUDA_ARCH")):
        archs = [forced]
    if not archs:
        if not torch.cuda.is_available():
            raise KernelError("no GPU found to build for; name one, as in --arch 9.0")
        archs = ["{}{}".format(*torch.cuda.get_device_capability())]
    targets = {arch.removeprefix("sm_").removesuffix("a").replace(".", "") for arch in archs}
    for target in targets:
        if not target.isdigit() or int(target) < 80:
            raise KernelError(f"the kernels need compute capability 8.0 or later, not {target}")
    return sorted(targets)


def _fingerprint(device: str) -> str:
    settings = (torch.__version__, platform.machine(), _CXX_FLAGS[device], _NVCC_FLAGS)
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted([*_SOURCES.glob("*.h"), *(_SOURCES / device).glob("*.*")]):
        digest.update(source.name.encode() + source.read_bytes())
    return digest.hexdigest()[:16]


def _gencode(target: str) -> str:
    if target == "90":
        return "-gencode=arch=compute_90a,code=sm_90a"
    return f"-gencode=arch=compute_{target},code=[sm_{target},compute_{target}]"


def _compile(device: str, targets: list[str], library: Path) -> Path:
    from torch.utils import cpp_extension  # slow to import, and a cached build needs none of it

    # pip puts ninja beside the interpreter, which is not on PATH unless the venv is activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), f"{sys.prefix}/bin"])
    _require_tools(device, cpp_extension.CUDA_HOME)
    print(f"Compiling the {device} kernels; later starts reuse them.", file=sys.stderr, flush=True)
    started = time.monotonic()
    folder = library.with_suffix(".build")
    shutil.rmtree(folder, ignore_errors=True)  # what a killed build left, torch's lock included
    folder.mkdir()
    sources = sorted(p for p in (_SOURCES / device).iterdir() if p.suffix in (".cpp", ".cu"))
    try:
        cpp_extension.load(
            name=f"pelton_{device}",
            sources=[str(source) for source in sources],
            extra_cflags=_CXX_FLAGS[device],
            extra_cuda_cflags=[*_NVCC_FLAGS, *map(_gencode, targets)],
            build_directory=str(folder),
            is_python_module=False,
        )
    except RuntimeError as error:
        raise KernelError(f"the {device} kernels failed to compile: {error}") from None
    (folder / f"pelton_{device}.so").replace(library)
    shutil.rmtree(folder)
    print(f"Compiled in {time.monotonic() - started:.0f} s.", file=sys.stderr, flush=True)
    return library


def _require_tools(device: str, cuda_home: str | None) -> None:
    if not shutil.which(os.environ.get("CXX", "c++")):
        raise KernelError("building the kernels needs a C++ compiler: install g++, or set CXX")
    if device == "cuda" and torch.version.cuda is None:
        raise KernelError("this torch is a CPU build: install a CUDA build of torch")
    if device == "cuda" and not (cuda_home and Path(cuda_home, "bin", "nvcc").exists()):
        raise KernelError(
            f"building the GPU kernels needs nvcc: install the CUDA {torch.version.cuda} toolkit "
            "and put its bin folder on PATH, or set CUDA_HOME"
        )
