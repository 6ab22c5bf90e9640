import http.client
import shutil
import ssl
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import grpc
import pytest
import trustme

import pelton
from pelton.v1.engine_pb2 import PauseRequest
from tests.calls import CHANGES, failure, fetch, is_serving, joined
from tests.engine.service import Service, fake_model
from tests.scripted_engine import ScriptedEngine
from tests.server import TIMEOUT, Server, free_port, wait_for

KEY = "open-sesame"
ROUTES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "hi"}]},
    "/v1/completions": {"prompt": "hi"},
    "/v1/responses": {"input": "hi"},
    "/v1/messages": {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": "hi"}]},
    "/v1/models": None,
    "/v1/models/m": None,
    "/tokenize": {"prompt": "hi"},
    "/detokenize": {"tokens": [5]},
    "/tokenizer_info": None,
    "/metrics": None,
    "/metrics/": None,
    "/version": None,
}


def test_the_key_guards_every_route_but_health(vocabulary_folder):
    with ScriptedEngine(api_key=KEY) as engine:
        flags = ["--model", vocabulary_folder, "--served-name", "m", "--engine", engine.address]
        with Server(*flags, command="tokenizer", env={"PELTON_API_KEY": KEY}).ready() as server:
            assert is_serving(server.address) and fetch(server, "/health").status == 200
            for path, body in ROUTES.items():
                for header in ("", KEY, f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", "Bearer é"):
                    assert fetch(server, path, body, {"authorization": header}).status == 401
                assert fetch(server, path, body, {"authorization": f"Bearer {KEY}"}).status == 200
                for key, status in ((KEY, 200), (KEY[:-1], 401), ("é", 401)):
                    headers = {"authorization": "Bearer other", "x-api-key": key}
                    assert fetch(server, path, body, headers).status == status

            for key in (None, KEY[:-1]):
                with server.client(api_key=key) as client:
                    assert failure(client.generate("hi")).code == grpc.StatusCode.UNAUTHENTICATED
                    with pytest.raises(pelton.Error, match="UNAUTHENTICATED"):
                        client.tokenize("hi")
                    with pytest.raises(pelton.Error, match="UNAUTHENTICATED"):
                        client.detokenize([5])
            with server.client(api_key=KEY) as client:
                assert joined(client.generate("hi"))
            assert KEY[:-1] not in server.output


def test_the_side_ports_give_health_and_metrics_and_nothing_else(vocabulary_folder, tmp_path):
    pem = tmp_path / "server.pem"
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    health, metrics = free_port(), free_port()
    flags = ["--model", vocabulary_folder, "--workers", 2, "--api-key", KEY, "--tls-cert", pem]
    flags += ["--tls-key", pem, "--health-port", health, "--metrics-port", metrics]
    with (
        ScriptedEngine() as engine,
        Server(*flags, "--engine", engine.address, command="tokenizer").ready() as server,
    ):
        side = SimpleNamespace(url=f"http://127.0.0.1:{metrics}")
        assert is_serving(f"127.0.0.1:{health}") and not is_serving(server.address)
        assert "pelton_requests_waiting" in fetch(side, "/metrics").text
        assert fetch(side, "/metrics", None, {"origin": "https://app.example"}).status == 403
        for path, body in (ROUTES | CHANGES).items():
            if not path.startswith("/metrics"):
                assert fetch(side, path, body, {"x-api-key": KEY}).status == 404
        with pelton.Client(f"127.0.0.1:{health}", api_key=KEY) as client:
            assert failure(client.generate("hi")).code == grpc.StatusCode.UNIMPLEMENTED
        engine.stop()
        wait_for(lambda: not is_serving(f"127.0.0.1:{health}"))
        wait_for(lambda: fetch(side, "/health").status == 503)
        assert server.stop() == 0


def test_only_pages_from_the_named_origins_may_call(vocabulary_folder, scripted_server):
    def readers(server, origin):
        """Whom the preflight admits, which has no key, and whom the reply does."""
        asking = {"access-control-request-method": "POST", "origin": origin}
        asking["access-control-request-headers"] = "authorization"
        with closing(http.client.HTTPConnection("127.0.0.1", server.ports[1])) as connection:
            connection.request("OPTIONS", "/tokenize", headers=asking)
            preflight = connection.getresponse()
        reply = fetch(server, "/tokenize", {"prompt": "hi"}, {"origin": origin})
        return {each.headers["access-control-allow-origin"] for each in (preflight, reply)}

    def refuses_everywhere(server, origin):
        headers = {"origin": origin, "content-type": "text/plain", "x-api-key": KEY}
        routes = ROUTES | CHANGES | {"/health": None, "/server_info": None}
        replies = [fetch(server, path, body, headers) for path, body in routes.items()]
        return all(reply.status == 403 and "--cors-origins" in reply.text for reply in replies)

    page = "https://app.example"
    flags = ["--model", vocabulary_folder, "--workers", 1, "--api-key", KEY, "--cors-origins", page]
    with (
        ScriptedEngine() as engine,
        Server(*flags, "--engine", engine.address, command="tokenizer").ready() as server,
    ):
        assert readers(server, page) == {page}
        assert fetch(server, "/version", None, {"origin": page, "x-api-key": KEY}).status == 200
        assert readers(server, "https://other.example") == {None}
        for origin in ("https://other.example", f"{page}.other.example", "null", "", server.url):
            assert refuses_everywhere(server, origin)
    assert readers(scripted_server, page) == {None} and refuses_everywhere(scripted_server, page)


@pytest.mark.parametrize("api_key", [KEY, pytest.param(None, marks=pytest.mark.slow)])
def test_changes_can_have_a_key_of_their_own(vocabulary_folder, tmp_path, api_key):
    keys = {"api_key": api_key, "control_key": "trainer"}
    env = {f"PELTON_{name.upper()}": key or "" for name, key in keys.items()}
    with Service(fake_model(), keys, weights_root=str(tmp_path)).ready() as engine:
        with pytest.raises(grpc.RpcError, match="--control-key"):
            engine.stub.Pause(PauseRequest(), metadata=[("authorization", f"Bearer {api_key}")])
        folder = shutil.copytree(vocabulary_folder, tmp_path / "model")
        (folder / "config.json").write_text("{}")
        flags = ["--model", folder, "--workers", 1, "--engine", f"127.0.0.1:{engine.port}"]
        with Server(*flags, command="tokenizer", env=env).ready() as server:
            user, trainer = ({"authorization": f"Bearer {key}"} for key in keys.values())
            for path, body in CHANGES.items():
                assert fetch(server, path, body).status == 401
                assert fetch(server, path, body, user).status == (403 if api_key else 401)
            with server.client(api_key=api_key) as client:
                for change in (client.pause, client.resume, partial(client.unload_adapter, "a")):
                    with pytest.raises(pelton.Error, match="--control-key"):
                        change()
                assert not client.info().paused
            assert fetch(server, "/pause", b"", trainer).json["paused"]
            with server.client(api_key="trainer") as client:
                assert not client.resume().paused
                assert joined(client.generate([5], max_tokens=2))


@pytest.mark.slow
def test_mutual_tls_joins_the_services_and_keeps_strangers_out(tiny_folder, tmp_path):
    authority = trustme.CA()
    ours, foreign = authority.issue_cert("127.0.0.1"), trustme.CA().issue_cert("127.0.0.1")
    ca, cert, key = (tmp_path / name for name in ("ca.pem", "cert.pem", "key.pem"))
    authority.cert_pem.write_to_path(ca)
    ours.cert_chain_pems[0].write_to_path(cert)
    ours.private_key_pem.write_to_path(key)

    def credentials(identity):
        pems = [identity.private_key_pem, identity.cert_chain_pems[0]] if identity else []
        return grpc.ssl_channel_credentials(ca.read_bytes(), *(pem.bytes() for pem in pems))

    def https_status(server, identity):
        context = ssl.create_default_context(cafile=ca)
        if identity:
            identity.configure_cert(context)
        connection = http.client.HTTPSConnection(
            "127.0.0.1", server.ports[1], timeout=TIMEOUT, context=context
        )
        connection.request("GET", "/health")
        return connection.getresponse().status

    flags = ["--model", tiny_folder, "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", ca]
    with (
        Server(*flags, "--device", "cpu", command="engine") as engine,
        Server(
            *flags, "--engine", engine.address, "--engine-ca", ca, command="tokenizer"
        ) as server,
        Server(*flags[:2], "--engine", engine.address, command="tokenizer") as plaintext,
    ):
        engine.ready(), server.ready()
        with server.client(credentials=credentials(ours)) as client:
            assert len(joined(client.generate("hi", max_tokens=3, ignore_eos=True)).token_ids) == 3
        assert https_status(server, ours) == 200

        for stranger in (None, credentials(None), credentials(foreign)):
            for service in (server, engine):  # once in, a call to the engine is UNIMPLEMENTED
                with service.client(credentials=stranger) as client:
                    assert failure(client.generate("hi")).code == grpc.StatusCode.UNAVAILABLE
        for identity in (None, foreign):
            with pytest.raises(OSError):
                https_status(server, identity)
        wait_for(lambda: "check its address and TLS settings" in plaintext.output)
        assert not is_serving(plaintext.address)
