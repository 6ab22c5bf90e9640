import asyncio
import subprocess
import sys

import grpc
import pytest

import pelton
from tests.calls import joined
from tests.server import TIMEOUT, Server, free_port, wait_for


def test_the_async_client_does_what_the_blocking_one_does(scripted_server, scripted_client, spell):
    script = scripted_server.engine.script(spell("one", " two", "</s>"))
    endless = scripted_server.engine.script([5, 2], pause_after=1)

    async def use():
        async with pelton.AsyncClient(scripted_server.address) as client:
            await client.wait_until_ready(TIMEOUT)
            for call in (client.chat, client.generate):
                pieces = [piece async for piece in call("hi", cache_salt=script.salt)]
                assert joined(pieces).text == "one two"
            assert await client.tokenize("hi") == scripted_client.tokenize("hi")
            assert await client.detokenize(spell("hi")) == "hi"
            with pytest.raises(pelton.Error, match="INVALID_ARGUMENT: messages is empty"):
                await anext(client.chat([]))
            async for _ in client.generate("hi", cache_salt=endless.salt):
                break
            await asyncio.to_thread(wait_for, lambda: endless.running == 0)

    asyncio.run(use())


def test_mistaken_options_fail_at_the_call(scripted_client):
    with pytest.raises(TypeError, match="max_token"):
        scripted_client.generate("hi", max_token=3)
    with pytest.raises(TypeError, match="tools"):
        scripted_client.generate("hi", tools=[])
    with pytest.raises(ValueError, match="only one"):
        scripted_client.chat("hi", regex="a", json_schema={})


def test_waiting_for_a_server_that_is_not_there_times_out():
    with pelton.Client(f"127.0.0.1:{free_port()}") as client, pytest.raises(pelton.Error) as caught:
        client.wait_until_ready(0.05)
    assert caught.value.code == grpc.StatusCode.DEADLINE_EXCEEDED


def test_a_process_may_import_the_client_and_then_fork(scripted_server):
    program = (
        "import os, sys, pelton\n"
        "child = os.fork()\n"
        "with pelton.Client() as client: assert list(client.generate('hi', timeout=60))\n"
        "sys.exit(os.waitstatus_to_exitcode(os.wait()[1]) if child else 0)"
    )
    command = ["env", f"PELTON_ADDRESS={scripted_server.address}", sys.executable, "-c", program]
    subprocess.run(command, check=True, timeout=TIMEOUT)


@pytest.mark.slow
def test_one_client_outlives_ten_restarts_of_its_server(scripted_server, vocabulary_folder):
    ports = (free_port(), free_port(), free_port())
    flags = ["--model", vocabulary_folder, "--engine", scripted_server.engine.address]
    with pelton.Client(f"127.0.0.1:{ports[0]}") as client:
        for _ in range(10):
            with Server(*flags, command="tokenizer", ports=ports) as server:
                client.wait_until_ready(TIMEOUT)
                assert joined(client.generate("hi", timeout=TIMEOUT))
                assert server.stop() == 0
