"""A stand-in for the engine service, on a real socket, that emits the tokens it is told to."""

import asyncio
import itertools
import threading
from dataclasses import dataclass, field

import grpc

from pelton.v1 import engine_pb2, engine_pb2_grpc
from pelton.v1.common_pb2 import End, Error, FinishReason, TokenLogprobs
from pelton_common.access import Access
from pelton_common.serving import GrpcServer
from tests.server import TIMEOUT, free_port

END_ID = 2
CACHED_TOKENS = 1


@dataclass
class Script:
    """A request runs the script whose `salt` is its cache_salt. The last token stops it."""

    salt: str
    tokens: list
    per_step: int = 1
    step_seconds: float = 0.0
    pause_after: int | None = None  # tokens; it goes on when this is set to None
    error: Error | None = None  # sent after the tokens, in place of the stop
    refusal: Error | None = None  # sent at once, with no weights named
    reason: int = FinishReason.FINISH_REASON_STOP
    top_logprobs: list | None = None
    timing: engine_pb2.Timing = field(default_factory=engine_pb2.Timing)
    starts: list = field(default_factory=list)
    running: int = 0

    def score(self, token, count):
        top = self.top_logprobs or [-0.5 - rank for rank in range(count)]
        return TokenLogprobs(
            token_id=token,
            logprob=top[0] if top else -0.5,
            top_token_ids=[token + rank for rank in range(count)],
            top_logprobs=top[:count],
        )


class ScriptedEngine(engine_pb2_grpc.EngineServiceServicer):
    def __init__(self, vocab_size=512, max_context=1 << 22, api_key=None, max_image_tokens=0):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.info = engine_pb2.GetEngineInfoResponse(
            model="scripted", vocab_size=vocab_size, max_context=max_context, total_pages=8
        )
        self.info.fingerprint = "fp_scripted"
        self.info.max_image_tokens = max_image_tokens
        self.pixels = {}  # by digest
        self.uploads = []  # the digests, as their pixels came
        self._access = Access(api_key)
        self._scripts = {}
        self._salts = map(str, itertools.count())
        self._server = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def script(self, tokens, **settings):
        script = Script(next(self._salts), list(tokens), **settings)
        self._scripts[script.salt] = script
        return script

    def start(self):
        self._run(self._start())

    def stop(self):
        """Drops every connection, as a crash does."""
        self.pixels.clear()
        if self._server:
            self._run(self._server.server.stop(0))
            self._server = None

    def set_serving(self, serving):
        self._run(self._server.set_serving(serving))

    def _run(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(TIMEOUT)

    async def _start(self):
        self._server = GrpcServer("127.0.0.1", self.port, [], self._access)
        engine_pb2_grpc.add_EngineServiceServicer_to_server(self, self._server.server)
        await self._server.start()
        await self._server.set_serving(True)

    async def GetEngineInfo(self, request, context):
        return self.info

    async def GenerateTokens(self, requests, context):
        outputs, tasks = asyncio.Queue(), {}
        arriving = bytearray()

        async def write():
            while True:
                batch = [await outputs.get()]
                batch += [outputs.get_nowait() for _ in range(outputs.qsize())]
                try:
                    await context.write(engine_pb2.GenerateTokensResponse(outputs=batch))
                except grpc.aio.BaseError:
                    return

        tasks["writer"] = asyncio.create_task(write())
        try:
            async for request in requests:
                for command in request.commands:
                    if command.HasField("pixels"):
                        arriving += command.pixels.data
                        if len(arriving) == command.pixels.size:
                            self.pixels[command.pixels.digest] = bytes(arriving)
                            self.uploads.append(command.pixels.digest)
                            arriving.clear()
                    elif command.HasField("start"):
                        tasks[command.request_id] = asyncio.create_task(
                            self._play(command, outputs)
                        )
                    elif command.request_id in tasks:
                        tasks[command.request_id].cancel()
                        end = End(reason=FinishReason.FINISH_REASON_CANCELLED)
                        outputs.put_nowait(
                            engine_pb2.Output(request_id=command.request_id, end=end)
                        )
        finally:
            for task in tasks.values():
                task.cancel()

    async def _play(self, command, outputs):
        start, params = command.start, command.start.params
        script = self._scripts.get(start.cache_salt) or Script("", [END_ID])
        if missing := [image.digest for image in start.images if image.digest not in self.pixels]:
            end = End(reason=FinishReason.FINISH_REASON_ERROR, error=Error(code=9))
            output = engine_pb2.Output(
                request_id=command.request_id, missing_images=missing, end=end
            )
            outputs.put_nowait(output)
            return
        script.starts.append(start)
        if script.refusal:
            end = End(reason=FinishReason.FINISH_REASON_ERROR, error=script.refusal)
            outputs.put_nowait(engine_pb2.Output(request_id=command.request_id, end=end))
            return
        tokens, end = script.tokens, End(reason=script.reason)
        if script.error:
            end = End(reason=FinishReason.FINISH_REASON_ERROR, error=script.error)
        elif params.HasField("max_tokens") and params.max_tokens < len(tokens):
            tokens, end = tokens[: params.max_tokens], End(reason=FinishReason.FINISH_REASON_LENGTH)

        output = engine_pb2.Output(request_id=command.request_id, cached_tokens=CACHED_TOKENS)
        output.weights_version = self.info.weights_version
        output.fingerprint = self.info.fingerprint + start.adapter
        if params.HasField("prompt_logprobs"):
            scores = [script.score(id, params.prompt_logprobs) for id in start.prompt_ids[1:]]
            output.prompt_logprobs.extend(scores[:1])
            outputs.put_nowait(output)
            output = engine_pb2.Output(request_id=command.request_id, prompt_logprobs=scores[1:])
        script.running += 1
        try:
            for sent in itertools.count(len(start.output_ids), script.per_step):
                await asyncio.sleep(script.step_seconds)
                while script.pause_after is not None and sent >= script.pause_after:
                    await asyncio.sleep(0.01)
                output.token_ids.extend(tokens[sent : sent + script.per_step])
                if params.HasField("logprobs"):
                    output.logprobs.extend(
                        script.score(t, params.logprobs) for t in output.token_ids
                    )
                if sent + script.per_step >= len(tokens):
                    output.end.CopyFrom(end)
                    output.timing.CopyFrom(script.timing)
                    outputs.put_nowait(output)
                    return
                outputs.put_nowait(output)
                output = engine_pb2.Output(request_id=command.request_id)
        finally:
            script.running -= 1
