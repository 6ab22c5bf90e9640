"""Builds a wheel that holds the compiled kernels, so that serving from it needs no compiler."""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from pelton_kernels import build

ROOT = Path(__file__).parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda", help="cpu leaves CUDA out"
    )
    parser.add_argument("--output", type=Path, default=ROOT / "dist", help="the wheel's folder")
    args = parser.parse_args()
    try:
        libraries = [build.build("cuda", build.WHEEL_ARCHS)] if args.device == "cuda" else []
        libraries.append(build.build("cpu"))
    except build.KernelError as error:
        cure = "; --device cpu leaves CUDA out" if args.device == "cuda" else ""
        raise SystemExit(f"{error}{cure}") from None
    with tempfile.TemporaryDirectory() as folder:
        stage(Path(folder), libraries)
        print(pack(Path(folder), args.output))


def stage(folder: Path, libraries: list[Path]) -> None:
    """In a copy, since setuptools would add the stale files of a checkout's build/."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for source in project["tool"]["setuptools"]["packages"]["find"]["where"]:
        litter = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / source, folder / source, ignore=litter)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    prebuilt = folder / "engine_ext/pelton_kernels" / build.PREBUILT.name
    prebuilt.mkdir()
    for library in libraries:
        shutil.copy(library, prebuilt)


def pack(folder: Path, output: Path) -> Path:
    """The libraries use nothing of Python's, so the wheel's tag names only the platform."""
    setup = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"]
    tag = f"--config-settings=--build-option=--plat-name=linux_{platform.machine()}"
    subprocess.run([*setup, tag, "--wheel-dir=packed", "."], cwd=folder, check=True)
    (wheel,) = folder.glob("packed/*.whl")
    output.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(wheel, output))


if __name__ == "__main__":
    main()
