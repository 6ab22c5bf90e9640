"""The protocol of EngineService, against real processes around a fake runner."""

import math
import random

import grpc
import pytest

from pelton.v1 import common_pb2, engine_pb2
from pelton_common.errors import Code
from pelton_engine.core.request import Request, Sampling
from tests.engine.fake_runner import POISON, VOCAB_SIZE, expected_tokens, score
from tests.engine.service import Service, cancel, fake_model, start
from tests.server import wait_for

CONTEXT = 131_072 + 16
LONG = 100_000  # tokens: more than any test waits for
FLOAT_FIELDS = [
    field.name
    for field in common_pb2.SamplingParams.DESCRIPTOR.fields
    if field.type == field.TYPE_FLOAT
]


@pytest.fixture(scope="module")
def shared_service():
    model = fake_model(pages=CONTEXT // 16, slots=16, step_tokens=32768, shared_step_tokens=512)
    with Service(model, max_waiting=500) as service:
        yield service.ready()


@pytest.fixture
def service(shared_service):
    yield shared_service
    shared_service.wait_until_idle()


def alone(prompt_ids, max_tokens, seed=0):
    return expected_tokens(Request(0, prompt_ids, max_tokens, Sampling(seed=seed)))


def test_streams_with_the_same_request_ids_each_get_their_own_tokens(service):
    calls = [
        service.call(*(start(i, [stream, i], max_tokens=20, seed=7) for i in range(12)))
        for stream in range(3)
    ]
    for stream, call in enumerate(calls):
        outputs = call.finish()
        assert sorted(outputs) == list(range(12))
        for index, output in outputs.items():
            assert output.token_ids == alone([stream, index], 20, seed=7)
            usage = common_pb2.Usage(prompt_tokens=2, completion_tokens=20)
            reason = common_pb2.FINISH_REASON_LENGTH
            assert output.end == common_pb2.End(reason=reason, usage=usage, seed=7)


def test_the_first_output_tells_of_the_queue_and_the_prefix_cache(service):
    service.call(start(0, [5] * 40, max_tokens=1)).finish()
    first = next(service.call(start(0, [5] * 40, max_tokens=1)).rpc).outputs[0]
    assert first.HasField("queue_seconds")
    assert first.cached_tokens == first.end.usage.cached_tokens == 32


@pytest.mark.parametrize("alternatives", [0, 2])
def test_each_token_comes_with_its_log_probability(service, alternatives):
    commands = start(0, [1, 2], max_tokens=9, logprobs=alternatives), start(1, [1], max_tokens=9)
    outputs = service.call(*commands).finish()
    history = [1, 2, *outputs[0].token_ids]
    expected = [score(history[:i], history[i], alternatives) for i in range(2, 11)]
    got = [(e.token_id, e.logprob, e.top_token_ids, e.top_logprobs) for e in outputs[0].logprobs]
    assert got == expected and not outputs[1].logprobs


def test_a_stop_token_is_sent_with_the_end(service):
    tokens = alone([1, 2], 50)
    command = start(0, [1, 2], max_tokens=50, seed=0, stop_token_ids=[tokens[5]])
    output = service.call(command).finish()[0]
    assert output.token_ids == tokens[: tokens.index(tokens[5]) + 1]
    assert output.end.reason == common_pb2.FINISH_REASON_STOP


def test_an_unset_seed_is_drawn_and_reported(service):
    outputs = service.call(start(0, [3], max_tokens=9), start(1, [3], max_tokens=9)).finish()
    assert outputs[0].end.seed != outputs[1].end.seed
    assert outputs[0].token_ids == alone([3], 9, outputs[0].end.seed)


@pytest.mark.parametrize("given", [1, 17, 30])
def test_a_resumed_request_sends_only_the_rest_and_counts_the_whole(service, given):
    tokens = alone([4, 5], 30)
    output = service.call(start(0, [4, 5], tokens[:given], max_tokens=30, seed=0)).finish()[0]
    assert output.token_ids == tokens[given:]
    assert output.end.usage.completion_tokens == 30


def test_each_bad_request_is_refused_by_name_while_its_neighbour_goes_on(service):
    bad = [
        (start(0, []), "prompt has 0 tokens"),
        (start(0, [3, VOCAB_SIZE]), "prompt_ids holds 64"),
        (start(0, [2**32 - 1]), "prompt_ids holds 4294967295"),
        (start(0, [3], [VOCAB_SIZE]), "output_ids holds 64"),
        (start(0, [3], stop_token_ids=[600], min_tokens=2), "stop_token_ids holds 600"),
        (start(0, [3], max_tokens=CONTEXT), f"context of {CONTEXT}"),
        (start(0, [3], logit_bias={VOCAB_SIZE: 1}), "logit_bias holds 64"),
        (start(0, [3], top_p=1.01), "top_p is 1.01,"),
    ]
    for value in (math.nan, math.inf, -math.inf):
        bad += [(start(0, [3], **{name: value}), f"{name} is {value}") for name in FLOAT_FIELDS]
        bad.append((start(0, [3], logit_bias={1: value}), f"logit_bias[1] is {value}"))
    call = service.call(start(1000, [1], max_tokens=300, seed=0))
    for index, (command, _) in enumerate(bad):
        command.request_id = index
        call.send(command)
    outputs = call.finish()
    for index, (_, words) in enumerate(bad):
        assert outputs[index].end.error.code == Code.INVALID_ARGUMENT
        assert words in outputs[index].end.error.message
    assert outputs[1000].token_ids == alone([1], 300)


def test_logits_that_are_not_finite_fail_that_request_alone(service):
    commands = start(0, [1, POISON], max_tokens=5), start(1, [1], max_tokens=5, seed=0)
    outputs = service.call(*commands).finish()
    assert (outputs[0].end.error.code, outputs[0].token_ids) == (Code.INTERNAL, [])
    assert outputs[1].token_ids == alone([1], 5)


def test_a_cancelled_request_ends_once_and_its_id_can_be_used_again(service):
    call = service.call(start(7, [1], max_tokens=LONG)).read_tokens(7, 3)
    output = call.send(cancel(7), cancel(7), cancel(99)).read_end(7)
    assert output.end.reason == common_pb2.FINISH_REASON_CANCELLED
    assert output.end.usage.completion_tokens == len(output.token_ids)
    call.outputs.clear()
    outputs = call.send(start(7, [2], max_tokens=4, seed=0)).finish()
    assert (list(outputs), outputs[7].token_ids) == ([7], alone([2], 4))


def test_hanging_up_frees_running_and_waiting_requests(service):
    call = service.call(*(start(index, [index], max_tokens=LONG) for index in range(20)))
    wait_for(lambda: (info := service.info()).running == 16 and info.waiting == 4)
    assert service.info().used_pages >= 16
    call.rpc.cancel()
    service.wait_until_idle()


@pytest.mark.parametrize("command", [start(1, [2]), engine_pb2.Command(request_id=2)])
def test_a_command_that_breaks_the_protocol_fails_its_stream(service, command):
    call = service.call(start(1, [1], max_tokens=LONG), command)
    assert call.status() == grpc.StatusCode.INVALID_ARGUMENT


def test_bytes_that_are_no_message_fail_their_stream(service):
    method = service.channel.stream_stream("/pelton.v1.EngineService/GenerateTokens")
    with pytest.raises(grpc.RpcError) as failure:
        list(method(iter([b"\xff\xff\xff"]), timeout=60))
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_prompt_of_the_full_context_passes(service):
    prompt_ids = random.Random(0).choices(range(POISON), k=131_072)
    output = service.call(start(0, prompt_ids, max_tokens=2, seed=0)).finish()[0]
    assert output.token_ids == alone(prompt_ids, 2)


def test_megabytes_of_log_probabilities_come_in_messages_that_a_default_client_takes(service):
    call = service.call(*(start(i, [1] * 501, max_tokens=0, prompt_logprobs=20) for i in range(96)))
    call.read_end(0)
    service.wait_until_idle()  # so that the rest is waiting to be read
    outputs = call.finish().values()
    assert sum(output.ByteSize() for output in outputs) > 5 << 20
    assert [len(output.prompt_logprobs) for output in outputs] == [500] * 96


def test_a_call_is_admitted_whole_or_not_at_all(service):
    blockers = service.call(*(start(index, [index], max_tokens=LONG) for index in range(16)))
    wait_for(lambda: service.info().running == 16)
    singles = [start(index, [1], max_tokens=1) for index in range(499)]
    taken = [start(1000 + i, [2], call_id=7, max_tokens=1) for i in range(513)]
    refused = [start(2000 + i, [3], call_id=8, max_tokens=1) for i in range(4)]
    call = service.call(*singles, *taken, *refused)
    call.read_end(2003)
    blockers.rpc.cancel()
    failed = {index for index, output in call.finish().items() if output.end.error.code}
    assert failed == {1512, 2000, 2001, 2002, 2003}


def test_an_urgent_request_is_served_while_others_hold_every_slot(service):
    blockers = service.call(*(start(index, [index], max_tokens=LONG) for index in range(16)))
    wait_for(lambda: service.info().running == 16)
    output = service.call(start(0, [1], max_tokens=5, seed=0, priority=-1)).finish()[0]
    assert output.token_ids == alone([1], 5)
    assert (info := service.info()).running + info.waiting == 16
    blockers.rpc.cancel()


def test_past_the_queue_limit_requests_are_refused_and_the_rest_are_served(service):
    blockers = service.call(*(start(index, [index], max_tokens=LONG) for index in range(16)))
    wait_for(lambda: service.info().running == 16)
    call = service.call(*(start(index, [1], max_tokens=2, seed=0) for index in range(4000)))
    call.read_end(3999)
    assert service.info().waiting == 500
    blockers.rpc.cancel()
    outputs = call.finish()
    assert all(outputs[index].token_ids == alone([1], 2) for index in range(500))
    codes = {outputs[index].end.error.code for index in range(500, 4000)}
    assert codes == {Code.RESOURCE_EXHAUSTED}
