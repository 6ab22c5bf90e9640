"""Installs pelton into an empty venv outside the checkout, as its users do."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.checkpoints import save_checkpoint
from tests.deploy.images import ROOT, clean_environment, lend_torch
from tests.families import FAMILIES
from tests.server import Server

pytestmark = pytest.mark.slow


class Venv:
    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "venv/bin"
        self.run(sys.executable, "-m", "venv", "--without-pip", "venv")

    def run(self, *command):
        env = clean_environment()
        return subprocess.check_output(command, cwd=self.folder, env=env, text=True)

    def pip(self, *args):
        self.run(sys.executable, "-m", "pip", f"--python={self.bin}/python", *args)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    venv = [f"VENV={sys.prefix}", f"--old-file={sys.prefix}/server.installed"]
    command = ["make", *venv, "wheel", f"ARGS=--device cpu --output {folder}"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"MAKEFLAGS": ""}, check=True)
    return next(folder.glob("pelton-*-py3-none-linux_*.whl"))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    model_type, config = FAMILIES["qwen3_moe"]
    return save_checkpoint(tmp_path_factory.mktemp("mixture"), model_type, **config)


def kernel_sources(package):
    folder = package / "csrc"
    return {path.relative_to(folder) for path in folder.rglob("*.*")}


def test_the_plain_install_is_a_small_client(wheel, tmp_path):
    venv = Venv(tmp_path)
    venv.pip("install", "--compile", wheel)
    size = sum(path.stat().st_size for path in tmp_path.glob("venv/lib/**/*") if path.is_file())
    print(f"the plain install takes {size / 1e6:.1f} MB")
    assert size < 40e6
    venv.run(venv.bin / "python", "-c", "import pelton; pelton.Client().close()")
    assert "--address" in venv.run(venv.bin / "pelton", "generate", "--help")


def answer(venv, model, **env):
    pelton = venv.bin / "pelton"
    with Server(model, program=[pelton], env={"PYTHONPATH": "", **env}).ready() as server:
        flags = [f"--address={server.address}", "--max-tokens=8", "--seed=1"]
        return venv.run(pelton, "generate", *flags, "Hi").strip()


@pytest.mark.parametrize("constraints", ["constraints.txt", "constraints-gpu.txt"])
def test_one_wheel_serves_with_no_compiler_under_two_releases_of_torch(
    constraints, wheel, tiny_model, mixture, tmp_path
):
    venv, cache = Venv(tmp_path), tmp_path / "kernels"
    if constraints == "constraints.txt":
        lend_torch(venv.bin.parent)
    venv.pip("install", f"--constraint={ROOT / constraints}", f"{wheel}[tokenizer,engine]")
    bare = {"PATH": str(venv.bin), "CXX": "", "PELTON_KERNEL_CACHE": str(cache)}
    assert all(answer(venv, model, **bare) for model in (tiny_model, mixture))
    assert not cache.exists()
    shutil.rmtree(venv.bin.parent)  # PyPI's torch takes gigabytes


def test_an_install_from_git_brings_the_kernels_sources_and_serves(tiny_model, tmp_path):
    """The kernel cache goes by the sources' bytes, so this finds the checkout's build."""
    venv = Venv(tmp_path)
    lend_torch(venv.bin.parent)
    url = f"git+file://localhost{ROOT}"
    venv.pip("install", f"--constraint={ROOT}/constraints.txt", f"pelton[server] @ {url}")
    (installed,) = tmp_path.glob("venv/lib/*/site-packages/pelton_kernels")
    assert kernel_sources(installed) == kernel_sources(ROOT / "engine_ext/pelton_kernels")
    assert answer(venv, tiny_model)
