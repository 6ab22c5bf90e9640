import pytest

from tests import chaos, costly_inputs
from tests.engine.drafters.rows import DFLASH, DRAFTERS, save_drafter, save_pair


def with_tiers(folder):
    """Both are small, so that they evict too."""
    return ["--kv-host-gb", "0.004", "--kv-disk", str(folder / "kv"), "--kv-disk-gb", "0.03"]


@pytest.mark.slow
@pytest.mark.alone
def test_every_request_ends_once_and_right_through_a_storm(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    config = DRAFTERS["dflash"].config | {"dflash_config": DFLASH | {"target_layer_ids": [0]}}
    drafter = save_drafter(tmp_path / "drafter", tiny_folder, config)
    flags = ["--model", str(tiny_folder), "--requests", "1200", "--cases", "60", "--kills", "3"]
    flags += ["--speculate", str(drafter), "--draft-tokens", "2"]
    report = chaos.main([*flags, *with_tiers(tmp_path), "--device", "cpu"])
    assert {"OK", "CANCELLED", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED"} <= report["outcomes"].keys()
    assert len(report["versions_in_replies"]) > 3
    assert report["health_request_health"].keys() >= {"200 200 200", "503 503 503"}
    assert report["resumed"] and report["preemptions_in_last_engine"]
    assert all(report["hit_tokens_in_last_engine"][tier] for tier in ("device", "host", "disk"))


@pytest.mark.slow
@pytest.mark.alone
def test_a_hybrid_leaks_no_state_through_a_storm(tmp_path, monkeypatch):
    """The storm ends by waiting for no page to be in use, and states count as pages."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    flags = ["--model", str(save_pair(tmp_path, "mtp")[0]), "--requests", "400", "--cases", "30"]
    flags += ["--concurrency", "10", "--kills", "0", "--changes", "0", "--draft-tokens", "3"]
    report = chaos.main([*flags, *with_tiers(tmp_path), "--device", "cpu"])
    assert {"OK", "CANCELLED"} <= report["outcomes"].keys()


@pytest.mark.slow
@pytest.mark.alone
def test_each_costly_input_gets_its_answer_and_leaves_no_memory_behind():
    rows = chaos.main(["--inputs", "--scale", "0.1", "--device", "cpu"])
    assert rows.keys() == costly_inputs.INPUTS.keys()
    for name, row in rows.items():
        before, after = row["mib_before_after"]
        assert after < 1.1 * before, name
