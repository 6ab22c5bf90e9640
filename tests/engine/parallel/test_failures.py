"""The ranks live and die together."""

import gc
import signal
import subprocess
import sys

import grpc
import psutil
import pytest

from pelton_common.errors import StartupError
from pelton_engine.engine import EngineFailure
from pelton_engine.parallel.processes import Followers
from pelton_engine.runtime.cache import sizing
from tests.checkpoints import save_checkpoint
from tests.engine.reference import greedy, make_engine
from tests.engine.service import Service, start
from tests.server import Server, is_gone, wait_for

pytestmark = pytest.mark.slow


def followers_of(process):
    """By rank."""
    found = [child for child in process.children(recursive=True) if not is_gone(child)]
    return [child for child in found if "pelton_engine.parallel.follower" in child.cmdline()]


@pytest.fixture
def new_followers():
    """Those that this test has started in this process and that still run."""
    earlier = followers_of(psutil.Process())
    return lambda: [child for child in followers_of(psutil.Process()) if child not in earlier]


def test_the_command_serves_on_loopback_alone_and_its_kill_ends_every_rank(tiny_model):
    with Server("--model", tiny_model, "--tensor-parallel", 2, "--workers", 1).ready() as server:
        assert "2 x " in server.output
        with server.client() as client:
            replies = client.generate("one", max_tokens=5, ignore_eos=True)
            assert sum(len(reply.token_ids) for reply in replies) == 5
        processes = server.descendants()
        [follower] = followers_of(psutil.Process(server.process.pid))
        sockets = [s for rank in (follower, follower.parent()) for s in rank.net_connections()]
        assert {s.laddr.ip for s in sockets} == {"127.0.0.1"}
        server.process.kill()
        wait_for(lambda: all(map(is_gone, processes)))


@pytest.mark.parametrize(
    ("fault", "busy", "words"),
    [
        (signal.SIGKILL, False, "rank 1 was ended by SIGKILL"),
        (signal.SIGSTOP, True, "rank 1 has not answered"),
    ],
)
def test_a_dead_or_hung_rank_ends_the_service_with_one_line(tiny_model, fault, busy, words):
    options = {"model": str(tiny_model), "device": "cpu", "tensor_parallel": 2}
    with Service(options, stall_timeout=600) as service:
        call = service.ready().call(
            start(0, [1], max_tokens=30_000 if busy else 1, ignore_eos=True)
        )
        call.read_tokens(0, 1)
        [follower] = followers_of(psutil.Process(service.process.pid))
        ranks = [follower.parent(), follower]
        follower.send_signal(fault)
        assert call.status() == grpc.StatusCode.UNAVAILABLE
        status, errors = service.exit()
        assert (status, errors.count("\n")) == (1, 1)
        assert words in errors and words in call.rpc.details()
        wait_for(lambda: all(map(is_gone, ranks)))


def test_an_embedded_engine_names_the_rank_that_died_and_ends_the_others(
    tmp_path, new_followers, capfd
):
    save_checkpoint(tmp_path, hidden_size=96, num_attention_heads=3, num_key_value_heads=3)
    engine = make_engine(tmp_path, tensor_parallel=3)
    steps = engine.stream([[1]], greedy(2000))
    next(steps)
    new_followers()[1].kill()
    with pytest.raises(EngineFailure, match="rank 2 was ended by SIGKILL"):
        list(steps)
    assert not new_followers()
    assert "Traceback" not in capfd.readouterr().err
    with pytest.raises(EngineFailure, match="rank 2"):
        engine.generate([[1]], greedy(1))


def test_a_rank_that_dies_with_its_orders_unread_is_not_waited_for(
    tiny_model, new_followers, monkeypatch
):
    def send_and_kill(self, message):
        [follower] = new_followers()
        follower.suspend()
        send(self, message)
        follower.kill()

    send = Followers.send
    monkeypatch.setattr(Followers, "send", send_and_kill)
    with pytest.raises(EngineFailure, match="rank 1 was ended by SIGKILL"):
        make_engine(tiny_model, tensor_parallel=2)


def test_the_ranks_take_the_smallest_pool_and_end_with_their_engine(
    tiny_model, new_followers, monkeypatch
):
    monkeypatch.setattr(sizing, "pool_pages", lambda *_: 1000)  # on this rank alone
    engine = make_engine(tiny_model, tensor_parallel=2, kv_cache_tokens=64)
    assert engine.capacity.pages == 4
    assert new_followers()
    del engine
    gc.collect()
    assert not new_followers()


def test_a_rank_that_cannot_load_says_why(tiny_model, new_followers, monkeypatch):
    monkeypatch.setattr(sizing, "pool_pages", lambda *_: 4)
    with pytest.raises(StartupError, match=r"rank 1: a KV cache of .* does not fit"):
        make_engine(tiny_model, tensor_parallel=2, kv_cache_tokens=10**12)
    assert not new_followers()


def test_a_follower_dies_with_the_program_that_embeds_the_engine(tiny_model):
    program = (
        "import sys; from pelton_engine.engine import Engine, EngineOptions\n"
        "engine = Engine(EngineOptions(sys.argv[1], device='cpu', tensor_parallel=2))\n"
        "print(flush=True); input()"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program, tiny_model], **pipes) as process:
        process.stdout.readline()
        [follower] = followers_of(psutil.Process(process.pid))
        process.kill()
        wait_for(lambda: is_gone(follower))
        assert not process.stderr.read()
