import copy
import json
import re
import shutil
import subprocess
import sys
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import pytest
import yaml

import pelton
from tests.deploy.containers import Compose, compose_config, manual_yaml, write_certificates
from tests.deploy.images import ROOT, variables
from tests.server import wait_for

pytestmark = pytest.mark.slow

KEY = "open-sesame"
COMBINATIONS = [
    ["docker-compose.yml"],
    ["docker-compose.yml", "deploy/gpu.yml"],
    ["deploy/replicas.yml"],
    ["deploy/replicas.yml", "deploy/replicas-gpu.yml"],
]


@pytest.fixture(scope="module")
def stack(images, tmp_path_factory):
    """With the default model and empty volumes, as on a first `docker compose up`."""
    config = compose_config("docker-compose.yml", PELTON_API_KEY=KEY)
    with Compose(config, images, tmp_path_factory.mktemp("volumes")) as stack:
        stack.up("tokenizer")
        yield stack


def fetch(url, form=None):
    with urlopen(Request(url, form and urlencode(form).encode()), timeout=60) as response:
        return json.load(response)


def fetch_when_up(url):
    def attempt():
        try:
            return fetch(url)
        except OSError:
            return None

    return wait_for(attempt)


@pytest.mark.parametrize("files", COMBINATIONS, ids="+".join)
def test_no_engine_is_published_and_the_rest_only_on_loopback(files):
    targets = re.findall(r"^FROM runtime AS (\S+)", (ROOT / "deploy/Dockerfile").read_text(), re.M)
    for name, service in compose_config(*files)["services"].items():
        ports = service.get("ports", [])
        assert all(port["host_ip"] == "127.0.0.1" for port in ports)
        assert service["restart"] == "unless-stopped"
        assert "build" not in service or service["build"]["target"] in targets
        if name.startswith("engine"):
            assert not ports
            on_gpu = "gpu" in files[-1]
            assert ("deploy" in service) == (service["build"]["target"] == "engine-cuda") == on_gpu


def test_a_replica_is_set_up_as_the_single_server_is():
    single = compose_config("docker-compose.yml")["services"]
    replicas = compose_config("deploy/replicas.yml")["services"]
    for name in ("engine", "tokenizer"):
        for service in (single[name], replicas[f"{name}-2"]):
            for own in ("ports", "depends_on"):
                service.pop(own, None)
            for own in ("PELTON_ENGINE", "PELTON_DRAIN_DELAY", "PELTON_METRICS_PORT"):
                service["environment"].pop(own, None)
        assert replicas[f"{name}-2"] == single[name]


@pytest.mark.parametrize("file", sorted({file for files in COMBINATIONS for file in files}))
def test_no_file_needs_what_older_releases_of_compose_mishandle(file):
    services = yaml.safe_load((ROOT / file).read_text())["services"]  # refuses !reset and !override
    assert not any("extends" in service for service in services.values())


def test_variables_choose_the_model_and_the_published_ports():
    given = {"PELTON_MODEL": "a/b", "HF_TOKEN": "t", "PELTON_PUBLISH_HOST": "127.0.0.9"}
    services = compose_config("docker-compose.yml", PELTON_PORT="9", **given)["services"]
    for name in ("engine", "tokenizer"):
        environment = services[name]["environment"]
        assert (environment["PELTON_MODEL"], environment["HF_TOKEN"]) == ("a/b", "t")
    port = services["tokenizer"]["ports"][0]
    assert (port["host_ip"], port["published"], port["target"]) == ("127.0.0.9", "9", 50051)


def test_images_hold_only_what_they_need(images):
    tokenizer, engine = images("tokenizer"), images("engine-cpu")
    assert not list(tokenizer.root.glob("opt/pelton/lib/*/site-packages/torch"))
    assert list(engine.root.glob("opt/pelton/lib/*/site-packages/torch"))
    assert list(engine.root.glob("opt/pelton/lib/*/site-packages/pelton_kernels/prebuilt/cpu-*.so"))
    assert not shutil.which("c++", path=engine.root / "opt/pelton/bin")
    assert tokenizer.user == engine.user == "10001"


def test_the_cuda_image_finds_a_driver_that_is_mounted_as_on_gke(tmp_path):
    (tmp_path / "lib64").mkdir()
    compiler = ["g++", "-shared", "-x", "c", "-", "-o", tmp_path / "lib64/libcuda.so.1"]
    subprocess.run(compiler, input=b"int mounted(void) { return 580; }", check=True)
    image = variables("engine-cuda")
    env = {name: text.replace("/usr/local/nvidia", str(tmp_path)) for name, text in image.items()}
    load = "import ctypes; print(ctypes.CDLL('libcuda.so.1').mounted())"
    assert subprocess.check_output([sys.executable, "-c", load], env=env) == b"580\n"
    assert image["PATH"].startswith("/opt/pelton/bin:")


def test_with_tls_everywhere_it_is_healthy_and_scraped(images, tiny_model, tmp_path):
    override = manual_yaml("deploy.md", "TLS")
    tokenizer = override["services"]["tokenizer"]
    tokenizer["volumes"] = [each.replace(".", str(tmp_path), 1) for each in tokenizer["volumes"]]
    override["services"]["engine"] = copy.deepcopy(tokenizer)
    tokenizer["environment"]["PELTON_ENGINE_CA"] = "/tls/ca.crt"
    tokenizer["environment"]["PELTON_TLS_CLIENT_CA"] = "/tls/clients.crt"
    (tmp_path / "override.yml").write_text(yaml.safe_dump(override))
    files = ("docker-compose.yml", tmp_path / "override.yml")
    config = compose_config(*files, PELTON_API_KEY=KEY, PELTON_MODEL=str(tiny_model))
    with Compose(config, images, tmp_path) as stack:
        credentials = write_certificates(tmp_path / "tls", *stack.network.values())
        stack.up("tokenizer", "prometheus")
        with pelton.Client(stack.published(50051), api_key=KEY, credentials=credentials) as client:
            assert list(client.generate("Hello", max_tokens=4))
        query = (
            f"http://{stack.network['prometheus']}:9090/api/v1/query?query=pelton_requests_total"
        )
        wait_for(lambda: fetch_when_up(query)["data"]["result"], 60)


def test_the_published_port_answers_with_no_compiler(stack):
    with pelton.Client(stack.published(50051), api_key=KEY) as client:
        answer = client.chat("What is the capital of France?", temperature=0, max_tokens=16)
        assert "Paris" in "".join(piece.text for piece in answer)


def test_the_loadtest_profile_runs_from_its_web_ui(stack):
    stack.up("locust")
    url = f"http://{stack.published(8089)}"
    fetch_when_up(f"{url}/stats/requests")
    form = {"user_count": 1, "spawn_rate": 1, "prompt_words": 8, "output_tokens": 4}
    assert fetch(f"{url}/swarm", form)["success"]
    wait_for(lambda: fetch(f"{url}/stats/requests")["stats"][-1]["num_requests"] >= 2)
    stats = fetch(f"{url}/stats/requests")
    stack.stop("locust")
    assert stats["errors"] == []
    assert {"first token", "whole request"} <= {row["name"] for row in stats["stats"]}


def test_every_query_of_the_dashboard_finds_data_in_prometheus(stack):
    stack.up("prometheus")
    url = f"http://{stack.containers['prometheus'].address}:9090/api/v1/query?"
    with pelton.Client(stack.published(50051), api_key=KEY) as client:
        list(client.generate("Hello", max_tokens=4, ignore_eos=True))
    dashboard = json.loads((ROOT / "deploy/monitoring/dashboards/pelton.json").read_text())
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        query = url + urlencode({"query": target["expr"].replace("$__rate_interval", "1m")})
        wait_for(lambda query=query: fetch_when_up(query)["data"]["result"], 60)


def test_stopping_lets_an_open_stream_finish(stack):
    with pelton.Client(stack.published(50051), api_key=KEY) as client:
        stream = client.generate("Once upon a time", max_tokens=24, ignore_eos=True)
        pieces = [next(stream)]
        assert stack.stop("tokenizer") == 0
        pieces += stream
    assert pieces[-1].end.usage.completion_tokens == 24
    assert stack.stop("engine") == 0
    stack.up("tokenizer")
