import asyncio
import os
import signal
import threading

import grpc
import psutil
import pytest

import pelton
from pelton import retries
from pelton.v1.common_pb2 import Error
from tests.calls import joined
from tests.scripted_engine import ScriptedEngine
from tests.server import Server, free_port, is_gone, wait_for

Status = grpc.StatusCode


def test_results_come_in_order_and_a_bad_row_fails_alone(
    scripted_server, scripted_client, spell, capsys
):
    words = [f"word {number}" for number in range(40)]
    scripts = [
        scripted_server.engine.script(spell(word, "</s>"), step_seconds=0.0005 * (40 - number))
        for number, word in enumerate(words)
    ]
    each = [{"cache_salt": script.salt} for script in scripts]
    prompts = ["hi"] * 40
    prompts[3], prompts[4], each[5] = float("nan"), "x" * (9 << 20), {"n": 999}
    results = scripted_client.generate_many(prompts, each=each, concurrency=8, n=2, logprobs=0)
    assert "40/40" in capsys.readouterr().err

    codes = [result.error.code for result in results[3:6]]
    assert codes == [Status.INVALID_ARGUMENT, Status.RESOURCE_EXHAUSTED, Status.INVALID_ARGUMENT]
    with pytest.raises(pelton.Error, match="n is 999"):
        results[5].text  # noqa: B018
    del results[3:6], words[3:6]
    assert [result.text for result in results] == words
    for index, whole in enumerate(results[0].completions):
        assert (whole.index, whole.token_ids) == (index, spell(words[0], "</s>"))
        assert len(whole.logprobs) == whole.end.usage.completion_tokens == len(whole.token_ids)
    assert index == 1


def test_both_clients_work_inside_an_event_loop(scripted_server, scripted_client, spell, capsys):
    options = {"cache_salt": scripted_server.engine.script(spell("a", "</s>")).salt}
    options |= {"progress": False}
    conversations = ["hi", [{"role": "user", "content": "hi"}]]

    async def as_in_a_notebook():
        results = scripted_client.chat_many(iter(conversations), **options)
        async with pelton.AsyncClient(scripted_server.address) as client:
            results += await client.chat_many(conversations, **options)
            return results + await client.generate_many([[5, 6]], **options)

    assert [result.text for result in asyncio.run(as_in_a_notebook())] == ["a"] * 5
    assert capsys.readouterr().err == ""


def test_a_mistake_that_every_row_shares_raises(scripted_client):
    assert scripted_client.generate_many([]) == []
    with pytest.raises(TypeError, match="did you mean 'max_tokens'"):
        scripted_client.generate_many(["hi"], max_token=3)
    with pytest.raises(TypeError, match="not one string"):
        scripted_client.chat_many("hi")
    with pytest.raises(ValueError, match="each has 1 entries"):
        scripted_client.chat_many(["a", "b"], each=[{}])
    with pelton.Client(f"127.0.0.1:{free_port()}") as client, pytest.raises(pelton.Error):
        client.generate_many(["hi"])


def test_ctrl_c_cancels_every_row(scripted_server, scripted_client):
    script = scripted_server.engine.script([5, 2], pause_after=1)

    def interrupt():
        wait_for(lambda: script.running == 3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        scripted_client.generate_many(["hi"] * 9, concurrency=3, cache_salt=script.salt)
    wait_for(lambda: script.running == 0)
    assert len(script.starts) == 3


@pytest.mark.slow
def test_a_lost_row_is_sent_once_more_and_a_server_that_stays_away_ends_the_rest(
    vocabulary_folder, monkeypatch
):
    with ScriptedEngine() as engine:
        flags = ["--model", vocabulary_folder, "--engine", engine.address, "--resume-timeout", 0]
        with Server(*flags, command="tokenizer").ready() as server, server.client() as client:
            fatal = engine.script([5], error=Error(code=14, message="lost"))
            lost, fine = client.generate_many(["a", "b"], each=[{"cache_salt": fatal.salt}, {}])
            assert (lost.error.code, fine.error, len(fatal.starts)) == (Status.UNAVAILABLE, None, 2)

            monkeypatch.setattr(retries, "RETURN_SECONDS", 0.5)
            engine.stop()
            results = client.generate_many(["hi"] * 5000, concurrency=2)
            assert {result.error.code for result in results} == {Status.UNAVAILABLE}


@pytest.mark.slow
def test_a_launched_server_works_through_a_full_queue_and_ends_with_its_client(
    tiny_folder, tiny_server, monkeypatch
):
    monkeypatch.setenv("PELTON_HOST", "0.0.0.0")
    options = {"device": "cpu", "dtype": "float32", "api_key": "k", "prefix_cache": False}
    sampling = {"max_tokens": 30, "ignore_eos": True}
    each = [{"seed": seed} for seed in range(12)]
    before = set(psutil.Process().children(recursive=True))
    with pelton.launch(tiny_folder, max_num_seqs=2, max_waiting=2, **options) as client:
        processes = set(psutil.Process().children(recursive=True)) - before
        results = client.chat_many(["hi"] * 12, each=each, **sampling)
        assert client.url.startswith("http://127.0.0.1:") and client.model == os.fspath(tiny_folder)
    assert processes
    wait_for(lambda: all(map(is_gone, processes)), 10)
    with tiny_server.client() as other:
        alone = [joined(other.chat("hi", **sampling, **own)).text for own in each]
    assert [result.text for result in results] == alone


def test_a_launch_that_fails_says_why(tmp_path):
    with pytest.raises(TypeError, match="'max_contxt'; did you mean 'max_context'"):
        pelton.launch(max_contxt=5)
    with pytest.raises(pelton.LaunchError, match="'tpu' is not one of"):
        pelton.launch(device="tpu")
    with pytest.raises(pelton.LaunchError, match=r"\.json is missing"):
        pelton.launch(tmp_path)
