"""A proxy in the environment is for other machines."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pelton.addresses import is_local
from tests.server import TIMEOUT, free_port

HEALTH_CHECK = [Path(__file__).parents[2] / "deploy" / "healthcheck.py"]
CLIENT = ["-c", "import pelton, sys; pelton.Client(sys.argv[1]).tokenize('hi')"]


@pytest.mark.parametrize("program", [HEALTH_CHECK, CLIENT], ids=["health check", "client"])
def test_a_call_to_this_machine_uses_no_proxy(scripted_server, program):
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env["https_proxy"] = f"http://127.0.0.1:{free_port()}"  # where nothing listens
    command = [sys.executable, *program, scripted_server.address]
    subprocess.run(command, env=env, check=True, timeout=TIMEOUT)


def test_only_this_machines_addresses_are_local():
    local = [
        "127.0.0.2:1",
        "LocalHost:1",
        "[::1]:1",
        "0.0.0.0:1",
        "dns:///localhost:1",
        "ipv4:127.0.0.1:1",
    ]
    other = ["192.0.2.1:1", "localhost.example:1", "dns://127.0.0.1/pelton.example:1"]
    assert list(filter(is_local, local + other)) == local
