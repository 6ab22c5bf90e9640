"""The engine service's calls that change what it serves, on a real model."""

import json
import shutil

import grpc
import pytest

from pelton.v1 import common_pb2
from pelton.v1 import engine_pb2 as pb
from tests.adapters import save_adapter
from tests.checkpoints import save_checkpoint
from tests.engine.reference import edit_weights, greedy, make_engine, random_prompt
from tests.engine.service import Service, cancel, fake_model, start
from tests.server import TIMEOUT, wait_for

PROMPT = random_prompt(40)
CONTEXT = 32_768
LONG = 300  # tokens
OPTIONS = {"dtype": "float32", "device": "cpu", "kv_cache_tokens": 2 * CONTEXT, "max_loras": 2}
Status = grpc.StatusCode


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    for seed, name in enumerate(("old", "new")):
        save_checkpoint(root / name, seed=seed, max_position_embeddings=CONTEXT)
    for seed, name in enumerate("ab"):
        save_adapter(root / name, root / "old", seed)
    return root


@pytest.fixture(scope="module")
def expected(root):
    """By the folder of the weights, or of an adapter on the old ones."""
    engines = {name: make_engine(root / name) for name in ("old", "new", "a", "b")}
    return {n: e.generate([PROMPT], greedy(LONG))[0].token_ids for n, e in engines.items()}


def serve(root, model="old", **service):
    return Service({"model": str(root / model), **OPTIONS}, weights_root=str(root), **service)


@pytest.fixture(scope="module")
def shared(root):
    with serve(root).ready() as service:
        service.first_fingerprint = service.info().fingerprint
        yield service


@pytest.fixture
def service(shared):
    shared.stub.Pause(pb.PauseRequest(mode=pb.PAUSE_MODE_ABORT), timeout=TIMEOUT)
    update(shared, "old", weights_version=0)
    for adapter in resume(shared).adapters:
        unload(shared, adapter.name)
    return shared


def update(service, folder, **more):
    request = pb.UpdateWeightsRequest(weight_dir=str(folder), **more)
    return service.stub.UpdateWeights(request, timeout=TIMEOUT).info


def load(service, name, folder, **more):
    request = pb.LoadAdapterRequest(name=name, folder=str(folder), **more)
    return service.stub.LoadAdapter(request, timeout=TIMEOUT).info


def unload(service, name):
    return service.stub.UnloadAdapter(pb.UnloadAdapterRequest(name=name), timeout=TIMEOUT).info


def pause(service, mode=pb.PAUSE_MODE_KEEP):
    return service.stub.Pause(pb.PauseRequest(mode=mode), timeout=TIMEOUT).info


def resume(service):
    return service.stub.Resume(pb.ResumeRequest(), timeout=TIMEOUT).info


def ask(request_id=1, max_tokens=8, call_id=0, **fields):
    command = start(
        request_id, PROMPT, call_id=call_id, max_tokens=max_tokens, temperature=0, ignore_eos=True
    )
    command.start.MergeFrom(pb.Start(**fields))
    return command


def answer(service, **fields):
    return service.call(ask(**fields)).finish()[1]


def refusal(call, *arguments, **keywords):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **keywords)
    return caught.value.code(), caught.value.details()


def endless(request_id=1, **fields):
    return ask(request_id, CONTEXT - len(PROMPT), **fields)


def test_replies_name_the_weights_that_made_them(service, expected):
    before = answer(service)
    assert answer(service).cached_tokens == 32
    info = update(service, "new")
    after = answer(service)
    assert (before.token_ids, after.token_ids) == (expected["old"][:8], expected["new"][:8])
    assert (before.weights_version, after.weights_version, after.cached_tokens) == (0, 1, 0)
    assert service.first_fingerprint == before.fingerprint != after.fingerprint == info.fingerprint
    assert update(service, "old", weights_version=70).weights_version == 70
    assert answer(service).fingerprint == before.fingerprint


def test_no_request_mixes_two_versions(service, expected):
    call = service.call(ask(1, LONG)).read_tokens(1, 1)
    pause(service)
    call.send(ask(2))
    wait_for(lambda: service.info().waiting == 1)
    assert update(service, "new").paused
    assert service.info().waiting == 1
    resume(service)
    outputs = call.finish()
    assert (outputs[1].token_ids, outputs[1].weights_version) == (expected["old"], 0)
    assert (outputs[2].token_ids, outputs[2].weights_version) == (expected["new"][:8], 1)


def test_a_calls_completions_share_a_version_and_a_lost_caller_stops_no_update(service, expected):
    call = service.call(endless(call_id=5)).read_tokens(1, 1)
    pause(service)
    pending = service.stub.UpdateWeights.future(pb.UpdateWeightsRequest(weight_dir="new"))
    call.send(ask(2, call_id=5), ask(3))
    sibling = call.read_end(2)  # which can run only once the update is waiting for it
    pending.cancel()
    call.send(cancel(1))
    assert resume(service).weights_version == 1
    assert (sibling.token_ids, sibling.weights_version) == (expected["old"][:8], 0)
    assert call.finish()[3].token_ids == expected["new"][:8]


def test_a_pause_holds_requests_which_can_still_be_cancelled(service):
    call = service.call(endless()).read_tokens(1, 1)
    pause(service)
    call.send(ask(2), ask(3), cancel(2))
    assert call.read_end(2).end.reason == common_pb2.FINISH_REASON_CANCELLED
    assert not call.outputs[2].token_ids
    assert pause(service, pb.PAUSE_MODE_ABORT).running == 0
    assert call.read_end(1).end.reason == common_pb2.FINISH_REASON_CANCELLED
    assert service.info().waiting == 1
    assert not resume(service).paused
    assert len(call.finish()[3].token_ids) == 8


def test_an_abort_frees_an_update_that_waits_for_a_long_reply(service):
    call = service.call(endless(call_id=5)).read_tokens(1, 1)
    pause(service)
    pending = service.stub.UpdateWeights.future(pb.UpdateWeightsRequest(weight_dir="new"))
    call.send(ask(2, call_id=5)).read_end(2)  # so the update has begun
    assert pause(service, pb.PAUSE_MODE_ABORT).weights_version == 1
    assert pending.result().info.weights_version == 1
    assert call.read_end(1).end.reason == common_pb2.FINISH_REASON_CANCELLED


def test_a_pause_can_wait_for_the_running_requests(service, expected):
    call = service.call(ask(1, LONG)).read_tokens(1, 1)
    info = pause(service, pb.PAUSE_MODE_WAIT)
    assert (info.running, info.waiting, call.finish()[1].token_ids) == (0, 0, expected["old"])


def test_open_streams_hear_of_a_change(service):
    call = service.call()
    call.rpc.initial_metadata()
    update(service, "new")
    assert next(call.rpc).info.weights_version == 1
    call.finish()


def test_an_update_needs_no_config(service, root, expected):
    (root / "bare").mkdir()
    shutil.copy(root / "new" / "model.safetensors", root / "bare")
    fingerprint = update(service, root / "bare").fingerprint
    assert answer(service).token_ids == expected["new"][:8]
    assert update(service, "new").fingerprint == fingerprint


def spoil_value(folder, _):
    edit_weights(folder, lambda tensors: tensors["model.norm.weight"].fill_(float("nan")))


def truncate(folder, _):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])


def other_rope(folder, _):
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 77.0
    (folder / "config.json").write_text(json.dumps(config))


def link_file(folder, outside):
    (folder / "model.safetensors").symlink_to(shutil.move(folder / "model.safetensors", outside))


def link_folder(folder, outside):
    folder.symlink_to(shutil.move(folder, outside))


def index_outside(folder, outside):
    shard = shutil.move(folder / "model.safetensors", outside)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoil_value, "model.norm.weight holds values that are not finite"),
        (truncate, "truncated or damaged"),
        (other_rope, "differs from the running model's in its layers"),
        (lambda folder, _: shutil.rmtree(folder), "is not a folder"),
        (link_file, "outside --weights-root"),
        (link_folder, "outside --weights-root"),
        (index_outside, "outside --weights-root"),
    ],
)
def test_a_bad_folder_leaves_the_old_weights(service, root, tmp_path, expected, spoil, message):
    folder = shutil.copytree(root / "new", root / tmp_path.name)
    spoil(folder, tmp_path)
    code, details = refusal(update, service, folder)
    assert code == Status.INVALID_ARGUMENT and message in details
    reply = answer(service)
    assert (reply.token_ids, reply.weights_version) == (expected["old"][:8], 0)


def test_a_folder_that_changes_while_its_update_waits_is_refused(service, root, expected):
    folder = shutil.copytree(root / "new", root / "rewritten")
    call = service.call(endless()).read_tokens(1, 1)
    pending = service.stub.UpdateWeights.future(pb.UpdateWeightsRequest(weight_dir="rewritten"))
    wait_for(lambda: service.info().state == "updating")
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(bytes(4))
    call.send(cancel(1))
    assert "has changed since it was checked" in refusal(pending.result)[1]
    assert answer(service).token_ids == expected["old"][:8]


@pytest.mark.parametrize("path", ["", "..", "new/../..", "{root}-sibling", "a\0b", "x" * 5000])
def test_a_path_that_is_not_below_the_root_is_refused(service, root, path):
    assert refusal(update, service, path.format(root=root))[0] == Status.INVALID_ARGUMENT


def test_adapters_are_loaded_and_unloaded_while_serving(service, root, expected):
    assert load(service, "x", "a").adapters == [
        pb.Adapter(name="x", folder=str(root / "a"), rank=8)
    ]
    load(service, "y", "b")
    commands = [ask(index, adapter=name) for index, name in enumerate(("x", "y", ""))]
    replies = [reply for _, reply in sorted(service.call(*commands).finish().items())]
    assert [reply.token_ids for reply in replies] == [expected[n][:8] for n in ("a", "b", "old")]
    assert len({reply.fingerprint for reply in replies}) == 3
    assert refusal(load, service, "z", "a")[0] == Status.RESOURCE_EXHAUSTED
    assert refusal(load, service, "x", "b")[0] == Status.INVALID_ARGUMENT
    assert "outside" in refusal(load, service, "x", "..", replace=True)[1]
    unload(service, "x")
    assert refusal(unload, service, "x")[0] == Status.NOT_FOUND
    assert answer(service, adapter="x").end.error.code == Status.NOT_FOUND.value[0]


@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("unloads", [False, True])
def test_a_request_finishes_on_the_adapter_that_it_began_on(service, expected, is_full, unloads):
    for name in ("x", "y")[: 1 + is_full]:
        load(service, name, "a")
    call = service.call(ask(1, LONG, adapter="x")).read_tokens(1, 1)
    pause(service)
    if unloads:
        unload(service, "x")
    load(service, "x", "b", replace=True)
    resume(service)
    outputs = call.send(ask(2, adapter="x")).finish()
    assert (outputs[1].token_ids, outputs[2].token_ids) == (expected["a"], expected["b"][:8])


def test_changes_are_off_without_a_root():
    with Service(fake_model()).ready() as service:
        stub = service.stub
        assert not service.info().takes_updates
        for name in ("UpdateWeights", "LoadAdapter", "UnloadAdapter", "Pause", "Resume"):
            code, details = refusal(getattr(stub, name), getattr(pb, f"{name}Request")())
            assert code == Status.FAILED_PRECONDITION and "--weights-root" in details


@pytest.mark.slow
def test_a_restart_restores_the_weights_or_says_that_it_has_not(root, tmp_path, expected):
    journal, folder = str(tmp_path / "journal"), shutil.copytree(root / "new", root / "step-3")
    with serve(root, "new").ready() as service:
        fingerprint = service.info().fingerprint
    with serve(root, weights_journal=journal).ready() as service:
        assert update(service, folder, weights_version=3).fingerprint == fingerprint
        pause(service)
    with serve(root, weights_journal=journal).ready() as service:
        assert service.info().paused and not resume(service).not_restored
        reply = answer(service)
        assert (reply.token_ids, reply.weights_version) == (expected["new"][:8], 3)
    shutil.copy(root / "old" / "model.safetensors", folder)
    with serve(root, weights_journal=journal) as service:
        wait_for(service.has_loaded)
        [line] = service.info().not_restored
        assert "restarted without version 3" in line
        assert answer(service).end.error.message == line
        assert not update(service, "new").not_restored
        assert answer(service).token_ids == expected["new"][:8]


@pytest.mark.slow
def test_a_restart_restores_the_adapters_or_says_that_it_has_not(root, tmp_path, expected):
    engine = {"model": str(root / "old"), **OPTIONS, "lora": {"first": str(root / "a")}}
    options = {"weights_root": str(root), "weights_journal": str(tmp_path / "journal")}
    with Service(engine, **options).ready() as service:
        unload(service, "first")
        load(service, "kept", "b")
        load(service, "lost", shutil.copytree(root / "a", root / "doomed"))
    shutil.rmtree(root / "doomed")
    with Service(engine, **options).ready() as service:
        info = service.info()
        assert [adapter.name for adapter in info.adapters] == ["kept"]
        assert answer(service, adapter="kept").token_ids == expected["b"][:8]
        assert [answer(service, adapter="lost").end.error.message] == info.not_restored
        assert not load(service, "lost", "a").not_restored


@pytest.mark.slow
def test_a_paused_engine_finishes_its_requests_when_it_is_told_to_end(root, expected):
    with serve(root).ready() as service:
        pause(service)
        call = service.call(ask())
        wait_for(lambda: service.info().waiting)
        service.process.terminate()
        assert call.read_end(1).token_ids == expected["old"][:8]
        assert service.exit()[0] == 0
