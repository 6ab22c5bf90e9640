"""Follows deploy/Dockerfile with no Docker engine: an image is a folder that stands in for /.

The Python that runs the tests stands in for the base image, and this machine's g++ for apt's.
"""

import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

ROOT = Path(__file__).parents[2]
NEEDS_ROOT_USER = ("apt-get", "useradd")
_IMAGE_PATH = re.compile(r"(?<![\w./-])/(?=(opt|src|cache)\b)")


def clean_environment():
    """This machine's settings, such as its certificates, but nothing of pelton or of its venv."""
    dropped = ("PELTON_", "PYTHON", "VIRTUAL_ENV", "HF_HOME", "HF_TOKEN", "MAKE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return kept | {"PATH": f"{sys.base_prefix}/bin:/usr/bin:/bin", "PIP_COMPILE": "0"}


def lend_torch(venv):
    """Links these tests' own torch into a venv, so that pip finds it there and need not unpack it.

    If that is not the release which pip is asked for, pip replaces it as usual.
    """
    (packages,) = venv.glob("lib/*/site-packages")
    for name in ("torch", "sympy", "networkx"):  # the others are needed only by torch
        lent = importlib.metadata.distribution(name)
        for folder in {file.parts[0] for file in lent.files if len(file.parts) > 1} - {".."}:
            source = lent.locate_file(folder)
            if folder != "__pycache__":
                link = os.link if source.stat().st_dev == packages.stat().st_dev else shutil.copy2
                shutil.copytree(source, packages / folder, copy_function=link)


@dataclass
class Image:
    root: Path
    env: dict[str, str] = field(default_factory=dict)
    entrypoint: list[str] = field(default_factory=list)
    cmd: list[str] = field(default_factory=list)
    workdir: str = "/"
    user: str = "root"

    def on_host(self, text):
        return _IMAGE_PATH.sub(f"{self.root}/", text)


def build_image(target, root):
    root.mkdir(exist_ok=True)
    image = Image(root)
    for instruction, text in _instructions(target):
        if instruction == "RUN" and not text.startswith(NEEDS_ROOT_USER):
            if "torch==" in text:
                lend_torch(Path(image.on_host("/opt/pelton")))
            _run(image, re.sub(r" -o \d+", "", text))
        elif instruction == "COPY":
            _copy(image, *text.split())
        elif instruction == "ENV":
            for name, value in (pair.split("=", 1) for pair in shlex.split(text)):
                image.env[name] = value
        elif instruction in ("ENTRYPOINT", "CMD"):
            setattr(image, instruction.lower(), json.loads(text))
        elif instruction in ("WORKDIR", "USER"):
            setattr(image, instruction.lower(), text)
        else:
            # An ARG stays unset, so torch comes from wherever this machine's pip finds it.
            assert instruction in ("RUN", "ARG", "EXPOSE"), f"{instruction} is not understood"
    return image


def variables(target):
    """An image's environment, without building it."""
    env = {"PATH": "/usr/bin"}
    for text in (text for instruction, text in _instructions(target) if instruction == "ENV"):
        pairs = (pair.split("=", 1) for pair in shlex.split(text))
        env |= {name: Template(value).substitute(env) for name, value in pairs}
    return env


def _instructions(target):
    """Of a stage and of those it is built on."""
    text = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", " ")
    stages, stage = {}, []
    for instruction, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        if instruction == "FROM":
            parent, _, name = rest.split()
            stage = stages[name] = list(stages.get(parent, ()))
        else:
            stage.append((instruction, rest))
    return stages[target]


def _run(image, command):
    base = clean_environment()
    env = {name: Template(image.on_host(text)).substitute(base) for name, text in image.env.items()}
    subprocess.run(image.on_host(command), shell=True, check=True, cwd=image.root, env=base | env)


def _copy(image, *words):
    source, destination = words[-2], Path(image.on_host(words[-1]))
    if words[0].startswith("--from="):
        # A venv cannot be moved, so its stage is built in place and its sources are removed.
        assert words[-1] == source
        build_image(words[0].removeprefix("--from="), image.root)
        shutil.rmtree(image.on_host("/src"))
        return
    rules = (ROOT / ".dockerignore").read_text().split()
    ignore = shutil.ignore_patterns(*(rule[3:] for rule in rules if rule.startswith("**/")))
    for path in (Path(rule[1:]) for rule in rules if rule.startswith("!")):
        if path.is_relative_to(source):
            target = destination / path.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            if (ROOT / path).is_dir():
                shutil.copytree(ROOT / path, target, ignore=ignore)
            else:
                shutil.copy(ROOT / path, target)
    assert destination.exists(), f"{source} is not in the build context"
