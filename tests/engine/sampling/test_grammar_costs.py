"""No grammar costs other requests their service, or goes on costing once it is cancelled."""

import json
import socket
import threading
from contextlib import suppress
from itertools import count

import psutil
import pytest
from tokenizers import Tokenizer

from pelton.v1.common_pb2 import FINISH_REASON_CANCELLED, FINISH_REASON_LENGTH
from pelton_common.channel import Channel, pack
from pelton_common.errors import Code
from pelton_engine.core.request import Constraint
from pelton_engine.grammar import matchers
from pelton_engine.grammar import worker as worker
from pelton_engine.grammar.bitmasks import Bitmasks, Stamp
from pelton_engine.grammar.messages import (
    Advance,
    Begin,
    Compiled,
    Place,
    Rejected,
    VocabularySource,
)
from tests.checkpoints import END_ID
from tests.engine.service import Service, cancel, start
from tests.server import is_gone, wait_for

LETTERS = "[a-z]{9000}"
primes = iter([9999991, 9999973, 9999971, 9999943, 9999937])  # each is a grammar not yet tried


def multiples_of(number):
    """llguidance takes about a second to compile this for each 100,000."""
    return json.dumps({"type": "integer", "multipleOf": number})


@pytest.fixture(scope="module")
def service(tiny_model):
    with Service({"model": str(tiny_model), "device": "cpu"}) as service:
        yield service.ready()


def processes(service, module):
    found = []
    for process in service.loop_process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] if f"pelton_engine.grammar.{module}" in process.cmdline() else []
    return found


def busy_sandbox(service):
    def find():
        with suppress(psutil.NoSuchProcess):
            return [each for each in processes(service, "sandbox") if each.memory_info().rss > 70e6]

    return wait_for(find)[0]


def completions(n, **params):
    return [start(index, [3], call_id=1, seed=index, **params) for index in range(n)]


def serves_a_grammar(service):
    output = service.call(start(0, [3], max_tokens=5, regex=LETTERS)).finish()[0]
    return output.end.reason == FINISH_REASON_LENGTH


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["start: %json {}", f"start: <[{END_ID}]> %json {{}}"])
def test_a_compile_past_its_deadline_refuses_its_call_and_holds_up_no_other(service, wrapper):
    call = service.call(*completions(128, lark_grammar=wrapper.format(multiples_of(next(primes)))))
    busy_sandbox(service)
    assert serves_a_grammar(service)
    errors = [output.end.error for output in call.finish().values()]
    assert len(errors) == 128 and {error.code for error in errors} == {Code.INVALID_ARGUMENT}
    assert "too complex to compile in 2 s" in errors[0].message


@pytest.mark.slow
def test_a_cancel_ends_the_one_compile_of_a_call(service):
    schema = multiples_of(next(primes))
    call = service.call(*completions(128, json_schema=schema))
    sandbox = busy_sandbox(service)
    sandbox.suspend()  # so that its deadline cannot be what ends it
    assert [each for each in processes(service, "sandbox") if each.memory_info().rss > 70e6] == [
        sandbox
    ]
    outputs = call.send(*map(cancel, range(128))).finish()
    assert {output.end.reason for output in outputs.values()} == {FINISH_REASON_CANCELLED}
    wait_for(lambda: is_gone(sandbox), 10)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["process", "sandbox"])
def test_a_killed_grammar_process_is_unavailable_and_the_engine_serves_on(service, victim):
    call = service.call(*completions(2, json_schema=multiples_of(next(primes))))
    sandbox = busy_sandbox(service)
    (sandbox if victim == "sandbox" else sandbox.parent()).kill()
    errors = [output.end.error for output in call.finish().values()]
    assert [(error.code, error.still_serving) for error in errors] == [(Code.UNAVAILABLE, True)] * 2
    assert serves_a_grammar(service)


@pytest.mark.slow
def test_the_loop_never_waits_for_a_frozen_grammar_process(service):
    assert serves_a_grammar(service)
    workers = processes(service, "process")
    schemas = [json.dumps({"description": str(i) * 600_000, "const": i}) for i in range(10)]
    for each in workers:
        each.suspend()
    try:
        call = service.call(*(start(i, [3], json_schema=schemas[i]) for i in range(10)))
        call.send(start(10, [3], max_tokens=50, ignore_eos=True)).read_end(10)
    finally:
        for each in workers:
            each.resume()
    assert not any(output.end.error.code for output in call.finish().values())


class WorkerInThread:
    def __init__(self, compiler, vocab_size):
        self.loop, self.end = map(Channel, socket.socketpair())
        self.bitmasks, self.posted = Bitmasks(256, vocab_size), []
        post = self.bitmasks.post
        self.bitmasks.post = lambda row, *rest: (self.posted.append(row), post(row, *rest))
        self._answers, self._tickets = iter(self.loop), count()
        self._worker = worker.Worker(self.end, self.bitmasks, compiler)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        with suppress(ConnectionError):
            self._worker.serve()

    def begin(self, regex, n=1, output_ids=()):
        """Returns the tickets of a call, and the answers to them."""
        tickets = [next(self._tickets) for _ in range(n)]
        constraint = Constraint("regex", regex, frozenset({END_ID}))
        for ticket in tickets:
            first = constraint if ticket == tickets[0] else None
            self.loop.send(Begin(ticket, tickets[0], first, 1, output_ids, 0, frozenset()))
        return tickets, self.answers(n)

    def answers(self, n):
        return [next(self._answers) for _ in range(n)]

    def at_once(self, *messages):
        self.loop.socket.sendall(b"".join(map(pack, messages)))


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    size = tokenizer.get_vocab_size()
    compiler = matchers.Compiler(VocabularySource(tiny_model, size, frozenset({END_ID})))
    return compiler, size, tokenizer.token_to_id("a")


@pytest.fixture
def one_worker(vocabulary):
    vocabulary[0].drop_spares()
    running = WorkerInThread(*vocabulary[:2])
    yield running
    running.loop.socket.close()


def test_a_calls_completions_share_one_compile(one_worker, monkeypatch):
    compiles, real = [], matchers.LLMatcher
    monkeypatch.setattr(matchers, "_source", lambda c: real.grammar_from_regex(c.text))
    monkeypatch.setattr(matchers, "LLMatcher", lambda *a, **k: compiles.append(a) or real(*a, **k))
    tickets, answers = one_worker.begin("[a-y]+", 128)
    assert answers == list(map(Compiled, tickets)) and len(compiles) == 1


def test_a_call_with_many_masks_due_takes_turns_with_the_others(one_worker):
    tickets = one_worker.begin("(.*a.{30}){8}", 128)[0] + one_worker.begin(LETTERS)[0]
    one_worker.at_once(*(Place(ticket, ticket, 1) for ticket in tickets))
    wait_for(lambda: len(one_worker.posted) == 129)
    assert one_worker.posted.index(128) < 64


def test_a_preempted_requests_last_mask_does_not_overwrite_its_successors(one_worker, vocabulary):
    old, new = one_worker.begin(LETTERS, 2)[0]
    one_worker.loop.send(Place(old, 0, 1))
    wait_for(lambda: one_worker.posted)
    one_worker.at_once(Advance([(old, vocabulary[2])] * 300), Place(new, 0, 2), Place(old, 1, 3))
    wait_for(lambda: one_worker.bitmasks.stamp(1) == Stamp(3, 301))
    one_worker.at_once(Advance([(old, vocabulary[2])] * 300), Place(new, 1, 4))
    wait_for(lambda: one_worker.bitmasks.stamp(1).placing == 4)
    assert one_worker.begin(LETTERS, 1, [vocabulary[2]] * 5000)[1] == [Compiled(2)]
    assert one_worker.bitmasks.stamp(1) == Stamp(4, 1)


def test_a_resumed_output_that_does_not_match_is_rejected(one_worker, vocabulary):
    _, answers = one_worker.begin("a{300}", 1, [vocabulary[2]] * 1000)
    assert answers == [Rejected(0, "output_ids do not match it")]


def test_a_call_past_its_budget_of_time_fails_alone(one_worker, vocabulary, monkeypatch):
    [other], _ = one_worker.begin(LETTERS)
    hogs, _ = one_worker.begin("(.*a.{30}){8}", 4)
    for name in ("BURST_SECONDS", "TOKEN_SECONDS"):
        monkeypatch.setattr(matchers, name, 0.0)
    one_worker.loop.send(Place(hogs[0], 0, 1))
    answers = one_worker.answers(4)
    assert [each.ticket for each in answers] == hogs and "ms of CPU a token" in answers[0].error
    monkeypatch.undo()
    one_worker.loop.send(Place(other, 1, 2))
    wait_for(lambda: one_worker.bitmasks.stamp(1) == Stamp(2, 1))


def test_when_a_lanes_memory_runs_out_the_costliest_grammar_goes_first(one_worker):
    one_worker.begin(LETTERS)
    [costly], _ = one_worker.begin("|".join(f"word{number}x" for number in range(5000)))
    one_worker.begin("[0-9]+")
    one_worker._worker._memory_limit = 0
    [answer] = one_worker.answers(1)
    assert answer.ticket == costly and "costliest" in answer.error
