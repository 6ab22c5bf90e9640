"""On Arm, a mask and its stamp keep their order only if a fence stands between them."""

from pelton_engine.grammar.bitmasks import Bitmasks, Stamp


def test_a_mask_is_written_before_the_fence_and_its_stamp_after(monkeypatch):
    bitmasks, seen = Bitmasks(1, 32), []
    monkeypatch.setattr(
        "pelton_engine.grammar.bitmasks.fence",
        lambda: seen.append((bitmasks.masks[0, 0], bitmasks.stamp(0))),
    )
    bitmasks.post(0, Stamp(1, 2), b"\x05")
    assert seen == [(5, (0, 0))] and bitmasks.stamp(0) == (1, 2)
