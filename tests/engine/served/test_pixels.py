"""How an engine service comes by an image's pixels, and how long it keeps them."""

from dataclasses import replace

import grpc
import pytest

from pelton.v1 import engine_pb2
from pelton_common.errors import Code, RequestError
from pelton_engine.core.vision.image import Image
from pelton_engine.service.frontend import pixels
from pelton_engine.service.pipe import DropPixels
from tests.engine.pictures import answers, illustrated
from tests.engine.reference import greedy, make_engine
from tests.engine.service import Service, start
from tests.towers import TOWERS, save_tower


def pieces(image, size=1000):
    return [
        engine_pb2.Pixels(digest=image.digest, size=image.size, data=image.pixels[i : i + size])
        for i in range(0, len(image.pixels), size)
    ]


def uploads(image):
    return [engine_pb2.Command(pixels=piece) for piece in pieces(image)]


def asking(request_id, prompt, output_ids=(), salt=""):
    command = start(
        request_id, prompt.tokens, output_ids, max_tokens=12, temperature=0, ignore_eos=True
    )
    command.start.cache_salt = salt
    for image in prompt.images:
        fields = ("digest", "height", "width", "start", "length", "mean", "std")
        command.start.images.add(**{name: getattr(image, name) for name in fields})
    return command


@pytest.mark.slow
def test_it_asks_for_the_pixels_that_it_lacks_and_answers_as_an_embedded_engine(tmp_path):
    folder = save_tower(tmp_path, "qwen3_vl")
    prompt = illustrated(folder, TOWERS["qwen3_vl"].sizes)
    first, second = prompt.images[:] = [image.with_digest() for image in prompt.images]
    [(expected, _)] = answers(make_engine(folder), [prompt], greedy(12))
    options = {"model": str(folder), "device": "cpu", "dtype": "float32", "max_context": 512}
    with Service(options).ready() as service:
        assert service.info().max_image_tokens == 512
        call = service.call(*uploads(first), *uploads(second)[:-1], asking(1, prompt))
        assert call.read_end(1).missing_images == [second.digest]
        assert call.outputs[1].end.error.code == Code.FAILED_PRECONDITION
        assert call.send(uploads(second)[-1], asking(2, prompt)).read_end(2).token_ids == expected

        resumed = service.call(asking(1, prompt, expected[:5], salt="so that nothing is cached"))
        assert resumed.read_end(1).token_ids == expected[5:]

        wrong = prompt._replace(images=[first, replace(second, digest=first.digest)])
        assert "but its digest has" in call.send(asking(3, wrong)).read_end(3).end.error.message
        too_long = engine_pb2.Pixels(digest=bytes(32), size=3, data=bytes(4))
        broken = service.call(engine_pb2.Command(pixels=too_long))
        assert broken.status() == grpc.StatusCode.INVALID_ARGUMENT
        assert call.send(asking(4, prompt)).read_end(4).token_ids == expected


def picture(number):
    return Image(10, 100, 0, 0, (), (), bytes([number]) * 3000).with_digest()


def send(ledger, image):
    """Returns the digests that the loop is told to drop."""
    commands = [command for piece in pieces(image) for command in ledger.receive(0, piece)]
    return [digest for each in commands if isinstance(each, DropPixels) for digest in each.digests]


def test_the_least_recently_used_go_unless_a_request_holds_them(monkeypatch):
    monkeypatch.setattr(pixels, "_IDLE_BYTES", 6000)
    ledger, images = pixels.PixelLedger(), list(map(picture, range(7)))
    assert not send(ledger, images[0])
    ledger.hold(1, images[:1])
    assert not any(send(ledger, image) for image in images[1:4])
    with pytest.raises(pixels.MissingPixels):  # it is about to be sent again, so it uses the first
        ledger.hold(2, [images[1], images[6]])
    assert send(ledger, images[4]) == [images[2].digest]
    ledger.release(1)
    assert send(ledger, images[5]) == [images[3].digest, images[1].digest]
    ledger.hold(3, [images[0], images[4], images[5]])


def test_requests_hold_only_so_many_pixels(monkeypatch):
    monkeypatch.setattr(pixels, "_HELD_BYTES", 3000)
    ledger, images = pixels.PixelLedger(), [picture(0), picture(1)]
    assert not any(send(ledger, image) for image in images)
    ledger.hold(1, images[:1])
    ledger.hold(2, images[:1])
    with pytest.raises(RequestError, match="overloaded"):
        ledger.hold(3, images[1:])
    ledger.release(1)
    ledger.release(2)
    ledger.hold(3, images[1:])
