"""The chaos run's costly inputs, sent one at a time beside two bystanders' streams.

Each must get its right answer. The bystanders' longest gaps are reported, and the server's memory
before and after.
"""

import json
import random
import shutil
import socket
import struct
import threading
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from pathlib import Path

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from tests.server import SMOLLM, TIMEOUT, Server, metric, wait_for

CONTEXT = 131_072
HI = {"messages": [{"role": "user", "content": "hi"}]}
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
INPUTS = {}


def costly(name, stalls_grammars=False):
    return lambda send: INPUTS.setdefault(name, (send, stalls_grammars))[0]


def save_model(folder):
    """Tiny, so that gaps are the server's own; with a real vocabulary, on which masks depend."""
    from tests.checkpoints import save_checkpoint

    real = find_checkpoint(SMOLLM, TOKENIZER_FILES)
    size = json.loads((real / "config.json").read_text())["vocab_size"]
    save_checkpoint(folder, vocab_size=size, max_position_embeddings=CONTEXT)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(real / name, Path(folder, name))
    return folder


def tokens(count, seed):
    return random.Random(seed).choices(range(20, 250), k=count)


def begin(server, path, body):
    connection = HTTPConnection("127.0.0.1", server.ports[1], timeout=5 * TIMEOUT)
    data = body if isinstance(body, str) else json.dumps(body)
    connection.request("POST", path, data.encode(), {"Content-Type": "application/json"})
    return connection


def status_of(connection):
    with closing(connection):
        reply = connection.getresponse()
        while reply.read(1 << 20):
            pass
        return reply.status


def post(server, path, body):
    return status_of(begin(server, path, body))


def running(server):
    return sum(metric(server.url, f"pelton_requests_{state}") for state in ("running", "waiting"))


def repeated(item, count):
    """As text, since json.dumps of so much would hold this process's GIL, and so the bystanders."""
    return (f"{item}," * count)[:-1]


@costly("nothing")
def nothing(server, scale):
    time.sleep(5 * scale)


@costly("n 128, 20 alternatives, 3,000 and 200 tokens")
def alternatives(server, scale):
    body = HI | {"n": 128, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    assert post(server, CHAT, body | {"max_tokens": 3000}) == 400
    assert post(server, CHAT, body | {"max_tokens": int(200 * scale)}) == 200


@costly("echo of 2,000 tokens, n 128")
def echo(server, scale):
    body = {"prompt": tokens(int(2000 * scale), 1), "echo": True, "logprobs": 1, "n": 128}
    assert post(server, COMPLETE, body | {"max_tokens": 1}) == 200


@costly("a header of 100 MiB")
def header(server, scale):
    with socket.create_connection(("127.0.0.1", server.ports[1]), TIMEOUT) as raw:
        with suppress(ConnectionError):
            raw.sendall(b"GET /v1/models HTTP/1.1\r\nHost: a\r\nX-Long: ")
            for _ in range(100):
                raw.sendall(b"a" * (1 << 20))
        assert raw.recv(12) == b"HTTP/1.1 431"


@costly("bodies of 8 MB")
def bodies(server, scale):
    chat = json.dumps(HI | {"max_tokens": 1})[:-1]
    bias = ",".join(f'"x{number}":1' for number in range(660_000))
    calls = repeated('{"id":"a","function":{}}', 300_000)
    for path, body in [
        (CHAT, f'{chat},"logit_bias":{{{bias}}}}}'),
        ("/tokenize", f'{{"prompt":"{"1234567890" * 800_000}"}}'),
        (CHAT, f'{chat},"unknown":[{repeated("[]", 2_600_000)}]}}'),
        (CHAT, f'{{"messages":[{{"role":"assistant","tool_calls":[{calls}]}}]}}'),
    ]:
        assert post(server, path, body) == 400


@costly("multipleOf 999983, n 128, cancelled")
def slow_compile(server, scale):
    body = HI | {"n": 128, "guided_json": {"type": "integer", "multipleOf": 999983}}
    with closing(begin(server, CHAT, body)):
        time.sleep(1)
    assert post(server, CHAT, body) == 400


@costly("regex (.*a.{30}){8}, n 128")
def growing_lexer(server, scale):
    body = HI | {"n": 128, "guided_regex": "(.*a.{30}){8}", "max_tokens": 200, "seed": 0}
    assert post(server, CHAT, body) == 400


@costly("a frozen grammar process, then a schema of 600 KB", stalls_grammars=True)
def frozen_worker(server, scale):
    workers = [p for p in server.descendants() if "pelton_engine.grammar.process" in p.cmdline()]
    schema = {"description": "a" * 600_000, "const": 1}
    with ExitStack() as thawing:
        for worker in workers:
            worker.suspend()
            thawing.callback(worker.resume)
        connection = begin(server, CHAT, HI | {"guided_json": schema})
        time.sleep(5 * scale)
    assert status_of(connection) == 200


@costly("1 token behind a prompt of 100,000")
def long_prompt(server, scale):
    before = metric(server.url, "pelton_requests_running")
    long = begin(server, COMPLETE, {"prompt": tokens(int(100_000 * scale), 2), "max_tokens": 1})
    wait_for(lambda: metric(server.url, "pelton_requests_running") > before)
    assert post(server, COMPLETE, {"prompt": [5], "max_tokens": 1}) == 200
    assert running(server) > before, "it waited for the long one"
    assert status_of(long) == 200


@costly("n 128 on a prompt of 32,768")
def many_completions(server, scale):
    body = {"prompt": tokens(int(32_768 * scale), 3), "n": 128, "max_tokens": 2}
    assert post(server, COMPLETE, body) == 200


@costly("a POST, a pipelined GET, then a reset")
def pipelined(server, scale):
    before = running(server)
    with closing(begin(server, CHAT, HI | {"max_tokens": 100_000, "ignore_eos": True})) as call:
        call.sock.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
        wait_for(lambda: running(server) > before)
        call.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    wait_for(lambda: running(server) == before, 20)


class Bystander(threading.Thread):
    def __init__(self, server, **options):
        super().__init__()
        self._client, self._done = server.client(), False
        self._pieces = self._client.generate([7], ignore_eos=True, seed=0, **options)
        next(self._pieces)
        self.longest_gap, self.was_cut_off = 0.0, True

    def run(self):
        last = time.monotonic()
        for _ in self._pieces:
            self.longest_gap, last = (
                max(self.longest_gap, time.monotonic() - last),
                time.monotonic(),
            )
            if self._done:
                self.was_cut_off = False
                return

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._done = True
        self.join()
        self._pieces.close()
        self._client.close()


def settled_mib(server):
    wait_for(lambda: not running(server))
    time.sleep(2)  # each process trims its heap within a second
    return sum(each.memory_info().rss for each in server.descendants()) >> 20


def warm_up(server):
    """Touches the KV pool and the largest step's buffers, which stay, and starts the workers."""
    prompts = [tokens(511, 100 + seed) for seed in range(256)]
    assert post(server, COMPLETE, {"prompt": prompts, "max_tokens": 1}) == 200
    body = {"n": 128, "max_tokens": 4, "logprobs": True, "guided_regex": "[a-z]+"}
    assert post(server, CHAT, HI | body) == 200


def run(model, scale, only, server_flags):
    """One worker, so that the bystanders share it with each input."""
    rows, flags = {}, ["--model", model, "--workers", 1, "--kv-cache-tokens", CONTEXT]
    with Server(*flags, *server_flags).ready() as server:
        warm_up(server)
        memory = settled_mib(server)
        for name, (send, stalls_grammars) in INPUTS.items():
            if only not in name:
                continue
            with Bystander(server) as plain, Bystander(server, regex="[a-z ]+") as ruled:
                wait_for(lambda: running(server) == 2)
                started = time.monotonic()
                send(server, scale)
                seconds = time.monotonic() - started
            assert not (plain.was_cut_off or ruled.was_cut_off), name
            rows[name] = {
                "seconds": round(seconds, 1),
                "gap_ms": round(plain.longest_gap * 1000),
                "constrained_gap_ms": None if stalls_grammars else round(ruled.longest_gap * 1000),
                "mib_before_after": (memory, memory := settled_mib(server)),
            }
            print(json.dumps({name: rows[name]}), flush=True)
        assert "Traceback" not in server.output and "restarting it" not in server.output
    return rows
