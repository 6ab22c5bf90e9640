"""What a restart makes of a journal, on a real model."""

import json
import shutil
from pathlib import Path

import grpc
import pytest

from pelton.v1 import engine_pb2 as pb
from tests.engine.control.formula_model import save_adapter, save_run
from tests.engine.service import Service, start
from tests.server import TIMEOUT

pytestmark = pytest.mark.slow

# Written by 2bee307 with /srv/run as its root, and what that engine then answered.
RELEASED_JOURNAL = Path(__file__).with_name("journal-2bee307.json")
RELEASED_TOKENS = {"": [19, 19, 19, 19, 19, 19], "poet": [52, 5, 37, 5, 5, 5]}


def answer(service, adapter):
    command = start(1, [3, 4, 9], max_tokens=6, temperature=0, ignore_eos=True)
    command.start.adapter = adapter
    return list(service.call(command).finish()[1].token_ids)


def test_a_journal_of_the_first_release_opens_whole(tmp_path):
    engine, journal = save_run(tmp_path), tmp_path / "journal"
    journal.write_text(RELEASED_JOURNAL.read_text().replace("/srv/run", str(tmp_path)))
    with Service(engine, weights_root=str(tmp_path), weights_journal=str(journal)) as service:
        info = service.ready().info()
        assert (info.weights_version, info.paused, info.not_restored) == (7, True, [])
        assert [adapter.name for adapter in info.adapters] == ["poet"]
        service.stub.Resume(pb.ResumeRequest(), timeout=TIMEOUT)
        assert {name: answer(service, name) for name in RELEASED_TOKENS} == RELEASED_TOKENS


def test_a_first_adapter_that_was_replaced_is_not_needed_again(tmp_path):
    engine = save_run(tmp_path) | {"lora": {"a": str(tmp_path / "old")}, "max_loras": None}
    for salt, name in enumerate(("old", "new")):
        save_adapter(tmp_path / name, salt, rank=32)  # more than an engine has room for by default
    options = {"weights_root": str(tmp_path), "weights_journal": str(tmp_path / "journal")}
    with Service(engine, **options).ready() as service:
        old = answer(service, "a")
        request = pb.LoadAdapterRequest(name="a", folder="new", replace=True)
        service.stub.LoadAdapter(request, timeout=TIMEOUT)
        new = answer(service, "a")
    shutil.rmtree(tmp_path / "old")
    with Service(engine, **options).ready() as service:
        assert answer(service, "a") == new != old


def test_no_number_in_an_adapters_config_ends_the_engine(tmp_path):
    with Service(save_run(tmp_path), weights_root=str(tmp_path)).ready() as service:
        for number in (10**400, -(10**400), 1e308, float("nan")):
            for key in ("lora_alpha", "r", "alpha_pattern", "rank_pattern"):
                value = {"v_proj": number} if key.endswith("pattern") else number
                config = json.dumps({"r": 4, "lora_alpha": 8, key: value})
                (tmp_path / "poet" / "adapter_config.json").write_text(config)
                with pytest.raises(grpc.RpcError) as refusal:
                    service.stub.LoadAdapter(pb.LoadAdapterRequest(name="a", folder="poet"))
                assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
                assert "poet/adapter_" in refusal.value.details()
        assert len(answer(service, "first")) == 6
