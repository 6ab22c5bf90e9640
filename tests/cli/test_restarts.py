"""`pelton serve` with changed weights, through a crash or a shutdown."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.calls import complete, failure, fetch, is_serving, joined
from tests.checkpoints import save_checkpoint
from tests.server import Server, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def serve(tiny_folder, tmp_path):
    for name in ("root", "temporary", "state"):
        (tmp_path / name).mkdir()
    save_checkpoint(tmp_path / "root" / "new", seed=1)
    flags = ["--model", tiny_folder, "--device", "cpu", "--dtype", "float32", "--workers", 1]
    flags += ["--weights-root", tmp_path / "root"]
    env = {"OMP_NUM_THREADS": "1", "TMPDIR": str(tmp_path / "temporary")}
    return lambda *more: Server(*flags, *more, env=env).ready()


def kill_engine(server):
    server.listeners(server.ports[2])[0].kill()
    wait_for(lambda: not is_serving(server.address))


def reply(server):
    body = complete(server, seed=1, max_tokens=8, ignore_eos=True).json
    return body["weights_version"], body["system_fingerprint"], body["choices"][0]["text"]


@pytest.mark.parametrize("has_file", [False, True])
def test_a_restart_needs_no_file_of_peltons_own(serve, tmp_path, has_file):
    state = tmp_path / "state"
    with serve(*["--weights-journal", state / "journal"] * has_file) as server:
        old = reply(server)
        assert fetch(server, "/update_weights", {"weight_dir": "new"}).status == 200
        new = reply(server)
        server.listeners(server.ports[2])[0].suspend()  # so that it cannot write the file again
        for folder in (state, tmp_path / "temporary"):
            shutil.rmtree(folder)
        state.write_text("a file, where the journal's folder was")
        kill_engine(server)
        wait_for(lambda: is_serving(server.address))
        assert reply(server) == new and new[0] == 1 and new[2] != old[2]
        second = fetch(server, "/update_weights", {"weight_dir": "new"})
        assert (second.status, reply(server)[0]) == ((500, 1) if has_file else (200, 2))


def test_lost_weights_make_the_server_unhealthy_until_an_update(serve, tmp_path):
    root = tmp_path / "root"
    with serve() as server, server.client() as client:
        client.update_weights("new")
        (root / "new").rename(root / "moved")
        kill_engine(server)
        wait_for(lambda: "restarted without version 1" in complete(server).text)
        assert complete(server).status == fetch(server, "/health").status == 503
        assert failure(client.generate("hi")).code == grpc.StatusCode.UNAVAILABLE
        assert fetch(server, "/server_info").json["state"] == "lost"
        assert client.update_weights("moved").weights_version == 2
        assert reply(server)[0] == 2 and is_serving(server.address)


def test_sigterm_finishes_the_requests_that_a_pause_holds(serve):
    options = {"max_tokens": 1500, "ignore_eos": True}
    with serve() as server, server.client() as client, ThreadPoolExecutor() as threads:
        running = client.generate("hi", **options)
        first = next(running)
        client.pause()
        held = threads.submit(joined, client.generate("hi", **options))
        wait_for(lambda: client.info().waiting)
        server.process.terminate()
        assert len(joined([first, *running]).token_ids) == len(held.result().token_ids) == 1500
        assert server.wait() == 0
