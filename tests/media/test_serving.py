"""Images through every way in, as far as a scripted engine."""

import base64
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest

from pelton.v1.text_pb2 import ChatMessage, Image
from pelton_tokenizer.limits import MAX_REQUEST_BYTES
from pelton_tokenizer.media import limits
from tests.calls import chat, complete, failure, fetch, joined, refusal
from tests.dialects import BODIES, CHAT, MESSAGES, RESPONSES, USER, with_history
from tests.fixtures import serve_scripted
from tests.media.pictures import data_url, image_part, noise, save_family, saved
from tests.server import PELTON, TIMEOUT, wait_for
from tests.vocabularies import END_ID

every_dialect = pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
WIDE, TALL = noise(96, 64, 1), noise(64, 128, 2)  # sizes that need no resizing
FILE = saved(WIDE)


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, kind, rest = [*self.path.split("/", 2), ""][:3]
        headers = {
            "to": {"location": rest if ":" in rest else f"/{rest}"},
            "loop": {"location": "/loop"},
            "huge": {"content-length": limits.MAX_FILE_BYTES + 1},
        }.get(kind, {})
        self.send_response(302 if "location" in headers else 404 if kind == "gone" else 200)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(FILE)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def sites():
    """Two of the test's own, on loopback. The server may fetch only from the first."""
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Site) as allowed,
        ThreadingHTTPServer(("127.0.0.1", 0), Site) as other,
    ):
        for site in (allowed, other):
            site.asked, site.host = [], f"127.0.0.1:{site.server_port}"
            threading.Thread(target=site.serve_forever, args=[0.02], daemon=True).start()
        yield allowed, other
        allowed.shutdown(), other.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def server(folder, sites):
    flags = ("--allowed-media-domains", sites[0].host)
    with serve_scripted(folder, *flags, max_image_tokens=16_384) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


def part(path, file):
    if path == MESSAGES:
        data = base64.b64encode(file).decode()
        return {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/gif", "data": data},
        }
    url = data_url(file, "image/gif")  # the media type does not count
    return image_part(url) if path == CHAT else {"type": "input_image", "image_url": url}


def tool_turn(path, content):
    if path == CHAT:
        call = {"id": "a", "function": {"name": "weather", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "a", "content": content}
        return [{"role": "assistant", "tool_calls": [call]}, result]
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "a", "output": content}]
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": content}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


def seen(server, script):
    return [server.engine.pixels[image.digest] for image in script.starts[-1].images]


@every_dialect
def test_images_in_messages_and_results_reach_the_engine_and_are_counted(server, client, path):
    texts = [{"type": "text", "text": text} for text in ("one 😀", "two", "three")]
    asked = USER | {"content": [texts[0], part(path, FILE), *texts[1:], part(path, saved(TALL))]}
    history = [asked, *tool_turn(path, [texts[1], part(path, saved(WIDE, "BMP"))])]
    script = server.engine.script([END_ID])
    body = BODIES[path] | with_history(path, history) | {"cache_salt": script.salt}
    usage = fetch(server, path, body).json["usage"]
    assert seen(server, script) == [image.tobytes() for image in (WIDE, TALL, WIDE)]
    ids = script.starts[0].prompt_ids
    text = client.detokenize(ids, keep_special_tokens=True)
    wide, tall = (f"<|vision_start|>{'<|image_pad|>' * n}<|vision_end|>" for n in (6, 8))
    assert f"user: one 😀{wide}two\nthree{tall}\n" in text and f"tool a: two{wide}\n" in text
    counted = usage.get("prompt_tokens") or usage["input_tokens"]
    assert counted + usage.get("cache_read_input_tokens", 0) == len(ids)
    if path == MESSAGES:
        assert fetch(server, f"{path}/count_tokens", body).json["input_tokens"] == len(ids)
    elif path == CHAT:
        assert fetch(server, "/tokenize", body).json["tokens"] == ids


@every_dialect
def test_a_damaged_file_gets_a_400_that_names_it(server, path):
    result = {CHAT: "messages[2].content[1]", RESPONSES: "input[2].output[1]"}
    for damaged in (FILE[:9], FILE[:-3000]):  # in its header, and only in its pixels
        history = [USER, *tool_turn(path, [part(path, FILE), part(path, damaged)])]
        body = BODIES[path] | with_history(path, history) | {"stream": True}
        name = result.get(path, "messages[2].content[0].content[1]")
        assert f"the image {name!r} is damaged" in fetch(server, path, body).refusal


def test_pixels_are_made_once_for_all_completions_and_turns(server, client):
    script, uploads = server.engine.script([END_ID]), server.engine.uploads
    before, files = len(uploads), [saved(noise(400, 400, seed)) for seed in range(7)]
    list(client.chat("hi", images=files[:6] * 2, n=8, cache_salt=script.salt))
    assert len(uploads) - before == 6 and len(script.starts) == 8
    parts = [image_part(data_url(file)) for file in files]
    assert chat(server, parts, cache_salt=script.salt).status == 200
    assert len(set(uploads[before:])) == len(uploads) - before == 7
    list(client.chat("hi", images=files[:1], cache_salt="another's"))
    assert len(set(uploads[before:])) == 8


def test_low_detail_takes_fewer_tokens(tmp_path):
    settings = ("--mm-processor-kwargs", '{"max_pixels": 4000000}')
    url = data_url(saved(noise(8, 8).resize((1024, 1024)), "JPEG"))
    with serve_scripted(save_family(tmp_path), *settings, max_image_tokens=900) as server:
        for detail, side in (("low", 512), ("high", 960)):  # the engine's limit is 30 x 30
            script = server.engine.script([END_ID])
            chat(server, [image_part(url, detail=detail)], cache_salt=script.salt)
            assert script.starts[0].images[0].width == side
            assert list(map(len, seen(server, script))) == [3 * side * side]


def test_a_request_resumes_with_its_images_on_an_engine_that_lacks_them(server, client, spell):
    script = server.engine.script([*spell("one two three go"), END_ID], pause_after=2)
    pieces = client.chat("hi", images=[TALL], cache_salt=script.salt)
    first = next(pieces)
    server.engine.stop()
    script.pause_after = None
    server.engine.start()
    assert joined([first, *pieces]).text == "one two three go"
    assert script.starts[1].output_ids and seen(server, script) == [TALL.tobytes()]


def test_an_engine_that_keeps_losing_pixels_is_overloaded(server, client, monkeypatch):
    class Forgetful(dict):
        def __contains__(self, _):
            return False

    monkeypatch.setattr(server.engine, "pixels", Forgetful())
    assert failure(client.chat("hi", images=[FILE])).code == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_callers_that_leave_do_not_hold_up_one_with_the_same_picture(server, client):
    file = saved(noise(20, 20).resize((2500, 2500)), "JPEG")

    def leave(seconds):
        return failure(client.chat("hi", images=[file], cache_salt=slow.salt, timeout=seconds))

    slow = server.engine.script([5, END_ID], pause_after=1)
    with ThreadPoolExecutor() as threads:
        leavers = threads.map(leave, [0.01, 0.02, 0.04])
        assert next(client.chat("hi", images=[file], cache_salt=slow.salt)).token_ids == [5]
        assert {error.code for error in leavers} == {grpc.StatusCode.DEADLINE_EXCEEDED}
    wait_for(lambda: not slow.running)


def test_the_command_and_batch_files_take_images(server, tmp_path):
    def run(*words):
        command = [*PELTON, *map(str, words)]
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=TIMEOUT
        )

    one, two = noise(64, 64, 11), noise(64, 64, 12)
    (tmp_path / "a é.png").write_bytes(saved(one))
    generate = ("generate", "--address", server.address, "hi", "--image")
    assert run(*generate, tmp_path / "a é.png").returncode == 0
    assert "b.png cannot be read" in run(*generate, tmp_path / "b.png").stderr
    row = {"messages": [USER | {"content": [image_part(data_url(saved(two)))]}]}
    (tmp_path / "in").write_text(json.dumps(row))
    assert run("batch", tmp_path / "in", tmp_path / "out", "--url", server.url).returncode == 0
    assert {one.tobytes(), two.tobytes()} <= {*server.engine.pixels.values()}


def test_audio_video_and_local_paths_are_refused_by_name(server, client, tmp_path):
    for kind in ("input_audio", "video_url"):
        message = chat(server, [{"type": kind}]).refusal
        assert repr(kind) in message and "only text and images" in message
    (path := tmp_path / "a.png").write_bytes(FILE)
    for url in (str(path), path.as_uri()):
        assert "local paths are never read" in chat(server, [image_part(url)]).refusal
        assert "local paths are never read" in refusal(client.chat("hi", images=[url]))
    assert "stores no files" in chat(server, [{"type": "input_image", "file_id": "a"}]).refusal


def test_addresses_are_fetched_only_from_allowed_hosts(server, sites):
    allowed, other = sites
    for route in ("a.png", "to/to/a.png"):
        script = server.engine.script([END_ID])
        chat(server, [image_part(f"http://{allowed.host}/{route}")] * 2, cache_salt=script.salt)
        assert seen(server, script) == [WIDE.tobytes()] * 2
    assert allowed.asked.count("/a.png") == 2
    for url, named in {
        f"http://{other.host}/a.png": "--allowed-media-domains",
        f"http://{allowed.host}@{other.host}/a.png": "--allowed-media-domains",
        f"http://{allowed.host}/to/http://{other.host}/a.png": "--allowed-media-domains",
        f"http://{allowed.host}/loop": f"limit of {limits.MAX_REDIRECTS} times",
        f"http://{allowed.host}/gone": "answers 404",
        f"http://{allowed.host}/huge": f"limit of {limits.MAX_FILE_BYTES} bytes",
    }.items():
        assert named in chat(server, [image_part(url)]).refusal
    assert not other.asked


def test_only_images_may_pass_the_usual_size_of_a_request(server, client):
    file = saved(noise(1024, 1024), "BMP")
    assert 3 * len(file) > MAX_REQUEST_BYTES
    escaped = json.dumps({"messages": [USER | {"content": [image_part(data_url(file))] * 3}]})
    assert fetch(server, CHAT, escaped.replace("/", "\\/").encode()).status == 200
    assert joined(client.chat("hi", images=[file] * 3)).end.usage.prompt_tokens > 3 * 169
    long = "a" * MAX_REQUEST_BYTES
    for reply in (chat(server, long), complete(server, long)):
        assert reply.status == 413 and str(MAX_REQUEST_BYTES) in reply.text
    assert str(MAX_REQUEST_BYTES) in refusal(client.chat(long))


def test_counts_and_offsets_are_checked(server, client):
    many = [saved(noise(1, 1))] * (limits.MAX_IMAGES + 1)
    assert joined(client.chat("hi", images=many[1:])).end.usage.prompt_tokens > 4000
    assert f"the limit is {limits.MAX_IMAGES}" in refusal(client.chat("hi", images=many))
    message = ChatMessage(role="user", content="hi", images=[Image(data=FILE, offset=3)])
    assert "'messages[0].images[0]' has the offset 3" in refusal(client.chat([message]))
    assert "at most 200 times" in refusal(client.chat("hi", images=[noise(1, 201)]))


def test_without_a_tower_images_are_refused_as_for_a_text_model(folder, scripted_client):
    assert "takes only text" in refusal(scripted_client.chat("hi", images=[FILE]))
    with serve_scripted(folder) as server, server.client() as client:
        assert "--language-model-only" in refusal(client.chat("hi", images=[FILE]))
        assert "takes only text" in chat(server, [part(CHAT, FILE)]).refusal
        history = [USER, *tool_turn(CHAT, [part(CHAT, FILE)])]
        assert fetch(server, CHAT, {"messages": history}).status == 200
