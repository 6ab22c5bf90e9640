import json
import shutil
import signal
import subprocess
import tracemalloc
from pathlib import Path

import psutil
import pytest

from pelton.v1.common_pb2 import Error
from pelton_cli.main import main
from tests.calls import fetch
from tests.server import PELTON, free_port, is_gone, wait_for


def row(custom_id, url="/v1/completions", **body):
    body = {"prompt": "hi"} | body if url == "/v1/completions" else body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


class Files:
    def __init__(self, folder, server):
        self.input, self.output, self._server = folder / "in.jsonl", folder / "out.jsonl", server

    def write(self, *lines):
        self.input.write_text("".join(f"{line}\n" for line in lines))

    def words(self, *flags):
        return ["batch", str(self.input), str(self.output), *map(str, flags)]

    def run(self, *flags):
        return main(self.words("--url", f"{self._server.url}/v1", *flags))

    @property
    def results(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]


@pytest.fixture
def files(tmp_path, scripted_server):
    return Files(tmp_path, scripted_server)


def test_each_row_gets_its_routes_reply_and_a_bad_one_fails_alone(
    files, scripted_server, spell, capsys
):
    salt = scripted_server.engine.script(spell("one two", "</s>")).salt
    chat = {"messages": [{"role": "user", "content": "é\u2028"}], "cache_salt": salt}
    good = [row("text", cache_salt=salt), row(7, "/v1/chat/completions", stream=True, **chat)]
    bad = {
        row("refused", n=999): "n is 999",
        row("elsewhere", "//example.org/v1/completions"): "its url is",
        row("text"): "is that of line 1",
        '{"custom_id": "cut': "not valid JSON",
        '{"custom_id": [], "prompt": "hi"}': "custom_id must be",
        '{"custom_id": "bare", "url": "/v1/completions"}': "needs a body",
        "[]": "not a JSON object",
    }
    text = "\r\n".join([*good, *bad, "", " "])
    files.input.write_bytes(text.encode("utf-8-sig") + b"\n\xff")
    assert files.run() == 0
    assert "10 rows" in (said := capsys.readouterr().err) and "8 failed" in said

    replies = {r["custom_id"]: r["response"]["body"] for r in files.results if not r["error"]}
    assert replies["text"]["choices"][0]["text"] == "one two"
    assert (
        replies[7]["choices"]
        == fetch(scripted_server, "/v1/chat/completions", chat).json["choices"]
    )
    errors = {r["error"]["line"]: r["error"]["message"] for r in files.results if r["error"]}
    for line, words in [*enumerate(bad.values(), 3), (12, "not UTF-8")]:
        assert words in errors.pop(line)
    assert not errors

    before = files.output.read_bytes()
    assert main(files.words("--model", "never started")) == 0
    assert files.output.read_bytes() == before
    assert "10 of them from an earlier run" in capsys.readouterr().err


def test_wherever_the_results_are_torn_a_second_run_does_only_the_rest(files, scripted_server):
    script = scripted_server.engine.script([5, 2])
    files.write(*(row(name, cache_salt=script.salt) for name in "abc"))
    assert files.run() == 0
    first, second, _ = files.output.read_bytes().splitlines(keepends=True)
    for tail in (b"", second[:1], second[:40], second[:-2], second[:9] + bytes(50), second[:-1]):
        files.output.write_bytes(first + tail)
        script.starts.clear()
        assert files.run() == 0
        assert files.output.read_bytes().startswith(first)
        assert sorted(result["custom_id"] for result in files.results) == ["a", "b", "c"]
        assert len(script.starts) == (1 if tail == second[:-1] else 2)


@pytest.mark.parametrize("content", ["my notes", "my notes\n", row("a") + "\n"])
def test_a_file_that_holds_no_results_is_left_as_it_is(files, content, capsys):
    files.write(row("a"))
    files.output.write_text(content)
    assert files.run() == 1 and "not the result of a batch" in capsys.readouterr().err
    assert files.output.read_text() == content


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"", "it is empty"),
        (row("a").encode("utf-16"), "not UTF-8"),
        (json.dumps(json.loads(row("a")), indent=2).encode(), "each line must be"),
        (f"[\n{row('a')},\n{row('b')}\n".encode(), "begins as one JSON array"),
    ],
)
def test_an_input_of_another_kind_is_refused_before_any_work(files, content, words, capsys):
    if content is not None:
        files.input.write_bytes(content)
    assert files.run() == 1 and words in capsys.readouterr().err
    assert not files.output.exists()


CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 9}
FORMS = [
    ({"custom_id": "a", "method": "POST", "url": "/chat/completions", "body": CHAT}, "a", "chat"),
    ({"custom_id": "b", "params": CHAT}, "b", "message"),
    ({"custom_id": "c", "body": {"prompt": "hi"}}, "c", "text"),
    (CHAT, "line-4", "chat"),
    ({"prompt": "hi", "custom_id": None}, "line-5", "text"),
]


@pytest.mark.parametrize("indent", ["lines", None, 2])
def test_rows_run_in_each_form_that_people_keep_them(files, indent):
    rows = [form[0] for form in FORMS]
    text = (
        "\n".join(map(json.dumps, rows)) if indent == "lines" else json.dumps(rows, indent=indent)
    )
    files.input.write_text(text, "utf-8-sig", newline="\r\n")
    assert files.run() == 0
    bodies = {result["custom_id"]: result["response"]["body"] for result in files.results}
    for _, custom_id, kind in FORMS:
        body = bodies.pop(custom_id)
        assert body.get("object", body.get("type")).startswith(kind)
    assert not bodies


def test_a_row_is_done_again_if_it_was_edited_or_the_server_failed_it(files, scripted_server):
    def results():
        found = {result["custom_id"]: result for result in files.results}
        assert len(found) == len(files.results)
        return found

    broken = scripted_server.engine.script([5, 2], error=Error(code=13, message="a bug"))
    same = [row("same"), row("refused", n=999), row("failed", cache_salt=broken.salt)]
    files.write(*same, row("edited"), row("removed"), row("mended", "/nowhere"), "{cut")
    assert files.run() == 0
    before, broken.error = results(), None
    assert before["failed"]["response"]["status_code"] == 500
    files.write(row("new"), *same, row("edited", prompt="hi hi hi"), row("mended"))
    assert main(files.words("--url", f"http://127.0.0.1:{free_port()}")) == 1
    assert results() == before
    assert files.run() == 0
    after = results()
    assert {key for key in after if after[key] == before.get(key)} == {"same", "refused", "removed"}
    assert not any(after[key]["error"] for key in ("new", "failed", "edited", "mended"))
    usage = [each["edited"]["response"]["body"]["usage"] for each in (before, after)]
    assert usage[0]["prompt_tokens"] < usage[1]["prompt_tokens"] and None not in after


def test_results_of_the_first_release_open_whole(files, capsys):
    """2bee307 wrote them. It could not run the last row, which has Azure's url."""
    released = Path(__file__).with_name("batch-2bee307")
    shutil.copy(released / "requests.jsonl", files.input)
    shutil.copy(released / "results.jsonl", files.output)
    *kept, _ = sorted(files.results, key=lambda result: result["custom_id"] == "azure")
    assert files.run() == 0 and "4 of them from an earlier run; 2 failed" in capsys.readouterr().err
    *old, new = files.results
    assert old == kept and (new["custom_id"], new["error"]) == ("azure", None)


def test_only_a_model_that_was_asked_for_answers_in_anothers_place(files, capsys):
    files.write(row("a", model="gpt-4o"))
    assert files.run() == 1 and "add --model m" in capsys.readouterr().err
    assert files.run("--model", "m") == 0
    assert files.results[0]["response"]["body"]["model"] == "m"

    files.write(row("b", model="m"), row("c", model="misspelt"))
    assert files.run("--model", "m") == 0
    statuses = {r["custom_id"]: r["response"]["status_code"] for r in files.results}
    assert statuses == {"a": 200, "b": 200, "c": 404}


def test_a_row_that_loses_its_server_twice_is_left_for_the_next_run(files, scripted_server, capsys):
    lost = Error(code=14, message="lost")
    script = scripted_server.engine.script([5, 2], error=lost)
    files.write(row("a"), row("b", cache_salt=script.salt))
    assert main(files.words("--url", f"http://127.0.0.1:{free_port()}")) == 1
    assert "no server answers" in capsys.readouterr().err
    assert files.run() == 1 and "run the command again" in capsys.readouterr().err
    assert [result["custom_id"] for result in files.results] == ["a"]
    script.error = None
    assert files.run() == 0 and [result["error"] for result in files.results] == [None, None]


def test_memory_does_not_grow_with_the_text(files):
    files.write(*(row(number, user="x" * 100_000) for number in range(200)))
    import pelton_cli.commands.batch  # noqa: F401 (so that importing is not counted)

    tracemalloc.start()
    try:
        assert files.run("--concurrency", 2) == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(files.results) == 200 and peak < files.input.stat().st_size / 4


@pytest.mark.slow
def test_a_killed_run_takes_its_server_with_it_and_the_next_finishes(
    files, tiny_folder, tiny_server, capsys
):
    bodies = {n: {"seed": n, "max_tokens": 1 + n * 12, "ignore_eos": True} for n in range(60)}
    files.write(*(row(number, **body) for number, body in bodies.items()))
    words = files.words("--model", tiny_folder, "--device", "cpu", "--dtype", "float32")
    with subprocess.Popen([*PELTON, *words, "--concurrency=1"]) as killed:
        try:
            wait_for(lambda: files.output.exists() and files.output.stat().st_size)
            killed.send_signal(signal.SIGSTOP)
            server = psutil.Process(killed.pid).children(recursive=True)
            assert main(words) == 1 and "another `pelton batch`" in capsys.readouterr().err
        finally:
            killed.kill()
    wait_for(lambda: all(map(is_gone, server)))
    assert server and len(files.results) < len(bodies)

    assert main(words) == 0
    texts = [(r["custom_id"], r["response"]["body"]["choices"][0]["text"]) for r in files.results]
    assert sorted(number for number, _ in texts) == list(bodies)
    for number, text in texts[::10]:
        alone = fetch(tiny_server, "/v1/completions", {"prompt": "hi"} | bodies[number])
        assert text == alone.json["choices"][0]["text"]
