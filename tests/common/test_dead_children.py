"""A child that dies before its parent has written to it is a dead child like any other."""

import os
import signal
import subprocess
import sys
import threading

import pytest

from pelton_cli import main as command
from pelton_cli.supervisor.supervisor import Child
from pelton_common import children
from pelton_common.errors import EngineFailure
from pelton_engine.grammar.bitmasks import Bitmasks
from pelton_engine.grammar.sandbox import Outline, Sandbox
from pelton_engine.grammar.worker_pool import WorkerPool
from pelton_engine.parallel.processes import Followers
from tests.server import PELTON, TIMEOUT, Server

KILLED = "was ended by SIGKILL"


def kill_each_child_as_it_starts(patch=setattr):
    class Killed(subprocess.Popen):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.kill()
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)

    patch(children.subprocess, "Popen", Killed)


@pytest.fixture
def dying(monkeypatch):
    kill_each_child_as_it_starts(monkeypatch.setattr)


@pytest.mark.parametrize("service", ["serve", "tokenizer", "engine"])
def test_a_service_ends_with_one_line(service):
    with Server(
        command=service, program=[sys.executable, "-m", "tests.common.test_dead_children"]
    ) as server:
        assert server.wait() == 1
        assert KILLED in server.output and server.output.count("\n") == 1


def test_a_supervised_child_that_has_worked_before_is_restarted(dying):
    child = Child("a worker", print)
    child.report = "it was up"
    child.start("text")
    assert not child.receive()
    child.plan_restart(child.reap())
    assert child.start_at is not None


def test_a_rank_is_named(dying):
    followers = Followers(2, lambda _: None)
    with pytest.raises(EngineFailure, match=f"rank 1 {KILLED}"), followers.together():
        followers.start("the first message")


def test_a_grammar_is_not_blamed_for_its_sandbox(dying):
    with pytest.raises(ChildProcessError, match=KILLED):
        Sandbox(Outline(2, {1: b"end"}, 1)).check('start: "a"', threading.Event())


def test_the_lanes_are_found_lost(dying):
    lanes = WorkerPool(1, None, Bitmasks(1, 2))
    with pytest.raises(ConnectionError):
        lanes.receive(TIMEOUT)


def test_a_child_that_is_stopped_before_it_has_spoken_prints_nothing(capfd):
    child = Child("a worker", print)
    child.start("text")
    process = child.process
    child.ask_to_stop(signal.SIGINT)
    with pytest.raises(ConnectionError):
        list(process.channel)
    assert KILLED in child.reap() and not capfd.readouterr().err


@pytest.mark.slow
def test_only_a_closed_standard_output_gives_status_141(tiny_folder, monkeypatch, capfd):
    reader, writer = os.pipe()
    os.close(reader)
    words = [*PELTON, "check", tiny_folder, "--device", "cpu"]
    ended = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE, timeout=TIMEOUT)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")

    def break_another_pipe(_):
        raise BrokenPipeError

    monkeypatch.setattr(command, "run", break_another_pipe)
    with pytest.raises(BrokenPipeError):
        command.main(["chat"])


if __name__ == "__main__":
    kill_each_child_as_it_starts()
    sys.exit(command.main())
