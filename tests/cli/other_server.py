"""An OpenAI-compatible server that is not pelton, with the gaps that such servers have."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.server import TIMEOUT

OPENAI_FIELDS = {"model", "prompt", "messages", "max_tokens", "temperature", "top_p", "seed"}
OPENAI_FIELDS |= {"stream", "stream_options", "logprobs", "top_logprobs"}
TEMPLATE_TOKENS = 7


@dataclass
class OtherServer:
    models: tuple = ("other",)  # with none, the route is missing
    takes: tuple = ("ids", "text", "chat")
    strict: bool = False  # refuses fields that are not OpenAI's
    key: str | None = None
    owner: str = "someone"
    stops_after: int = 10**6  # tokens
    drift: float = 0.0  # of a log probability, each time that a prompt comes again
    gives_usage: bool = True
    fails_at: int | None = None  # a stream of this many tokens ends in an error
    hangs_at: int | None = None  # or stops after one token
    served: list = field(default_factory=list)  # the bodies

    def __enter__(self):
        self.closing = threading.Event()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server.owner
        if self.path != "/v1/models" or not server.models:
            return self._reply(404, "no such route")
        cards = [{"id": name, "owned_by": server.owner} for name in server.models]
        return self._reply(200, json.dumps({"data": cards}))

    def do_POST(self):
        server = self.server.owner
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        is_chat = self.path == "/v1/chat/completions"
        prompt = body["messages"][0]["content"] if is_chat else body["prompt"]
        form = "chat" if is_chat else "text" if isinstance(prompt, str) else "ids"
        if server.key and self.headers["authorization"] != f"Bearer {server.key}":
            return self._reply(401, "who is it")
        if form not in server.takes or (server.strict and body.keys() - OPENAI_FIELDS):
            return self._reply(400, "that is not for me")
        repeats = sum(earlier.get("prompt") == prompt for earlier in server.served)
        server.served.append(body)
        if body["max_tokens"] == server.hangs_at:
            self._reply(200, 'data: {"choices": [{"text": "a"}]}\n\n')
            return server.closing.wait(TIMEOUT)
        if not body.get("stream"):
            choice = {"message": {"content": "a"}} if is_chat else {"text": "a"}
            choice["logprobs"] = {"token_logprobs": [-1 - server.drift * repeats]}
            return self._reply(200, json.dumps({"choices": [choice]}))
        length = len(prompt if form == "ids" else prompt.split()) + TEMPLATE_TOKENS * is_chat
        events = self._events(length, min(body["max_tokens"], server.stops_after), is_chat)
        lines = [f"data:{json.dumps(event)}\r\n\r\n" for event in events]
        return self._reply(200, "".join([": hello\n\n", *lines, "data: [DONE]\n\n"]))

    def _events(self, prompt_tokens, tokens, is_chat):
        """All the tokens are in one event."""
        server = self.server.owner
        if is_chat:
            yield {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
        yield {"choices": [{"delta": {"content": "a"}} if is_chat else {"text": "a"}]}
        if tokens == server.fails_at:
            yield {"error": {"message": "out of memory"}}
        elif server.gives_usage:
            yield {"usage": {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}}

    def _reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
