import copy
import json
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.request import urlopen

import kubernetes_validate
import pytest
import yaml

import pelton
from tests.deploy.containers import Container, Network, manual_yaml, write_certificates
from tests.deploy.images import ROOT
from tests.server import metric, wait_for

pytestmark = pytest.mark.slow

OVERLAYS = ("cpu", "gpu")
OLDEST_KUBERNETES = "1.29"  # the first with sidecar containers


def manifests(overlay, patches=()):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "deploy/kubernetes", folder, dirs_exist_ok=True)
        path = Path(folder, overlay, "kustomization.yaml")
        kustomization = yaml.safe_load(path.read_text())
        kustomization["patches"] += patches
        path.write_text(yaml.safe_dump(kustomization))
        text = subprocess.check_output(["kustomize", "build", path.parent])
    return {document["kind"]: document for document in yaml.safe_load_all(text)}


@pytest.fixture(scope="module")
def route_errors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    package = "@kubernetes-models/gateway-api@2.0.0"
    subprocess.run(["npm", "install", "--silent", "--prefix", folder, package], check=True)
    script = shutil.copy(Path(__file__).with_name("validate_routes.mjs"), folder)
    return lambda *routes: subprocess.check_output(
        ["node", script], input=json.dumps(routes), text=True
    )


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_manifests_pass_strict_validation(overlay, route_errors):
    documents = manifests(overlay)
    assert route_errors(documents.pop("GRPCRoute"), documents.pop("HTTPRoute")) == ""
    for document in documents.values():
        kubernetes_validate.validate(document, OLDEST_KUBERNETES, strict=True)


def test_route_validation_notices_misspelt_fields_and_wrong_types(route_errors):
    route = manifests("cpu")["HTTPRoute"]
    misspelt, mistyped = copy.deepcopy(route), copy.deepcopy(route)
    misspelt["spec"]["rules"][0]["timeout"] = "1s"
    mistyped["spec"]["rules"][0]["backendRefs"][0]["port"] = "http"
    assert "unknown field spec.rules.0.timeout" in route_errors(misspelt)
    assert "port must be integer" in route_errors(mistyped)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_grace_period_covers_the_drain_and_the_engine_is_closed(overlay):
    documents = manifests(overlay)
    pod, settings = documents["StatefulSet"]["spec"]["template"]["spec"], documents["ConfigMap"]
    drain = sum(int(settings["data"][f"PELTON_DRAIN_{name}"]) for name in ("DELAY", "TIMEOUT"))
    assert pod["terminationGracePeriodSeconds"] > drain
    (engine,), (tokenizer,) = pod["initContainers"], pod["containers"]
    assert {"name": "PELTON_HOST", "value": "127.0.0.1"} in engine["env"]
    (rule,) = documents["NetworkPolicy"]["spec"]["ingress"]
    assert [port["port"] for port in rule["ports"]] == [port["name"] for port in tokenizer["ports"]]


def test_the_manuals_patch_makes_room_for_a_30b_model():
    replicas = manifests("gpu", manual_yaml("scaling.md", "A larger volume"))["StatefulSet"]
    kubernetes_validate.validate(replicas, OLDEST_KUBERNETES, strict=True)
    (claim,) = replicas["spec"]["volumeClaimTemplates"]
    gibibytes = int(claim["spec"]["resources"]["requests"]["storage"].removesuffix("Gi"))
    assert gibibytes * 2**30 > 2 * 30.5e9  # Qwen3-30B-A3B in 16 bits


class PodContainer(Container):
    def __init__(self, network, spec, settings, images, folder):
        image = images(spec["image"].partition("/pelton-")[2].partition(":")[0])
        super().__init__(
            network,
            "pod",
            image,
            command=image.entrypoint + spec.get("args", image.cmd),
            environment=settings | {item["name"]: item["value"] for item in spec["env"]},
            mounts={mount["mountPath"]: folder / mount["name"] for mount in spec["volumeMounts"]},
            log=folder / f"{spec['name']}.log",
        )
        self._spec = spec
        self.ports = {port["name"]: port["containerPort"] for port in spec.get("ports", ())}

    def passes(self, kind):
        """Does what the kubelet does for a probe."""
        probe = self._spec[f"{kind}Probe"]
        if "exec" in probe:
            return self.succeeds(probe["exec"]["command"])
        if "grpc" in probe:
            address = f"127.0.0.1:{probe['grpc']['port']}"
            return self.succeeds(["python", "/opt/healthcheck.py", address])
        try:
            if get := probe.get("httpGet"):
                urlopen(f"http://{self.address}:{self.ports[get['port']]}{get['path']}").close()
            else:
                port = self.ports[probe["tcpSocket"]["port"]]
                socket.create_connection((self.address, port)).close()
        except OSError:
            return False
        return True


@pytest.mark.parametrize("secured", [False, True], ids=["plain", "tls-and-key"])
def test_a_pod_starts_serves_outlives_its_engine_and_drains(images, tiny_model, tmp_path, secured):
    documents = manifests("cpu", manual_yaml("scaling.md", "TLS in the pod") if secured else ())
    kubernetes_validate.validate(documents["StatefulSet"], OLDEST_KUBERNETES, strict=True)
    template = documents["StatefulSet"]["spec"]["template"]
    pod = template["spec"]
    settings = documents["ConfigMap"]["data"] | {"PELTON_MODEL": str(tiny_model)}
    network, access = Network(["pod"]), {}
    if secured:
        settings |= {"PELTON_API_KEY": "key", "PELTON_TLS_CLIENT_CA": "/tls/clients.crt"}
        credentials = write_certificates(tmp_path / "tls", network["pod"])
        access = {"api_key": "key", "credentials": credentials}
    with ExitStack() as cleanup:
        engine, tokenizer = containers = [
            cleanup.enter_context(closing(PodContainer(network, spec, settings, images, tmp_path)))
            for spec in pod["initContainers"] + pod["containers"]
        ]
        for container in containers:
            container.start()
            wait_for(lambda container=container: container.passes("startup") or time.sleep(1))
            assert container.passes("liveness")
        assert tokenizer.passes("readiness")

        services = documents["Service"]["spec"]["ports"]
        ports = {port["port"]: tokenizer.ports[port["targetPort"]] for port in services}
        grpc_address, http_address = (
            f"{network['pod']}:{ports[documents[kind]['spec']['rules'][0]['backendRefs'][0]['port']]}"
            for kind in ("GRPCRoute", "HTTPRoute")
        )
        (scaled_on,) = documents["HorizontalPodAutoscaler"]["spec"]["metrics"]
        annotations = template["metadata"]["annotations"]
        scraped = f"http://{network['pod']}:{annotations['prometheus.io/port']}"
        assert secured or metric(f"http://{http_address}", "pelton_requests_running") == 0
        assert metric(scraped, scaled_on["pods"]["metric"]["name"]) == 0

        engine.kill()
        wait_for(lambda: not tokenizer.passes("readiness"))
        assert tokenizer.passes("liveness")
        engine.start()
        wait_for(lambda: tokenizer.passes("readiness") or time.sleep(1))

        tokenizer.terminate()
        wait_for(lambda: not tokenizer.passes("startup"))
        with pelton.Client(grpc_address, **access) as client:  # the endpoints lag, so calls arrive
            *_, last = client.generate("Hello", max_tokens=4, ignore_eos=True)
        assert last.end.usage.completion_tokens == 4
        assert tokenizer.wait(pod["terminationGracePeriodSeconds"]) == 0
        engine.terminate()
        assert engine.wait(pod["terminationGracePeriodSeconds"]) == 0
