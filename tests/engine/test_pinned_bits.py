"""The other tests of bits compare a build with itself. These compare it with the builds before."""

import json
import platform

import pytest

from tests.engine.pinned_bits import PINS, take_digests


def assert_as_pinned(device):
    pins = json.loads(PINS.read_text())
    changed = [
        f"{name}: {case}"
        for name, digests in take_digests(device).items()
        for case in sorted(digests.keys() | pins[name].keys())
        if digests.get(case) != pins[name].get(case)
    ]
    assert not changed, "if these were meant to change, run `make pin-bits`"


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86's bits are pinned")
def test_the_cpu_has_the_pinned_bits():
    assert_as_pinned("cpu")


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_hopper_has_the_pinned_bits():
    assert_as_pinned("cuda")
