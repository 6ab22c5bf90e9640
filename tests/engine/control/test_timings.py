"""What the engine service says of each request's time. No test here depends on a speed."""

import time

import pytest

from pelton.v1 import engine_pb2 as pb
from tests.engine.core.harness import prompt
from tests.engine.service import Service, cancel, fake_model, start
from tests.server import TIMEOUT, wait_for

PHASES = ("queue", "prefill", "decode", "paused", "preempted")
STEP = 0.002  # seconds, at least


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    model = fake_model(pages=1024, slots=2, step_seconds=STEP, overlaps=False)
    with Service(model, weights_root=str(tmp_path_factory.mktemp("root"))) as service:
        yield service.ready()


def spent(timing):
    return {phase for phase in PHASES if getattr(timing, f"{phase}_seconds")}


def test_the_phases_fit_in_the_callers_time_and_hold_their_steps(service):
    began = time.monotonic()
    timing = service.call(start(0, prompt(640, 1), max_tokens=30)).finish()[0].timing
    assert sum(getattr(timing, f"{phase}_seconds") for phase in PHASES) <= time.monotonic() - began
    assert spent(timing) == {"queue", "prefill", "decode"} and timing.prefill_seconds >= 10 * STEP
    assert (timing.other_prompt_tokens, timing.beside_prompts_seconds) == (0, 0)


def test_anothers_prompt_a_preemption_and_a_queue_each_show(service):
    call = service.call(start(0, [1], max_tokens=9000), start(1, [2], max_tokens=9000))
    call.read_tokens(0, 1).read_tokens(1, 1)
    call.send(start(2, [3], max_tokens=1), start(3, prompt(320, 2), max_tokens=1, priority=-1))
    call.read_end(3)
    call.send(*map(cancel, range(3)))
    beside, preempted, queued, _ = (output.timing for _, output in sorted(call.finish().items()))
    assert 320 <= beside.other_prompt_tokens < 400 and not beside.preemptions
    assert 0 < beside.beside_prompts_seconds <= beside.decode_seconds
    assert preempted.preemptions == 1 and preempted.preempted_seconds >= 10 * STEP
    assert spent(queued) == {"queue"}


def test_a_pause_counts_for_a_running_request_and_a_held_one(service):
    call = service.call(start(0, [1], max_tokens=9000)).read_tokens(0, 1)
    service.stub.Pause(pb.PauseRequest(), timeout=TIMEOUT)
    call.send(start(1, [2], max_tokens=2))
    wait_for(lambda: service.info().waiting)
    time.sleep(0.1)
    service.stub.Resume(pb.ResumeRequest(), timeout=TIMEOUT)
    call.read_end(1)
    assert all(each.timing.paused_seconds >= 0.1 for each in call.send(cancel(0)).finish().values())


def test_a_prompts_work_is_counted_as_it_is_done_and_a_hit_is_none():
    tokens = prompt(16_000, 3)
    with Service(fake_model(pages=1024, step_seconds=STEP)).ready() as service:
        call, seen = service.call(start(0, tokens, max_tokens=1)), set()
        wait_for(lambda: seen.add(service.info().prefilled_tokens) or len(tokens) in seen)
        assert seen - {0, len(tokens)}
        call.finish()
        service.call(start(0, tokens, max_tokens=1)).finish()
        assert (service.info().prefilled_tokens, service.info().cached_tokens) == (16_016, 15_984)


def test_the_gauges_show_a_request_during_its_first_step():
    with Service(fake_model(step_seconds=600, overlaps=False)).ready() as service:
        call = service.call(start(0, prompt(40)))
        info = wait_for(lambda: (now := service.info()).running and now)
        assert (info.waiting, info.used_pages) == (0, 3) and not call.outputs
