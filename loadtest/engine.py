"""Users who send token IDs to EngineService, over one shared stream as a tokenizer service does."""

import itertools
import zlib
from collections.abc import Generator
from queue import Queue
from threading import Thread
from typing import ClassVar

import grpc

from loadtest.user import METADATA, PeltonUser, Refused, channels
from pelton.v1 import common_pb2, engine_pb2, engine_pb2_grpc

STATUS_NAMES = {status.value[0]: status.name for status in grpc.StatusCode}


class SharedStream:
    def __init__(self, host: str) -> None:
        self.open = True
        self._request_ids = itertools.count()
        self._commands: Queue[engine_pb2.GenerateTokensRequest | None] = Queue()
        self._outputs: dict[int, Queue[engine_pb2.Output | Refused]] = {}
        stub = engine_pb2_grpc.EngineServiceStub(channels(host)[0])
        Thread(target=self._deliver, args=[stub], daemon=True).start()

    def generate(self, start: engine_pb2.Start) -> Generator[list[int], None, None]:
        request_id = next(self._request_ids)
        outputs = self._outputs[request_id] = Queue()
        self._send(engine_pb2.Command(request_id=request_id, start=start))
        ended = False
        try:
            while not ended:
                output = outputs.get()
                if isinstance(output, Refused):
                    raise output
                ended = output.HasField("end")
                if output.end.HasField("error"):
                    raise Refused(STATUS_NAMES[output.end.error.code])
                yield list(output.token_ids)
        finally:
            del self._outputs[request_id]
            if not ended:
                self._send(engine_pb2.Command(request_id=request_id, cancel=engine_pb2.Cancel()))

    def _send(self, command: engine_pb2.Command) -> None:
        self._commands.put(engine_pb2.GenerateTokensRequest(commands=[command]))

    def _deliver(self, stub: engine_pb2_grpc.EngineServiceStub) -> None:
        status = "the stream closed"
        try:
            for response in stub.GenerateTokens(iter(self._commands.get, None), metadata=METADATA):
                for output in response.outputs:
                    if outputs := self._outputs.get(output.request_id):
                        outputs.put(output)
        except grpc.RpcError as error:
            status = error.code().name
        self.open = False
        self._commands.put(None)
        for outputs in self._outputs.values():
            outputs.put(Refused(status))


class EngineUser(PeltonUser):
    host = "127.0.0.1:50052"
    streams: ClassVar[dict[str, SharedStream]] = {}

    def begin_conversation(self, system_prompt: str) -> None:
        self.token_ids = _token_ids(system_prompt)

    def ask(self, question: str, params: common_pb2.SamplingParams) -> Generator[int, None, None]:
        if self.host not in self.streams or not self.streams[self.host].open:
            self.streams[self.host] = SharedStream(self.host)
        self.token_ids += _token_ids(question)
        start = engine_pb2.Start(prompt_ids=self.token_ids, params=params)
        for token_ids in self.streams[self.host].generate(start):
            self.token_ids += token_ids
            yield len(token_ids)


def _token_ids(text: str) -> list[int]:
    """One for each word, low enough for any vocabulary."""
    return [zlib.crc32(word.encode()) % 256 for word in text.split()]
