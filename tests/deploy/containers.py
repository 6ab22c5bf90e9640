"""Runs a container's own command, environment and health check as a process.

Each network namespace becomes one loopback address, so the files' ports stay as they are.
"""

import json
import os
import random
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import grpc
import trustme
import yaml

from tests.deploy.images import ROOT, clean_environment
from tests.server import wait_for


class Network(dict):
    """Gives each host name a loopback address."""

    def __init__(self, names):
        prefix = f"127.{random.randint(1, 254)}.{random.randint(0, 255)}"
        super().__init__({name: f"{prefix}.{index + 1}" for index, name in enumerate(names)})

    def translate(self, text, host):
        text = re.sub(r"\b(0\.0\.0\.0|127\.0\.0\.1)\b", self[host], text)
        return re.sub(r"([\w-]+)(?=:\d)", lambda match: self.get(match[1], match[1]), text)


def manual_yaml(page, heading):
    """The first YAML block under a heading of the docs."""
    section = (ROOT / "docs/operating" / page).read_text().split(f"# {heading}\n")[1]
    return yaml.safe_load(section.split("```yaml\n")[1].split("```")[0])


def write_certificates(folder, *addresses):
    """Writes a server's files as a TLS Secret names them. Returns a client's gRPC credentials.

    The clients have an authority of their own, so the server's certificate is of no use as theirs.
    """
    folder.mkdir()
    servers, clients = trustme.CA(), trustme.CA()
    server, client = servers.issue_cert(*addresses), clients.issue_cert("client")
    server.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    server.private_key_pem.write_to_path(folder / "tls.key")
    servers.cert_pem.write_to_path(folder / "ca.crt")
    clients.cert_pem.write_to_path(folder / "clients.crt")
    pems = (servers.cert_pem, client.private_key_pem, client.cert_chain_pems[0])
    return grpc.ssl_channel_credentials(*(pem.bytes() for pem in pems))


class Container:
    def __init__(self, network, host, image, *, command, environment, mounts, log):
        """`mounts` maps paths in the container to paths here."""
        self.address = network[host]
        self._network, self._host, self._image, self._mounts = network, host, image, mounts
        self._command = command
        self._log = log
        self._process = None
        own = {name: self.translate(text) for name, text in (image.env | environment).items()}
        self._env = clean_environment() | own
        if "PATH" in own:
            self._env["PATH"] = own["PATH"].removesuffix(":$PATH")  # so there is no compiler
        else:
            self._env["PATH"] = os.environ["PATH"]

    def translate(self, text):
        for inside, here in self._mounts.items():
            text = re.sub(rf"(?<![\w./-]){re.escape(inside)}\b", str(here), text)
        return self._network.translate(self._image.on_host(text), self._host)

    def start(self):
        with self._log.open("a") as log:
            self._process = self._spawn(self._command, stdout=log, stderr=log)

    def succeeds(self, command):
        """Whether a health check passes. Fails the test if the container has exited."""
        assert self._process.poll() is None, self._log.read_text()
        return self._spawn(command, stderr=subprocess.DEVNULL).wait() == 0

    def wait_until(self, health_check):
        wait_for(lambda: self.succeeds(health_check) or time.sleep(1))

    def terminate(self):
        self._process.terminate()

    def wait(self, seconds):
        return self._process.wait(seconds)

    def kill(self):
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def close(self):
        self.kill()
        if self._log.exists():
            print(f"---- {self._log.name}\n{self._log.read_text()[-3000:]}")  # shown on a failure

    def _spawn(self, command, **options):
        workdir = self._image.root / self._image.workdir.lstrip("/")
        command = [self.translate(word) for word in command]
        return subprocess.Popen(command, env=self._env, cwd=workdir, process_group=0, **options)


def compose_config(*files, **variables):
    command = ["docker-compose", "--profile=*", *(f"--file={file}" for file in files)]
    env = clean_environment() | {"PATH": os.environ["PATH"]} | variables
    output = subprocess.check_output([*command, "config", "--format=json"], cwd=ROOT, env=env)
    return json.loads(output)


class Compose:
    """What `docker compose up`, `stop` and `down` do to the services of a `compose_config`."""

    def __init__(self, config, images, folder):
        self.services = config["services"]
        self.containers = {}
        self._images, self._folder = images, folder
        self.network = Network(self.services)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for container in self.containers.values():
            container.close()

    def up(self, *names):
        """Starts each service after those it depends on, and waits until they are healthy."""
        needed = {other for name in names for other in self.services[name].get("depends_on", ())}
        if missing := needed - self.containers.keys():
            self.up(*missing)
        for name in names:
            self.containers[name] = self._create(name)
            self.containers[name].start()
        for name in names:
            if check := self.services[name].get("healthcheck"):
                self.containers[name].wait_until(check["test"][1:])

    def stop(self, name):
        """The exit status, which must come within the service's grace period."""
        container = self.containers.pop(name)
        container.terminate()
        try:
            return container.wait(int(self.services[name]["stop_grace_period"].removesuffix("s")))
        finally:
            container.close()

    def published(self, port):
        """Where the host's `port` leads."""
        for name, service in self.services.items():
            for mapping in service.get("ports", ()):
                if mapping["published"] == str(port):
                    return f"{self.network[name]}:{mapping['target']}"
        raise KeyError(port)

    def _create(self, name):
        service = self.services[name]
        image = self._images(service.get("build", {}).get("target"))
        mounts = {}
        for volume in service.get("volumes", ()):
            if volume["type"] == "volume":
                mounts[volume["target"]] = self._folder / volume["source"]
                mounts[volume["target"]].mkdir(exist_ok=True)
            elif Path(volume["source"]).is_dir():
                mounts[volume["target"]] = volume["source"]
            else:
                text = self.network.translate(Path(volume["source"]).read_text(), name)
                mounts[volume["target"]] = self._file(name, volume["target"], text)
        command = (service.get("entrypoint") or image.entrypoint) + (
            service.get("command") or image.cmd
        )
        return Container(
            self.network,
            name,
            image,
            command=command,
            environment=service.get("environment", {}),
            mounts=mounts,
            log=self._folder / f"{name}.log",
        )

    def _file(self, name, inside, text):
        path = self._folder / name / inside.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path
