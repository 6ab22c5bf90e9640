"""The engine service against a model of what it should serve, with a fault at every point."""

import itertools
import random
import shutil
from dataclasses import dataclass, field, replace

import grpc
import pytest

from pelton.v1 import engine_pb2 as pb
from pelton_common.errors import Code
from pelton_engine.core.request import Request, Sampling
from tests.engine.control import faults
from tests.engine.fake_runner import expected_tokens
from tests.engine.service import Service, cancel, fake_model, start
from tests.server import TIMEOUT, wait_for

Status = grpc.StatusCode
PROMPT = [1, 2, 3]
FILE_FAULTS = ["check kill", "write kill"]
JOURNAL_FAULTS = [
    f"{when} {step} {fault}"
    for when, step, fault in itertools.product(
        ("before", "after"), ("stage", "commit"), ("kill", "full")
    )
]
CASES = [(change, fault) for change in ("update", "load") for fault in FILE_FAULTS]
CASES += itertools.product(("update", "load", "unload", "pause"), JOURNAL_FAULTS)


@dataclass(frozen=True)
class Model:
    """Weights and adapters are numbers. Their folders are named for them."""

    weights: int = 0
    version: int = 0
    adapters: dict = field(default_factory=dict)
    paused: bool = False
    lost: frozenset = frozenset()  # numbers whose folders a restart has missed

    def tokens(self, adapter, count):
        seed = self.weights + self.adapters.get(adapter, 0)
        return expected_tokens(Request(0, PROMPT, count, Sampling(seed=seed)))

    @property
    def shown(self):
        """As `World.shown`."""
        if self.weights in self.lost:
            return ("lost", None, self.paused, self._folders)
        return ("paused" if self.paused else "serving", self.version, self.paused, self._folders)

    @property
    def _folders(self):
        return {name: str(n) for name, n in self.adapters.items() if n not in self.lost}


def ask(request_id, count, adapter=""):
    command = start(request_id, PROMPT, max_tokens=count, seed=0)
    command.start.adapter = adapter
    return command


class World:
    def __init__(self, root, **options):
        self.root, self.model, self._numbers = root, Model(), itertools.count(1)
        self.journal = root / "state" / "journal"
        self.journal.parent.mkdir()
        self._options = {"weights_root": str(root), "weights_journal": str(self.journal), **options}
        self._start()

    def close(self):
        self.service.__exit__()

    def restart(self):
        self.close()
        self._start()
        used = {self.model.weights, *self.model.adapters.values()} - {0}
        lost = {number for number in used if not (self.root / str(number)).exists()}
        self.model = replace(self.model, lost=frozenset(lost))

    def _start(self):
        self.service = Service(fake_model(pages=4096, step_seconds=0.001), **self._options)
        self.stub = self.service.stub
        wait_for(self.service.has_loaded)

    def new_folder(self):
        number = next(self._numbers)
        (self.root / str(number)).mkdir()
        (self.root / str(number) / "number").write_text(str(number))
        return number

    def lay(self, fault):
        (self.root / "fault").write_text(fault)

    def plan(self, change, name="x"):
        """The call, its request, and the model after it."""
        model = self.model
        if change == "update":
            number = self.new_folder()
            after = replace(model, weights=number, version=model.version + 1)
            return self.stub.UpdateWeights, pb.UpdateWeightsRequest(weight_dir=str(number)), after
        if change == "load":
            number = self.new_folder()
            request = pb.LoadAdapterRequest(name=name, folder=str(number), replace=True)
            after = replace(model, adapters=model.adapters | {name: number})
            return self.stub.LoadAdapter, request, after
        if change == "unload":
            after = replace(model, adapters={n: a for n, a in model.adapters.items() if n != name})
            return self.stub.UnloadAdapter, pb.UnloadAdapterRequest(name=name), after
        if model.paused:
            return self.stub.Resume, pb.ResumeRequest(), replace(model, paused=False)
        return self.stub.Pause, pb.PauseRequest(), replace(model, paused=True)

    def change(self, change, name="x"):
        call, request, after = self.plan(change, name)
        call(request, timeout=TIMEOUT)
        self.model = after

    @property
    def shown(self):
        info = self.service.info()
        folders = {each.name: each.folder.rpartition("/")[2] for each in info.adapters}
        version = None if info.state == "lost" else info.weights_version
        return (info.state, version, info.paused, folders)

    def verify(self):
        model = self.model
        assert self.shown == model.shown
        is_lost = model.weights in model.lost
        assert self.service.health() == ("NOT_SERVING" if is_lost else "SERVING")
        names = ["", *model.adapters]
        call = self.service.call(*(ask(index, 4, name) for index, name in enumerate(names)))
        if model.paused and not is_lost:
            wait_for(lambda: self.service.info().waiting >= len(names))
            call.send(*map(cancel, range(len(names))))
            assert not any(output.token_ids for output in call.finish().values())
            return
        for index, output in call.finish().items():
            if is_lost or model.adapters.get(names[index]) in model.lost:
                assert output.end.error.code == Code.UNAVAILABLE
                assert "restarted without" in output.end.error.message
            else:
                assert output.token_ids == model.tokens(names[index], 4)
                assert output.weights_version == model.version

    def change_with_fault(self, change, name, fault):
        """Beside a request that is running, which keeps to the weights that it began on."""
        before, running = self.model, None
        if before.shown[0] == "serving":
            adapter = name if name in before.shown[3] else ""
            running = self.service.call(ask(0, 40, adapter)).read_tokens(0, 1)
        call, request, after = self.plan(change, name)
        self.lay(fault)
        with pytest.raises(grpc.RpcError) as failure:
            call(request, timeout=TIMEOUT)
        if fault.endswith("stage full"):
            assert failure.value.code() == Status.INTERNAL and "No space" in failure.value.details()
            self.verify()
        else:
            assert failure.value.code() == Status.UNAVAILABLE
            self.service.exit()
            self.model = after if fault.startswith("after commit") else before
        if running:
            running.rpc.cancel() if self.service.process.poll() is None else running.status()
            tokens = running.outputs[0].token_ids
            assert tokens == before.tokens(adapter, 40)[: len(tokens)]
        self.restart()


@pytest.fixture
def make_world(tmp_path, monkeypatch):
    monkeypatch.setenv(faults.VARIABLE, str(tmp_path / "fault"))
    worlds = []
    yield lambda **options: worlds.append(World(tmp_path, **options)) or worlds[-1]
    for world in worlds:
        world.close()


@pytest.fixture
def world(make_world):
    return make_world()


@pytest.mark.parametrize(
    ("seed", "count"), [(1, 3), pytest.param(0, len(CASES), marks=pytest.mark.slow)]
)
def test_whatever_fails_and_wherever_the_engine_serves_what_it_acknowledged(world, seed, count):
    rng = random.Random(seed)
    for change, fault in rng.sample(CASES, count):
        for _ in range(rng.randrange(3)):
            world.change(rng.choice(["update", "load", "load", "pause"]), rng.choice("xy"))
            world.verify()
        name = rng.choice("xy")
        if change == "unload" and name not in world.model.adapters:
            world.change("load", name)
        if rng.random() < 0.3 and world.journal.exists():
            shutil.rmtree(world.journal.parent, ignore_errors=True)
            wait_for(lambda: world.journal.exists() or world.model == Model())
            world.journal.parent.mkdir(exist_ok=True)
        if rng.random() < 0.3:
            number = rng.choice([world.model.weights, *world.model.adapters.values()])
            shutil.rmtree(world.root / str(number), ignore_errors=True)
        world.change_with_fault(change, name, fault)
        world.verify()


def test_lost_weights_are_unhealthy_and_their_number_is_not_reused(world):
    world.change("update")
    shutil.rmtree(world.root / "1")
    world.restart()
    assert world.model.shown[0] == "lost"
    world.verify()
    world.change("update")
    assert world.model.version == 2
    world.verify()


def test_a_restart_into_a_pause_says_so(world):
    world.change("pause")
    world.restart()
    world.service.process.terminate()
    assert "restarted into a pause" in world.service.exit()[1]


@pytest.mark.slow
@pytest.mark.parametrize("point", ["check", "write"])
def test_a_load_may_be_slow_but_one_that_makes_no_progress_is_a_stall(make_world, point):
    world = make_world(stall_timeout=1.5)
    world.lay(f"{point} crawl")
    world.change("update")
    world.lay(f"{point} hang")
    with pytest.raises(grpc.RpcError, match="no progress"):
        world.change("update")
    assert world.service.exit()[0] == 1


def test_no_request_waits_for_a_check_or_for_a_change_that_it_has_no_part_in(world):
    for name in "xy":  # which fills both slots
        world.change("load", name)
    endless = world.service.call(ask(0, 60_000, "y")).read_tokens(0, 1)
    (world.root / "empty").mkdir()
    with pytest.raises(grpc.RpcError, match="holds no number"):
        world.stub.UpdateWeights(pb.UpdateWeightsRequest(weight_dir="empty"), timeout=TIMEOUT)
    world.change("load", "x")
    world.verify()

    world.change("pause")
    world.change("load", "x")
    assert world.service.info().running == 1
    world.change("pause")

    call, request, _ = world.plan("load", "y")
    replacing = call.future(request)
    wait_for(lambda: world.journal.with_suffix(".new").exists())
    assert world.service.call(ask(0, 4, "x")).finish()[0].token_ids == world.model.tokens("x", 4)
    assert not replacing.done()
    endless.send(cancel(0))
    replacing.result(TIMEOUT)

    world.lay("check hang")
    call, request, _ = world.plan("update")
    updating = call.future(request)
    wait_for(lambda: not (world.root / "fault").exists())
    assert world.service.call(ask(0, 4)).finish()[0].token_ids == world.model.tokens("", 4)
    assert not updating.done()


def test_requests_that_are_held_behind_an_update_wait_through_an_abort(world):
    call = world.service.call(ask(0, 60_000)).read_tokens(0, 1)
    update, request, after = world.plan("update")
    updating = update.future(request)
    wait_for(lambda: world.shown[0] == "updating")
    call.send(ask(1, 400))
    wait_for(lambda: world.service.info().waiting)
    world.stub.Pause(pb.PauseRequest(mode=pb.PAUSE_MODE_ABORT), timeout=TIMEOUT)
    assert updating.result().info.weights_version == world.service.info().waiting == 1
    world.stub.Resume(pb.ResumeRequest(), timeout=TIMEOUT)
    assert call.finish()[1].token_ids == after.tokens("", 400)
