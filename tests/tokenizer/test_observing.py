"""Logs, metrics and traces."""

import json
import logging
import re
import secrets
import shutil
import subprocess
import sys
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import quote

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import pelton
from pelton.v1.engine_pb2 import Timing
from pelton_common.logs import LineFormatter
from tests.calls import chat, complete, fetch, joined, refusal, send
from tests.dialects import BODIES, CHAT, MESSAGES, RESPONSES, USER, next_turn, with_history
from tests.scripted_engine import ScriptedEngine
from tests.server import Server, free_port, metric, wait_for

FIELD_NAMES = ["logit_bias", "tool_choice", "response_format", "text", "reasoning", "thinking"]
FIELD_NAMES += ["reasoning_effort", "chat_template_kwargs", "stop", "model", "system", "include"]
FIELD_NAMES += ["guided_json", "guided_grammar", "structured_outputs", "prediction"]


def test_a_call_gets_one_log_line_with_its_id_and_none_of_its_text(scripted_server):
    headers = {"x-request-id": "mine-1"}
    reply = fetch(scripted_server, "/v1/completions", {"prompt": "my secret"}, headers)
    assert reply.headers["x-request-id"] == "mine-1"
    body = {"messages": [{"role": "secret\nforged", "content": ""}]}
    refused = fetch(scripted_server, "/v1/chat/completions", body, {"x-request-id": "a outcome=ok"})
    wait_for(lambda: refused.headers["x-request-id"] in scripted_server.output)
    [line] = [line for line in scripted_server.output.splitlines() if "id=mine-1 " in line]
    assert f"outcome=ok prompt_tokens={reply.json['usage']['prompt_tokens']} " in line
    assert "secret" not in scripted_server.output and "id=a " not in scripted_server.output


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            {"messages": [{"role": "a secret's", "content": ""}]},
            "messages[0].role is ..., but must",
        ),
        ({"temperature": 'a "secret": ' + "secret" * 99}, "temperature: Input should be a valid"),
        ({"model": "secret"}, "model is ..., but this server has only"),
        ({"messages": [{"role": "user", "content": [{"type": "secret"}]}]}, "not supported"),
        ({"logit_bias": {"secret": 1}}, "logit_bias: Input should be a valid integer"),
        ({"n": 200}, "n is 200, but the limit is 128"),
    ],
)
def test_a_refusal_is_logged_with_its_reason_and_none_of_its_text(scripted_server, body, reason):
    id = chat(scripted_server, **body).headers["x-request-id"]
    [line] = wait_for(lambda: [line for line in scripted_server.output.splitlines() if id in line])
    assert reason in line.partition(" reason=")[2] and "secret" not in line


def spoilt(value):
    """The value with a secret in place of each of its parts in turn, or added as a key."""
    yield from ("a secret: it's", ["secret"], {"secret": "secret"}, {"type": "secret"})
    if isinstance(value, dict):
        yield value | {"secret": "secret"}
        for key, inner in value.items():
            yield from (value | {key: each} for each in spoilt(inner))
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from ([*value[:index], each, *value[index + 1 :]] for each in spoilt(inner))


def test_no_part_of_a_body_reaches_the_log(scripted_server):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    replies = {
        CHAT: {"choices": [{"message": {"role": "assistant", "tool_calls": [call]}}]},
        RESPONSES: {"output": [{"type": "function_call", "call_id": "a", **call["function"]}]},
        MESSAGES: {"content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}]},
    }
    bodies = {
        path: body | with_history(path, [USER, *next_turn(path, replies[path])])
        for path, body in BODIES.items()
    }
    bodies |= {"/v1/completions": {"prompt": [5]}, "/tokenize": {"prompt": "hi"}}
    bodies |= {"/detokenize": {"tokens": [5]}, "/pause": {"mode": "none"}}
    refused, start = set(), len(scripted_server.output)
    for path, body in bodies.items():
        unset = [body | {name: each} for name in FIELD_NAMES for each in spoilt(None)]
        for each in [*spoilt(body), *(unset if path in (CHAT, RESPONSES, MESSAGES) else ())]:
            if (reply := fetch(scripted_server, path, each)).status != 200:
                refused.add(reply.headers["x-request-id"])
    wait_for(lambda: refused <= set(re.findall(r" id=(\w+) .* reason=", scripted_server.output)))
    leaks = [line for line in scripted_server.output[start:].splitlines() if "secret" in line]
    assert len(refused) > 300 and not leaks


def test_a_refusal_outside_generation_gets_a_line_and_a_count(scripted_server, scripted_client):
    def unknown_method():
        with grpc.insecure_channel(scripted_server.address) as channel:
            channel.unary_unary("/secret.Service/Generate")(b"")

    def count():
        return metric(scripted_server.url, "pelton_refusals_total")

    before, start = count(), len(scripted_server.output)
    fetch(scripted_server, "/v1/audio/secret")
    fetch(scripted_server, "/tokenize")
    fetch(scripted_server, "/version", None, {"origin": "https://secret.example"})
    fetch(scripted_server, "/version", None, {"x-long": "secret" * 20_000})
    for call in (unknown_method, lambda: scripted_client.detokenize([1 << 30])):
        with pytest.raises((grpc.RpcError, pelton.Error)):
            call()
    lines = [line for line in scripted_server.output[start:].splitlines() if " refused " in line]
    expected = [
        "outcome=not_found route=/v1/audio/... ",
        'route=/tokenize reason="this route takes POST"',
        "outcome=permission_denied",
        "the headers pass the limit",
        "protocol=grpc outcome=unimplemented route=/.../Generate",
        "route=/pelton.v1.TokenizerService/Detokenize",
    ]
    assert all(words in line for words, line in zip(expected, lines, strict=True))
    assert count() == before + len(expected) and "secret" not in "".join(lines)


def test_an_errors_message_stays_out_of_its_traceback():
    try:
        {}["".join(["se", "cret"])]
    except KeyError:
        line = LineFormatter(False).format(logging.LogRecord("", 40, "", 0, "", (), sys.exc_info()))
    assert "KeyError" in line and "test_observing.py" in line and "secret" not in line


@pytest.fixture
def two_workers(vocabulary_folder, tmp_path):
    with ScriptedEngine() as engine:
        flags = ["--model", vocabulary_folder, "--engine", engine.address, "--workers", 2]
        with Server(*flags, command="tokenizer", env={"TMPDIR": str(tmp_path)}).ready() as server:
            server.engine = engine
            yield server
            assert "Traceback" not in server.output


@pytest.mark.slow
def test_serving_and_counting_go_on_when_the_metrics_folder_is_deleted(two_workers, tmp_path):
    server, [folder] = two_workers, tmp_path.glob("pelton-metrics-*")
    workers = server.listeners(server.ports[1])
    for worker in workers:
        worker.suspend()  # so that the new worker is the first to find the folder gone
    shutil.rmtree(folder)
    workers[0].kill()
    wait_for(lambda: {*server.listeners(server.ports[1])} - {*workers})
    workers[1].resume()
    wait_for(lambda: len(list(folder.glob("counter_*"))) == 2)
    wait_for(lambda: all(fetch(server, "/health").status == 200 for _ in range(20)))
    assert [complete(server).status for _ in range(20)] == [200] * 20
    wait_for(lambda: metric(server.url, "pelton_requests_total", outcome="ok") == 20, 20)


@pytest.mark.slow
def test_one_worker_logs_the_load_of_all_and_only_while_there_is_any(two_workers):
    def lines():
        return [line for line in two_workers.output.splitlines() if " info load " in line]

    script = two_workers.engine.script([70] * 49 + [2], per_step=50)
    info = two_workers.engine.info
    info.used_pages, info.prefilled_tokens, info.cached_tokens = 2, 180, 20
    info.accepted_draft_tokens = 600
    for _ in range(20):
        complete(two_workers, [5] * 10, cache_salt=script.salt, max_tokens=50)
    wait_for(lines)
    time.sleep(11)
    [line] = lines()
    fields = {name: float(value) for name, value in re.findall(r"(\w+)=([\d.]+)", line)}
    assert (fields["kv_cache_usage"], fields["cache_hit_ratio"]) == (0.25, 0.1)
    assert fields["generated_tokens_per_second"] == pytest.approx(20 * 50 / 10, rel=0.2)
    assert fields["tokens_per_step"] == 2.5
    assert fields["prompt_tokens_per_second"] == pytest.approx(180 / 10, rel=0.2)


@pytest.mark.parametrize("as_json", [False, True])
def test_no_value_can_break_a_log_line(as_json):
    hostile = 'a\nb\r\u2028\x1b[2J" c=d'
    record = logging.makeLogRecord({"msg": hostile, "levelname": "INFO", "fields": {"k": hostile}})
    line = LineFormatter(as_json).format(record)
    assert line.isprintable()
    assert (json.loads(line)["k"] if as_json else json.loads(line.partition(" k=")[2])) == hostile


def logged(server, id):
    [line] = wait_for(lambda: [each for each in server.output.splitlines() if f"id={id} " in each])
    return dict(re.findall(r"(\w+)=(\S+)", line))


@pytest.mark.parametrize("ending", [{"max_tokens": 3}, {"stop": list("aeinot Z")}, "hang up"])
def test_a_line_says_where_the_time_went_however_the_call_ends(tiny_server, ending):
    body = {"max_tokens": 900, "ignore_eos": True, "cache_salt": str(ending), "n": 2}
    lines = []
    for prompt in ([9] * 60, [9] * 37 + [8] * 23):
        id = {"x-request-id": secrets.token_hex()}
        if ending == "hang up":
            sent = send(
                tiny_server, "/v1/completions", body | {"prompt": prompt, "stream": True}, id
            )
            with closing(sent), sent.getresponse() as response:
                response.readline()
        else:
            fetch(tiny_server, "/v1/completions", body | ending | {"prompt": prompt}, id)
        lines.append(logged(tiny_server, id["x-request-id"]))
    misses = [(line["cache_miss"], line["cache_miss_token"]) for line in lines]
    assert misses == [("new", "0"), ("changed", "37")]
    for line in lines:
        assert line["prompt_tokens"] == "120" and float(line["prefill_seconds"]) > 0
        assert {"tokenize_seconds", "queue_seconds", "decode_seconds"} <= line.keys()


def test_a_line_tells_of_a_resume_and_of_drafts(scripted_server):
    engine = scripted_server.engine
    script = engine.script([70, 71, 2], pause_after=1)
    script.timing = Timing(drafted_tokens=4, preemptions=1)
    body = {"prompt": "hi", "stream": True, "cache_salt": script.salt}
    with closing(send(scripted_server, "/v1/completions", body, {"x-request-id": "lost"})) as sent:
        response = sent.getresponse()
        engine.stop()
        script.pause_after = None
        engine.start()
        response.read()
    line = logged(scripted_server, "lost")
    counts = [line[name] for name in ("resumes", "preemptions", "drafted_tokens")]
    assert (counts, line["accepted_draft_tokens"]) == (["1", "1", "4"], "0")
    assert 0 < float(line["resume_seconds"]) < float(line["seconds"])


def make_calls(server, count):
    """Each on a new connection, so that they spread over the workers. Returns what was counted."""
    prompt = generated = cached = 0
    for index in range(count):
        with server.client() as client:
            usage = joined(client.generate([9] * 40, max_tokens=1 + index % 3, stop="e")).end.usage
            refusal(client.generate([]))
        other = complete(server, max_tokens=2).json["usage"]
        prompt += usage.prompt_tokens + other["prompt_tokens"]
        generated += usage.completion_tokens + other["completion_tokens"]
        cached += usage.cached_tokens
    return {
        "pelton_prompt_tokens_total": prompt,
        "pelton_generated_tokens_total": generated,
        "pelton_cached_tokens_total": cached,
        "pelton_requests_total": 3 * count,
        "pelton_request_seconds_count": 2 * count,
        "pelton_first_token_seconds_count": 2 * count,
        "pelton_queue_seconds_count": 2 * count,
    }


def test_counters_are_summed_over_the_workers(tiny_server):
    before = {name: metric(tiny_server.url, name) for name in make_calls(tiny_server, 0)}
    refused = metric(tiny_server.url, "pelton_requests_total", outcome="invalid_argument")
    counted = make_calls(tiny_server, 8)
    assert counted["pelton_cached_tokens_total"] > 0
    wait_for(
        lambda: counted == {n: metric(tiny_server.url, n) - was for n, was in before.items()}, 20
    )
    assert (
        metric(tiny_server.url, "pelton_requests_total", outcome="invalid_argument") == refused + 8
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is not installed")
def test_prometheus_counts_what_the_clients_counted(tiny_server, tmp_path):
    job = {"job_name": "pelton", "static_configs": [{"targets": [tiny_server.url[7:]]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    listen = f"127.0.0.1:{free_port()}"

    def total(name):
        path = f"/api/v1/query?query={quote(f'sum({name})')}"
        try:
            reply = fetch(SimpleNamespace(url=f"http://{listen}"), path)
        except OSError:
            return None
        series = reply.json["data"]["result"] if reply.status == 200 else []
        return float(series[0]["value"][1]) if series else None

    command = ["prometheus", f"--web.listen-address={listen}"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
        try:
            before = {name: metric(tiny_server.url, name) for name in make_calls(tiny_server, 0)}
            counted = make_calls(tiny_server, 20)
            wait_for(lambda: all(total(n) == before[n] + counted[n] for n in counted), 60)
            assert total("up") == total("pelton_engine_up") == 1
            assert total("pelton_kv_cache_usage_ratio") == total("vllm:num_requests_running") == 0
        finally:
            prometheus.kill()


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            attributes = {a.key: a.value.string_value for a in group.resource.attributes}
            self.server.spans[attributes["service.name"]] = group.scope_spans[0].spans[0]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_one_trace_runs_through_both_services_and_logs_can_be_json(tiny_folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.spans = {}
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
        flags = ["--model", tiny_folder, "--device", "cpu", "--log-format", "json"]
        with Server(*flags, env=env).ready() as server:
            headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
            reply = fetch(server, "/v1/completions", {"prompt": "hi", "max_tokens": 2}, headers)
            server.stop()  # which must send the spans that are still waiting
            [line] = [json.loads(line) for line in server.output.splitlines() if line[0] == "{"]
        collector.shutdown()
    assert (line["id"], line["outcome"]) == (reply.headers["x-request-id"], "ok")
    text, engine = collector.spans["pelton-tokenizer"], collector.spans["pelton-engine"]
    assert text.trace_id.hex() == engine.trace_id.hex() == "ab" * 16
    assert (text.parent_span_id.hex(), engine.parent_span_id) == ("cd" * 8, text.span_id)
