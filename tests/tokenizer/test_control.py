"""Adapters, versions and the calls that change them, against a scripted engine."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import pelton
from pelton.v1 import engine_pb2 as pb
from pelton.v1.common_pb2 import Error, FinishReason
from pelton_common.errors import Code
from tests.calls import CHANGES, chat, complete, failure, fetch, is_serving, joined
from tests.scripted_engine import ScriptedEngine
from tests.server import Server, wait_for

KEY = {"authorization": "Bearer secret"}


class ChangingEngine(ScriptedEngine):
    """Keeps the requests of its control calls, and announces nothing on its streams."""

    def __init__(self):
        super().__init__(api_key="secret")
        self.requests, self.refusal, self.hangs = [], None, False
        self.info.MergeFrom(pb.GetEngineInfoResponse(dtype="bfloat16", fingerprint="f"))
        self.info.takes_updates, self.info.max_adapters, self.info.max_adapter_rank = True, 8, 16

    async def change(self, request, context):
        self.requests.append(request)
        if self.refusal:
            await context.abort(self.refusal, "the engine's own words")
        if self.hangs:
            await asyncio.Event().wait()
        if isinstance(request, pb.LoadAdapterRequest):
            self.info.adapters.add(name=request.name)
        return getattr(pb, type(request).__name__.replace("Request", "Response"))(info=self.info)

    UpdateWeights = LoadAdapter = UnloadAdapter = Pause = Resume = change


@pytest.fixture(scope="module")
def shared(vocabulary_folder):
    flags = ["--model", vocabulary_folder, "--served-name", "m", "--api-key", "secret"]
    flags += ["--workers", 1, "--logprobs-mode", "processed_logprobs"]
    with (
        ChangingEngine() as engine,
        Server(*flags, "--engine", engine.address, command="tokenizer").ready() as server,
    ):
        server.engine = engine
        yield server
        assert "Traceback" not in server.output


@pytest.fixture
def server(shared):
    engine = shared.engine
    engine.requests, engine.refusal, engine.hangs = [], None, False
    engine.info.weights_version, engine.info.fingerprint = 0, "f"
    del engine.info.adapters[:]
    engine.info.lost_adapters.clear()
    return shared


@pytest.fixture
def client(server):
    with server.client(api_key="secret") as client:
        yield client


def post(server, path, body):
    return fetch(server, path, body, KEY)


def restart(server):
    server.engine.stop()
    wait_for(lambda: not is_serving(server.address))
    server.engine.start()
    wait_for(lambda: is_serving(server.address))


def test_http_and_both_clients_make_the_same_calls_of_the_engine(server, client):
    expected = [
        pb.UpdateWeightsRequest(weight_dir="step-1"),
        pb.UpdateWeightsRequest(weight_dir="é", weights_version=0),
        pb.LoadAdapterRequest(name="a", folder="here", replace=True),
        pb.UnloadAdapterRequest(name="a"),
        pb.PauseRequest(mode=pb.PAUSE_MODE_KEEP),
        pb.PauseRequest(mode=pb.PAUSE_MODE_ABORT),
        pb.PauseRequest(mode=pb.PAUSE_MODE_WAIT),
        pb.ResumeRequest(),
    ]
    for path, body in [
        ("/update_weights", {"weight_dir": "step-1", "weights_version": None}),
        ("/update_weights", {"weight_dir": "é", "weights_version": 0}),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "here", "load_inplace": True}),
        ("/v1/unload_lora_adapter", {"lora_name": "a"}),
        ("/pause?clear_cache=false", b""),
        ("/pause?mode=abort", b""),
        ("/pause", {"mode": "wait"}),
        ("/resume", b""),
    ]:
        assert post(server, path, body).json["system_fingerprint"] == "f"

    def calls(client):
        yield client.update_weights("step-1")
        yield client.update_weights("é", version=0)
        yield client.load_adapter("a", "here", replace=True)
        yield client.unload_adapter("a")
        yield from map(client.pause, ["keep", "abort", "wait"])
        yield client.resume()
        yield client.info()

    async def awaited():
        async with pelton.AsyncClient(server.address, api_key="secret") as client:
            return [await call for call in calls(client)]

    assert {info.fingerprint for info in [*calls(client), *asyncio.run(awaited())]} == {"f"}
    assert server.engine.requests == expected * 3


def test_every_change_needs_the_key(server):
    for path, body in [*CHANGES.items(), ("/server_info", None)]:
        assert fetch(server, path, body).status == 401
    with server.client() as keyless, pytest.raises(pelton.Error, match="UNAUTHENTICATED"):
        keyless.pause()
    assert not server.engine.requests


@pytest.mark.parametrize(
    ("code", "status"), [("FAILED_PRECONDITION", 400), ("NOT_FOUND", 404), ("INTERNAL", 500)]
)
def test_the_engines_refusal_is_passed_on(server, client, code, status):
    server.engine.refusal = grpc.StatusCode[code]
    for path, body in CHANGES.items():
        reply = post(server, path, body)
        assert (reply.status, reply.json["error"]["message"]) == (status, "the engine's own words")
    with pytest.raises(pelton.Error, match=f"{code}: the engine's own words"):
        client.resume()


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/update_weights", {"update_info": {"names": []}}, "weight_dir"),
        ("/update_weights", {"weight_dir": ""}, "weight_dir"),
        ("/update_weights", {"weight_dir": "a", "weights_version": -1}, "weights_version"),
        ("/update_weights", b"", "not valid JSON"),
        ("/v1/load_lora_adapter", {"lora_name": "a"}, "lora_path"),
        ("/v1/load_lora_adapter", {"lora_name": "m", "lora_path": "a"}, "that of the model"),
        ("/v1/unload_lora_adapter", {"lora_name": 3}, "lora_name"),
        ("/pause?mode=soon", b"", "keep, wait, abort"),
    ],
)
def test_a_mistake_is_named_and_never_reaches_the_engine(server, path, body, words):
    assert words in post(server, path, body).refusal
    assert not server.engine.requests


def test_a_change_whose_engine_is_lost_says_so(server, client):
    server.engine.hangs = True
    with ThreadPoolExecutor() as threads:
        over_http = threads.submit(post, server, "/resume", b"")
        over_grpc = threads.submit(client.resume)
        wait_for(lambda: len(server.engine.requests) == 2)
        restart(server)
    assert over_http.result().status == 503 and "may not have taken" in over_http.result().text
    assert over_grpc.exception().code == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["hi", "ho"]}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "hi"}], "n": 2}),
        ("/v1/responses", {"input": "hi"}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 9}),
    ],
)
def test_each_dialect_takes_an_adapter_as_its_model_and_names_the_version(
    server, path, body, stream
):
    server.engine.info.adapters.add(name="poet")  # as through another worker
    server.engine.info.weights_version = 7
    script = server.engine.script([70, 2])
    body = body | {"model": "poet", "stream": stream, "cache_salt": script.salt}
    reply = post(server, path, body)
    assert reply.headers["x-weights-version"] == "7" and '"model":"poet"' in reply.text
    assert {start.adapter for start in script.starts} == {"poet"}
    if "completions" in path:
        for each in reply.events if stream else [reply.json]:
            assert (each["weights_version"], each["system_fingerprint"]) == (7, "fpoet")


def test_adapters_are_listed_found_and_missed(server, client):
    client.load_adapter("a/poet", "here")
    cards = post(server, "/v1/models", None).json["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("m", None), ("a/poet", "m")]
    assert post(server, "/v1/models/a/poet", None).json == cards[1]
    end = joined(client.generate("hi", adapter="a/poet")).end
    assert end.HasField("weights_version") and end.fingerprint == "fa/poet"
    missed = post(server, "/v1/completions", {"prompt": "hi", "model": "bard"})
    assert missed.status == 404 and "only 'm', 'a/poet'" in missed.text
    assert failure(client.generate("hi", adapter="bard")).code == grpc.StatusCode.NOT_FOUND


def test_an_engine_without_adapters_is_never_sent_one(scripted_server, scripted_client):
    assert failure(scripted_client.generate("hi", adapter="a")).code == grpc.StatusCode.NOT_FOUND
    assert chat(scripted_server, model="a").status == 404
    config = fetch(scripted_server, "/server_info").json["vllm_config"]
    assert config["lora_config"] is None
    assert config["model_config"]["logprobs_mode"] == "raw_logprobs"
    assert complete(scripted_server).headers["x-weights-version"] == "0"


def test_the_server_says_what_a_trainer_asks_and_keeps_to_it(server, client):
    config = post(server, "/server_info?config_format=json", None).json["vllm_config"]
    assert config["lora_config"] == {"max_loras": 8, "max_lora_rank": 16}
    assert config["model_config"]["dtype"] == "torch.bfloat16"
    assert config["model_config"]["logprobs_mode"] == "processed_logprobs"
    script = server.engine.script([2])
    for asked in (None, False):
        joined(client.generate("hi", cache_salt=script.salt, logprobs_after_temperature=asked))
    assert [start.params.logprobs_after_temperature for start in script.starts] == [True, False]


@pytest.mark.parametrize(
    ("version", "fingerprint", "resumes"), [(3, "g", True), (0, "f", False), (4, "g", False)]
)
def test_a_stream_resumes_only_on_its_own_version(server, client, version, fingerprint, resumes):
    info, script = server.engine.info, server.engine.script([5, 6, 2], pause_after=1)
    restart(server)
    info.weights_version, info.fingerprint = 3, "g"  # since the worker last heard
    pieces = client.generate("hi", cache_salt=script.salt)
    first = next(pieces)
    info.weights_version, info.fingerprint = version, fingerprint
    restart(server)
    script.pause_after = None
    if resumes:
        whole = joined([first, *pieces])
        assert (whole.token_ids, whole.end.weights_version) == ([5, 6, 2], 3)
    else:
        with pytest.raises(pelton.Error, match=r"UNAVAILABLE.*other weights"):
            next(pieces)


@pytest.mark.parametrize("code", [Code.NOT_FOUND, Code.INVALID_ARGUMENT])
def test_a_stream_that_the_next_engine_refuses_may_be_retried(server, client, code):
    """As when its adapter was unloaded, or the next engine's context is shorter."""
    script = server.engine.script([5, 6, 2], pause_after=1)
    pieces = client.generate("hi", cache_salt=script.salt)
    next(pieces)
    script.refusal = Error(code=code, message="there is no adapter")
    restart(server)
    error = failure(pieces)
    assert error.code == grpc.StatusCode.UNAVAILABLE and "no adapter" in error.message


def test_an_adapter_that_a_restart_has_lost_is_unavailable(server, client):
    server.engine.info.lost_adapters["poet"] = "its folder is gone"
    reply = post(server, "/v1/completions", {"prompt": "hi", "model": "poet"})
    assert reply.status == 503 and "folder is gone" in reply.text
    assert failure(client.generate("hi", adapter="poet")).code == grpc.StatusCode.UNAVAILABLE


def test_a_request_that_a_pause_aborts_fails_and_is_not_resumed(server, client):
    script = server.engine.script([5], reason=FinishReason.FINISH_REASON_CANCELLED)
    error = failure(client.generate("hi", cache_salt=script.salt))
    assert error.code == grpc.StatusCode.UNAVAILABLE and "pause" in error.message
    assert len(script.starts) == 1
