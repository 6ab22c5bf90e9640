"""Installs pelton into an empty venv outside the checkout, as its users do."""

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
    # From a clone, since setuptools would put stale files from the checkout's build/ into it.
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    Venv(folder).pip("wheel", "--no-deps", "./clone")
    return next(folder.glob("pelton-*.whl"))


@pytest.fixture(scope="module")
def server_venv(tmp_path_factory):
    venv = Venv(tmp_path_factory.mktemp("install"))
    lend_torch(venv.bin.parent)
    return venv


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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_server_extra_brings_its_kernels_and_serves(
    source, wheel, server_venv, tiny_model, mixture
):
    """The kernel cache goes by the sources' bytes. The engine's image compiles from an install."""
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{ROOT}"
    server_venv.pip("uninstall", "--yes", "pelton")
    server_venv.pip("install", f"--constraint={ROOT}/constraints.txt", f"pelton[server] @ {url}")
    pelton = server_venv.bin / "pelton"
    (installed,) = server_venv.folder.glob("venv/lib/*/site-packages/pelton_kernels")
    assert kernel_sources(installed) == kernel_sources(ROOT / "engine_ext/pelton_kernels")
    for model in (tiny_model, mixture):
        with Server(model, program=[pelton], env={"PYTHONPATH": ""}).ready() as server:
            flags = [f"--address={server.address}", "--max-tokens=8", "--seed=1"]
            assert server_venv.run(pelton, "generate", *flags, "Hi").strip()
