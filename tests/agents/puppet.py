"""A real engine that is made to say what a script says, so its cache and grammars are real."""

import grpc
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from pelton.v1 import engine_pb2_grpc
from tests.scripted_engine import ScriptedEngine


class Puppet(ScriptedEngine):
    """Stands before the engine. `reply` is given each prompt's text, and returns what is said."""

    def __init__(self, engine_address, folder, end_id):
        super().__init__()
        self.reply = None
        self.forbidden = []  # what was said that the request's own grammar would have barred
        self._engine_address = engine_address
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._vocabulary = LLTokenizer(self._tokenizer.to_str(), eos_token=end_id)

    async def GetEngineInfo(self, request, context):
        async with grpc.aio.insecure_channel(self._engine_address) as channel:
            return await engine_pb2_grpc.EngineServiceStub(channel).GetEngineInfo(request)

    async def GenerateTokens(self, requests, context):
        async def scripted():
            async for request in requests:
                for command in request.commands:
                    if command.HasField("start"):
                        self._force(command.start)
                yield request

        async with grpc.aio.insecure_channel(self._engine_address) as channel:
            stub = engine_pb2_grpc.EngineServiceStub(channel)
            async for response in stub.GenerateTokens(scripted()):
                yield response

    def _force(self, start):
        said = self.reply(self._tokenizer.decode(start.prompt_ids, skip_special_tokens=False))
        ids = self._tokenizer.encode(said, add_special_tokens=False).ids
        if own := start.params.lark_grammar:
            matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(own), log_level=0)
            if not (matcher.consume_tokens(ids) and matcher.is_accepting()):
                self.forbidden.append(said)
        start.params.lark_grammar = "start: " + " ".join(f"<[{id}]>" for id in ids)
