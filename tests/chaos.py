"""A seeded storm against a real `pelton serve`: python -m tests.chaos --help

Valid and invalid requests, cancels, deadlines and stalled readers share a pool that is too small,
while processes are killed, weights updated and adapters swapped. Every request must end once, and
what it got must be what it gets alone on the weights that it names. Health must agree with what
requests get. The second half changes nothing, so that memory and descriptors can be watched.

With --inputs it sends costly inputs instead, one at a time, and reports what they cost others.
"""

import argparse
import asyncio
import json
import random
import shutil
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, aclosing, suppress
from pathlib import Path

import aiohttp
import grpc
import psutil

import pelton
from pelton.v1 import engine_pb2, engine_pb2_grpc
from tests import costly_inputs
from tests.server import TIMEOUT, Server, metric, wait_for

ACTIONS = {"grpc": 8, "http": 2, "sse": 2, "invalid": 2, "cancel": 2, "deadline": 2, "stall": 1}
VICTIMS = ("loop", "worker", "frontend") * 2
WEIGHTS, ADAPTERS = ("even", "odd"), ("first", "second")  # folders; a version has its parity's
HTTP_CODES = {400: "INVALID_ARGUMENT", 429: "RESOURCE_EXHAUSTED", 503: "UNAVAILABLE"}
HTTP_NAMES = {"regex": "guided_regex", "adapter": "model"}
INVALID = [{"top_p": 2}, {"max_tokens": 1 << 30}, {"logit_bias": {1 << 30: 1}}, {"stop": [""]}]
FEATURES = [
    {},
    {"temperature": 0},
    {"top_p": 0.9, "top_k": 50},
    {"frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"stop": ["e", "an"]},
    {"logprobs": 2},
    {"n": 2},
    {"regex": "[a-z ]{5,40}"},
]
MAX_GROWTH_MIB = 16


def make_cases(rng, count, with_adapter):
    prefixes = [[rng.randrange(3, 250) for _ in range(rng.randrange(200))] for _ in range(6)]
    return [
        {
            "prompt": rng.choice(prefixes) + [rng.randrange(3, 250) for _ in range(1 + index % 40)],
            "max_tokens": rng.randint(1, 32) if index % 4 else 128,  # these outgrow the pool
            "temperature": 1,
            "seed": rng.getrandbits(32),
            **rng.choice(FEATURES),
            **({"adapter": "tuned"} if with_adapter and index % 3 == 0 else {}),
        }
        for index in range(count)
    ]


def save_changes(model, root):
    """Two versions of the model's weights, and two adapters."""
    from safetensors.torch import load_file, save_file

    from tests.adapters import save_adapter

    for seed, name in enumerate(ADAPTERS):
        save_adapter(root / name, model, seed)
    for name in WEIGHTS:
        shutil.copytree(model, root / name)
    for path in Path(model).glob("*.safetensors"):
        rolled = {name: tensor.roll(1, 0) for name, tensor in load_file(path).items()}
        save_file(rolled, root / WEIGHTS[1] / path.name)


class Storm:
    def __init__(self, server, args, root):
        self.server, self.args, self.root = server, args, root
        self.cases = make_cases(random.Random(args.seed), args.cases, args.changes)
        self.outcomes, self.sent, self.samples = Counter(), 0, []
        self.calm_since = 0.0  # infinite from a kill until the server has recovered
        self.alone = [{} for _ in self.cases]  # each case's completions, by fingerprint
        self.folder_of = {}  # the weights behind each fingerprint
        self.version = 0  # the last that was acknowledged
        self.second_half_from = None
        self.changing = asyncio.Lock()
        self.versions_seen, self.probes = set(), Counter()

    async def run(self):
        async with AsyncExitStack() as stack:
            self.clients = [
                await stack.enter_async_context(pelton.AsyncClient(self.server.address))
                for _ in range(8)
            ]
            connector = aiohttp.TCPConnector(limit=0, force_close=True)
            session = aiohttp.ClientSession(self.server.url, connector=connector)
            self.http = await stack.enter_async_context(session)
            await self.run_each_alone()
            self.started = time.monotonic()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.disturb_then_watch())
                tasks.create_task(self.compare_health())
                for worker in range(self.args.concurrency):
                    tasks.create_task(self.worker(self.clients[worker % len(self.clients)]))

    async def run_each_alone(self):
        for _ in WEIGHTS if self.args.changes else [None]:
            for adapter in ADAPTERS if self.args.changes else [None]:
                if adapter:
                    await self.swap_adapter(adapter)
                for case, alone in zip(self.cases, self.alone, strict=True):
                    if "adapter" in case or adapter != ADAPTERS[1]:
                        got = await self.over_grpc(self.clients[0], case, {})
                        self.folder_of[got[0].end.fingerprint] = WEIGHTS[self.version % 2]
                        alone[got[0].end.fingerprint] = without_version(got)
            if self.args.changes:
                await self.update()
        texts = [tuple(each[0].text for each in alone.values()) for alone in self.alone]
        assert max(len(set(each)) for each in texts) == (4 if self.args.changes else 1)

    async def change(self, call):
        """It is sent until it is acknowledged, since a kill may come at any point of it."""
        while True:
            began = time.monotonic()
            try:
                return await call(self.clients[0])
            except pelton.Error as error:
                assert error.code.name == "UNAVAILABLE" and began < self.calm_since, error
                await asyncio.sleep(0.2)

    async def update(self):
        version = self.version + 1
        await self.change(lambda c: c.update_weights(WEIGHTS[version % 2], version=version))
        self.version = version

    async def swap_adapter(self, folder):
        await self.change(lambda client: client.load_adapter("tuned", folder, replace=True))

    async def make_changes(self):
        for number in range(self.args.changes):
            await self.reach((number + 0.5) / self.args.changes / 2)
            async with self.changing:
                await (
                    self.swap_adapter(ADAPTERS[number // 2 % 2]) if number % 2 else self.update()
                )

    def named(self, number, fingerprint, version, oldest):
        """The case's completions on the weights that a reply names."""
        assert oldest <= version <= self.version + 1, "a reply names a version that was not served"
        assert self.folder_of[fingerprint] == WEIGHTS[version % 2]
        self.versions_seen.add(version)
        return self.alone[number][fingerprint]

    async def compare_health(self):
        """Over one connection, so that one worker answers a request and the checks around it."""
        connector = aiohttp.TCPConnector(limit=1)
        async with aiohttp.ClientSession(self.server.url, connector=connector) as session:
            while self.progress < 1:
                calm_since, began = self.calm_since, time.monotonic()
                with suppress(aiohttp.ClientError):
                    before, served, after = await probe(session)
                    self.probes[f"{before} {served} {after}"] += 1
                    if self.calm_since == calm_since < began:  # no kill can lie between the three
                        assert before == after == 200 and served in (200, 429)
                    elif self.calm_since == calm_since and before == after == 503:
                        assert served == 503
                await asyncio.sleep(0.05)

    async def lose_weights(self):
        """The engine dies while its weights' folder is away, so it comes back without them."""
        async with self.changing:
            folder = self.root / WEIGHTS[self.version % 2]
            away = folder.rename(self.root / "away")
            await asyncio.to_thread(self.kill_and_await_recovery, "frontend")
            assert (await asyncio.to_thread(engine_info, self.server)).state == "lost"
            assert {await probe(self.http) for _ in range(2)} == {(503, 503, 503)}
            self.probes["503 503 503"] += 2
            away.rename(folder)
            await self.update()

    @property
    def progress(self):
        """The second half begins only once the kills and changes are over."""
        if self.second_half_from is None:
            return min(0.5, self.share_done)
        return 0.5 + self.share_done - self.second_half_from

    @property
    def share_done(self):
        if self.args.minutes:
            return (time.monotonic() - self.started) / (60 * self.args.minutes)
        return self.sent / self.args.requests

    async def worker(self, client):
        while self.progress < 1:
            self.sent += 1
            rng = random.Random(f"{self.args.seed}/{self.sent}")
            [action] = rng.choices([*ACTIONS], ACTIONS.values())
            began = time.monotonic()
            async with asyncio.timeout(TIMEOUT):
                outcome = await self.attempt(client, action, rng.randrange(len(self.cases)), rng)
            allowed = {"INVALID_ARGUMENT" if action == "invalid" else "OK", "RESOURCE_EXHAUSTED"}
            allowed |= {"DEADLINE_EXCEEDED"} if action == "deadline" else set()
            allowed |= {"CANCELLED"} if action == "cancel" else set()
            allowed |= {"UNAVAILABLE"} if began < self.calm_since else set()
            assert outcome in allowed, f"a request of kind {action} ended {outcome}"
            self.outcomes[outcome] += 1
            if outcome in ("UNAVAILABLE", "RESOURCE_EXHAUSTED"):
                await asyncio.sleep(1 if outcome == "UNAVAILABLE" else 0.05)

    async def attempt(self, client, action, number, rng):
        case, got, oldest = self.cases[number], {}, self.version
        if action in ("http", "sse"):
            return await self.over_http(number, stream=action == "sse")
        extra = rng.choice(INVALID) if action == "invalid" else {}
        if action == "deadline":
            extra = {"timeout": rng.uniform(0.001, 0.3)}
        try:
            await self.over_grpc(client, case | extra, got, action)
            outcome = "OK" if action != "cancel" else "CANCELLED"
        except pelton.Error as error:
            outcome = error.code.name
        ends = [part.end for part in got.values() if part.HasField("end")]
        assert len({(end.fingerprint, end.weights_version) for end in ends}) <= 1, case
        possible = list(self.alone[number].values())
        for end in ends[:1]:
            possible = [self.named(number, end.fingerprint, end.weights_version, oldest)]
        assert any(begins(got, alone) for alone in possible), case
        assert outcome != "OK" or [without_version(got)] == possible, f"{case} gave {got}"
        return outcome

    async def over_grpc(self, client, case, got, action=None):
        async with aclosing(client.generate(**case)) as pieces:
            async for piece in pieces:
                whole = got.setdefault(piece.index, pelton.Piece())
                assert not whole.HasField("end"), "a piece came after the end"
                piece.text = whole.text + piece.text
                if piece.HasField("end"):
                    piece.end.usage.cached_tokens = 0  # the one thing that load may change
                whole.MergeFrom(piece)
                if action == "cancel":
                    break
                if action == "stall":
                    action = await asyncio.sleep(0.5)
        return got

    async def over_http(self, number, stream):
        case, oldest = self.cases[number], self.version
        body = {HTTP_NAMES.get(name, name): value for name, value in case.items()}
        try:
            async with self.http.post("/v1/completions", json=body | {"stream": stream}) as reply:
                status, text = reply.status, await reply.text()
        except aiohttp.ClientError:
            return "UNAVAILABLE"
        if status != 200:
            return HTTP_CODES.get(status, text)
        lines = [line[6:] for line in text.splitlines() if line][:-1] if stream else [text]
        events = [json.loads(line) for line in lines]
        if "error" in events[-1]:
            return events[-1]["error"]["code"].upper()
        [weights] = {(event["system_fingerprint"], event["weights_version"]) for event in events}
        for index, whole in self.named(number, *weights, oldest).items():
            parts = [c for event in events for c in event["choices"] if c["index"] == index]
            assert "".join(part["text"] for part in parts) == whole.text, case
            assert sum(part["finish_reason"] is not None for part in parts) == 1, case
        return "OK"

    async def kill(self):
        victims = VICTIMS[: self.args.kills]
        for number, victim in enumerate(victims, 1):
            await self.reach(number / (len(victims) + 1) / 2)
            self.calm_since = float("inf")
            if victim == "frontend" and self.args.changes and number <= 3:
                await self.lose_weights()
            else:
                await asyncio.to_thread(self.kill_and_await_recovery, victim)
            self.calm_since = time.monotonic() + 2  # clients and workers reconnect in their time

    async def disturb_then_watch(self):
        await asyncio.gather(self.kill(), self.make_changes(), self.reach(0.5))
        await self.start_grammars()
        self.second_half_from = self.share_done
        for tenths in range(5, 11):
            await self.reach(tenths / 10)
            processes = [psutil.Process(self.server.process.pid), *self.server.descendants()]
            memory = sum(process.memory_info().rss for process in processes) / 2**20
            self.samples.append((self.sent, round(memory, 1), descriptors(self.server)))

    async def start_grammars(self):
        """The first grammar starts processes that then stay, which would look like a leak."""
        while True:
            with suppress(pelton.Error):
                return await self.over_grpc(self.clients[0], {"prompt": "a", "regex": "a"}, {})
            await asyncio.sleep(0.05)

    async def reach(self, progress):
        while self.progress < progress:
            await asyncio.sleep(0.05)

    def kill_and_await_recovery(self, victim):
        port, _, engine_port = self.server.ports
        workers, [frontend] = self.server.listeners(port), self.server.listeners(engine_port)
        restarts = self.server.output.count("restarting it")
        {"worker": workers[0], "frontend": frontend, "loop": frontend.children()[0]}[victim].kill()
        wait_for(lambda: self.server.output.count("restarting it") > restarts)
        wait_for(lambda: len(self.server.listeners(port)) == len(workers))
        engine_info(self.server)


def without_version(completions):
    for whole in completions.values():
        whole.end.ClearField("weights_version")
    return completions


def begins(got, alone):
    return all(
        part.token_ids == alone[index].token_ids[: len(part.token_ids)]
        and alone[index].text.startswith(part.text)
        for index, part in got.items()
    )


async def probe(session):
    """The statuses of a health check, a request and another check."""

    async def status(method, path, **options):
        async with session.request(method, path, **options) as reply:
            await reply.read()
            return reply.status

    return (
        await status("GET", "/health"),
        await status("POST", "/v1/completions", json={"prompt": [5], "max_tokens": 1}),
        await status("GET", "/health"),
    )


def descriptors(server):
    return sum(process.num_fds() for process in server.descendants())


def engine_info(server):
    def ask():
        with grpc.insecure_channel(server.engine_address) as channel:
            try:
                stub = engine_pb2_grpc.EngineServiceStub(channel)
                return stub.GetEngineInfo(engine_pb2.GetEngineInfoRequest(), timeout=TIMEOUT)
            except grpc.RpcError:
                time.sleep(0.2)

    return wait_for(ask)


def run(args, server_flags, root):
    flags = ["--model", args.model, "--workers", 2, "--resume-timeout", 120]
    flags += ["--kv-cache-tokens", max(384, 16 * args.concurrency)]
    flags += ["--max-waiting", max(2, 7 * args.concurrency // 8)]
    if args.changes:
        save_changes(args.model, root)
        flags += ["--weights-root", root, "--max-loras", 1]
    with Server(*flags, *server_flags).ready() as server:
        assert engine_info(server).repeatable, "this engine does not promise the same answers"
        with server.client() as client:  # the first grammar starts a process, which then stays
            list(client.generate("a", regex="a"))
        descriptors_before, storm = descriptors(server), Storm(server, args, root)
        asyncio.run(storm.run())
        seconds = time.monotonic() - storm.started
        wait_for(lambda: (now := engine_info(server)).running + now.waiting + now.used_pages == 0)
        with suppress(AssertionError):  # closed connections take a moment; judged below
            wait_for(lambda: descriptors(server) <= descriptors_before, 10)
        report = {
            "requests": storm.sent,
            "seconds": round(seconds),
            "outcomes": dict(storm.outcomes),
            "restarts": server.output.count("restarting it"),
            "versions_in_replies": sorted(storm.versions_seen),
            "health_request_health": dict(storm.probes),
            "resumed": metric(server.url, "pelton_resumed_total"),
            "preemptions_in_last_engine": engine_info(server).preemptions,
            "hit_tokens_in_last_engine": {
                tier.name: tier.hit_tokens for tier in engine_info(server).cache_tiers
            },
            "requests_mib_descriptors": storm.samples,
            "idle_descriptors_before_after": (descriptors_before, descriptors(server)),
        }
        print(json.dumps(report), flush=True)
        assert "Traceback" not in server.output, server.output.partition("Traceback")[2][:3000]
    assert storm.outcomes.total() == storm.sent and report["restarts"] == args.kills
    assert storm.samples[-1][1] - storm.samples[2][1] < MAX_GROWTH_MIB, "memory grew"
    assert report["idle_descriptors_before_after"][1] <= descriptors_before + 4, (
        "descriptors leaked"
    )
    return report


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to `pelton serve`.", allow_abbrev=False
    )
    parser.add_argument("--model", help="default: a tiny random one")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--minutes", type=float, help="run this long, whatever --requests says")
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--cases", type=int, default=200, help="distinct valid requests")
    parser.add_argument("--kills", type=int, choices=range(len(VICTIMS) + 1), default=len(VICTIMS))
    parser.add_argument(
        "--changes", type=int, default=12, help="they need a plain model in a folder"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inputs", nargs="?", const="", help="all, or those with this in the name")
    parser.add_argument("--scale", type=float, default=1, help="of the longest of those inputs")
    args, server_flags = parser.parse_known_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        if args.inputs is not None:
            model = args.model or costly_inputs.save_model(folder)
            return costly_inputs.run(model, args.scale, args.inputs, server_flags)
        if not args.model:
            from tests.checkpoints import save_checkpoint

            args.model = save_checkpoint(Path(folder, "model"))
        return run(args, server_flags, Path(folder))


if __name__ == "__main__":
    main()
