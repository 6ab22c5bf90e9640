"""How the engine service starts, fails and stops, against real processes around a fake runner."""

import signal
import socket

import grpc
import psutil
import pytest

from pelton.v1 import common_pb2
from pelton_common.errors import Code
from tests.engine.service import Service, cancel, fake_model, start
from tests.server import is_gone, wait_for

PACED = fake_model(pages=4096, step_seconds=0.005)
ENDLESS = start(0, [1], max_tokens=60_000)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_while_loading_calls_are_unavailable_and_any_signal_leaves_no_child(stop):
    with Service(fake_model(load_seconds=600)) as service:
        assert wait_for(service.health) == "NOT_SERVING"
        assert service.call(ENDLESS).status() == grpc.StatusCode.UNAVAILABLE
        child = service.loop_process()
        service.process.send_signal(stop)
        assert service.exit() == (-stop if stop == signal.SIGKILL else 0, "")
        wait_for(lambda: is_gone(child))


def test_the_loop_dies_with_its_frontend_in_mid_step_and_the_port_can_be_used_again():
    with Service(fake_model(step_seconds=600)) as service:
        service.ready().call(start(0, [1]))
        wait_for(lambda: service.info().waiting)
        child = service.loop_process()
        service.process.kill()
        wait_for(lambda: is_gone(child))
    with Service(PACED, port=service.port) as again:
        assert len(again.ready().call(start(0, [1], max_tokens=3)).finish()[0].token_ids) == 3


@pytest.mark.parametrize(
    ("fault", "words"), [(signal.SIGKILL, "ended by SIGKILL"), (signal.SIGSTOP, "no progress")]
)
def test_a_dead_or_hung_loop_ends_open_streams_and_the_service(fault, words):
    with Service(PACED, stall_timeout=1.5) as service:
        call = service.ready().call(ENDLESS).read_tokens(0, 1)
        child = service.loop_process()
        child.send_signal(fault)
        assert call.status() == grpc.StatusCode.UNAVAILABLE
        assert service.health() != "SERVING"
        status, errors = service.exit()
        assert (status, errors.count("\n")) == (1, 1)
        assert words in errors and words in call.rpc.details()
        assert is_gone(child)


def test_sigterm_finishes_what_runs_refuses_the_rest_and_exits_cleanly():
    with Service(PACED) as service:
        call = service.ready().call(ENDLESS).read_tokens(0, 1)
        service.process.terminate()
        wait_for(lambda: service.health() == "NOT_SERVING")
        assert call.send(start(1, [1])).read_end(1).end.error.code == Code.UNAVAILABLE
        call.read_tokens(0, len(call.outputs[0].token_ids) + 60)
        assert call.send(cancel(0)).read_end(0).end.reason == common_pb2.FINISH_REASON_CANCELLED
        assert service.exit() == (0, "")


def test_requests_that_outlast_the_grace_time_end_unavailable():
    with Service(PACED, drain_timeout=0.1) as service:
        call = service.ready().call(ENDLESS).read_tokens(0, 1)
        service.process.terminate()
        assert call.status() == grpc.StatusCode.UNAVAILABLE
        assert service.exit() == (0, "")


def test_a_reader_that_stalls_holds_up_no_one_and_is_dropped_past_the_cap():
    model = fake_model(pages=4096, slots=64, step_tokens=512, shared_step_tokens=512)
    with Service(model, max_unread_tokens=200_000) as service:
        commands = [start(i, [1], max_tokens=250, logprobs=20) for i in range(4000)]
        stalled = service.ready().call(*commands).read_tokens(0, 1)
        assert len(service.call(start(0, [1], max_tokens=50)).finish()[0].token_ids) == 50
        service.wait_until_idle()
        assert stalled.status() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_the_api_key_guards_everything_but_health():
    with Service(PACED, {"api_key": "open sesame"}) as service:
        command = start(0, [1], max_tokens=2)
        assert service.ready().call(command).status() == grpc.StatusCode.UNAUTHENTICATED
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            service.info()
        call = service.call(command, metadata=[("authorization", "Bearer open sesame")])
        assert len(call.finish()[0].token_ids) == 2


def test_a_taken_port_or_a_bad_checkpoint_fails_with_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        cases = [
            (PACED, port, f"127.0.0.1:{port}"),
            ({"model": str(tmp_path)}, None, "config.json"),
        ]
        for model, port, words in cases:
            with Service(model, port=port) as service:
                status, errors = service.exit()
                assert (status, errors.count("\n")) == (1, 1)
                assert words in errors


@pytest.mark.slow
def test_the_loop_and_its_grammar_processes_all_die_with_the_frontend(tiny_model):
    with Service({"model": str(tiny_model), "device": "cpu"}) as service:
        service.ready().call(start(0, [3], regex="a{9000}")).read_tokens(0, 1)
        descendants = psutil.Process(service.process.pid).children(recursive=True)
        assert len(descendants) == 3, "the loop, a grammar worker and its sandbox"
        service.process.kill()
        wait_for(lambda: all(map(is_gone, descendants)))
