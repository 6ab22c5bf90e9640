"""The tower stage, page keys and checks, against the fake runner."""

import random
from dataclasses import replace

import pytest

from pelton_engine.core.checker import InvalidRequest, RequestChecker, SamplingParams
from pelton_engine.core.output import Miss
from pelton_engine.core.request import Request
from pelton_engine.core.vision.image import Image, ImageRules
from pelton_engine.core.vision.tower import TowerCapacity
from tests.engine.core.harness import Harness, check_random_mix, drafting, prompt, random_request
from tests.engine.fake_runner import expected_tokens

RULES = ImageRules(token=5, cell=2, sides=range(2, 81, 2), most_tokens=40)
TOWER = TowerCapacity(RULES, 4, 1, 0, step_work=400, shared_step_work=40, cache_tokens=80)


def image(start, length, content=0):
    return Image(2, 2 * length, start, length, (0,) * 3, (1,) * 3, digest=bytes([content]))


def asking(request_id, *images, length=100, max_tokens=3):
    return Request(request_id, prompt(length), max_tokens, images=images)


def encoded_layers(harness):
    encodes = (each for plan in harness.runner.plans if plan.tower for each in plan.tower.encodes)
    return sum(len(each.layers) for each in encodes)


def illustrated_request(rng, request_id, context):
    request, images, start = random_request(rng, request_id, context), [], rng.choice([0, 3, 16])
    while start + (length := rng.choice([1, 13, 40])) < len(request.prompt_ids):
        images.append(image(start, length, rng.randrange(2)))
        start += length + rng.choice([0, 3, 50])
    return replace(request, images=images, prompt_ids=[min(t, 62) for t in request.prompt_ids])


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_with_images_gives_what_each_request_gets_alone(seed):
    rng = random.Random(seed)
    tower = TOWER._replace(
        step_work=rng.choice([1, 100, 1000]),
        cache_tokens=rng.choice([40, 60, 400]),
        is_mutual=seed % 2 == 0,
    )
    options = drafting(on_device=0.5) if seed % 5 == 0 else {}
    check_random_mix(seed, illustrated_request, tower=tower, **options)


def test_a_later_turn_neither_encodes_nor_prefills_an_image_again():
    harness = Harness(tower=TOWER._replace(cache_tokens=40))
    harness.run(asking(0, image(20, 40)))
    harness.run(asking(1, image(0, 40, content=1)))  # which evicts its features
    [end] = harness.run(asking(2, image(20, 40), image(110, 9, content=2), length=130))
    assert end.cached_tokens == 96
    assert encoded_layers(harness) == 3 * TOWER.layers


def test_an_image_at_another_place_is_encoded_once():
    harness = Harness(tower=TOWER)
    harness.run(asking(0, image(20, 30)), asking(1, image(3, 30)))
    assert encoded_layers(harness) == TOWER.layers


def test_two_images_never_share_a_page():
    harness = Harness(tower=TOWER)
    requests = [asking(index, image(40, 30, content=index)) for index in range(3)]
    ends = [*harness.run(*requests[:2]), *harness.run(requests[2])]
    assert [end.cached_tokens for end in ends] == [0, 32, 32]
    assert ends[2].costs.miss == Miss("changed", 40)
    assert list(harness.tokens.values()) == list(map(expected_tokens, requests))


def test_a_large_image_is_spread_over_steps_in_which_others_decode():
    harness = Harness(tower=TOWER)
    harness.loop.add(asking(0, length=4, max_tokens=40))
    harness.step()
    harness.step()
    harness.run(asking(1, image(20, 40)))
    encoding = [plan for plan in harness.runner.plans if plan.tower]
    assert [len(each.layers) for plan in encoding for each in plan.tower.encodes] == [1] * 4
    assert len(encoding) == 4 and all(len(plan.spans[0].tokens) == 1 for plan in encoding)


SOUND = Image(4, 6, 1, 7, (0,) * 3, (1,) * 3, bytes(72))
PROMPT = [1, 5, 5, 5, 9, 5, 5, 5, 2]


@pytest.mark.parametrize(
    ("images", "words"),
    [
        ([replace(SOUND, height=5)], "6 by 5 pixels, but each side must be a multiple of 2 up to"),
        ([replace(SOUND, height=80)], "120 tokens, but the limit is 40"),
        ([replace(SOUND, pixels=b"")], "72 bytes, but has 0"),
        ([replace(SOUND, std=(1, 0, 1))], "3 values from 0.01 to"),
        ([replace(SOUND, mean=())], "has mean .., but needs 3 values"),
        ([replace(SOUND, length=6)], "length 6, but its size calls for 7"),
        ([replace(SOUND, start=0)], "needs the image token 5 at 0 to 2"),
        ([replace(SOUND, start=2)], "must follow it"),
        ([SOUND, SOUND], r"images\[1\] starts at 1, but must start at 8"),
    ],
)
def test_a_faulty_image_is_refused(images, words):
    checker = RequestChecker(64, 100, image_rules=RULES._replace(has_breaks=True))
    assert checker.check(0, PROMPT, SamplingParams(), images=[SOUND]).images[0].digest
    with pytest.raises(InvalidRequest, match=words):
        checker.check(0, PROMPT, SamplingParams(), images=images)


def test_an_engine_with_no_tower_refuses_images():
    with pytest.raises(InvalidRequest, match="no vision tower"):
        RequestChecker(64, 100).check(0, PROMPT, SamplingParams(), images=[SOUND])
