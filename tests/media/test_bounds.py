"""The limits that would take minutes or gigabytes to reach, made small."""

import asyncio
import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pelton_common.errors import RequestError
from pelton_tokenizer.api.http import inline_files
from pelton_tokenizer.media import fetching, intake
from pelton_tokenizer.media.sources import Source
from pelton_tokenizer.text.prompts import PromptBuilder
from tests.media.pictures import build_prompt, noise, save_family, saved

texts = st.sampled_from(["url", "data", '"url": "', 'a"url', "\\"]) | st.text('a/"\\é:', max_size=9)
values = st.recursive(
    texts | st.none(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=12
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(values)
def test_lifting_files_out_of_json_changes_no_value(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inline_files, "_SHORTEST_FILE", 1)
        files = inline_files.InlineFiles(json.dumps([value, {"url": "file"}]).encode())
    assert b"file" not in files.rest
    assert files.restore(json.loads(files.rest)) == [value, {"url": "file"}]


def test_a_download_has_a_deadline(monkeypatch):
    monkeypatch.setattr(fetching, "MAX_FETCH_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        download = fetching.with_downloads([Source("a", f"http://{host}/", False)], [host], print)
        with pytest.raises(RequestError, match=r"'a' did not arrive in the limit of 0\.05 s"):
            asyncio.run(download)


def test_a_download_of_unknown_length_ends_at_the_limit(monkeypatch):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + bytes(101))
        await reader.read()
        writer.close()

    async def download():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as site:
            host = f"127.0.0.1:{site.sockets[0].getsockname()[1]}"
            await fetching.with_downloads([Source("a", f"http://{host}/", False)], [host], id)

    monkeypatch.setattr(fetching, "MAX_FILE_BYTES", 100)
    with pytest.raises(RequestError, match="limit of 100 bytes"):
        asyncio.run(download())


def test_hosts_match_whole_names():
    """Nothing is fetched here."""
    allowed = ["a.example", "*.cdn.example", "b.example:8443"]
    for address in ("http://A.example./x", "https://x.y.cdn.example", "https://b.example:8443/"):
        assert fetching._checked("a", address, allowed).scheme in ("http", "https")
    for address in ("//xa.example", "//a.example.b.example", "//xcdn.example", "//b.example"):
        with pytest.raises(RequestError, match="--allowed-media-domains"):
            fetching._checked("a", f"https:{address}", allowed)


def test_large_calls_are_refused_while_others_hold_too_much():
    images = intake.ImageIntake(())
    with images.holding() as first:
        first(intake.MAX_HELD_BYTES)
        with images.holding() as second:
            second(1000)
            with pytest.raises(RequestError, match="overloaded"):
                second(2 << 20)
    with images.holding() as third:
        third(intake.MAX_HELD_BYTES)


@pytest.mark.parametrize("limit", ["MAX_CALL_PIXELS", "MAX_RESIZED_BYTES"])
def test_a_calls_images_are_bounded_together(tmp_path, monkeypatch, limit):
    builder, file = PromptBuilder(save_family(tmp_path)), saved(noise(64, 64))
    monkeypatch.setattr(intake, limit, 3 * 64 * 64)
    assert build_prompt(builder, "hi", images=[file]).images
    with pytest.raises(RequestError, match=f"all the images.*the limit is {3 * 64 * 64}"):
        build_prompt(builder, "hi", images=[file] * 4)
