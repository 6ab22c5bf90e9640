"""Adapters on the command line."""

import pytest

import pelton
from pelton_cli.main import main
from pelton_cli.options.parsing import UsageError, parse


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["path"], "not of the form NAME=PATH"),
        (["a="], "not of the form NAME=PATH"),
        (['{"a": 1}'], "not of the form NAME=PATH"),
        (["a=1,a=2"], "no name twice"),
        (["a=1", "a=2"], "'a' is given twice"),
    ],
)
def test_a_mistaken_adapter_is_named(values, message):
    with pytest.raises(UsageError, match=message):
        parse(["serve", *(f"--lora={value}" for value in values)])


def test_the_flag_takes_the_place_of_the_variable(monkeypatch):
    monkeypatch.setenv("PELTON_LORA", "a=runs/lr=1,x/last,b=2")
    assert parse(["serve"]).lora == {"a": "runs/lr=1,x/last", "b": "2"}
    assert parse(["serve", "--lora", "c=3"]).lora == {"c": "3"}


def test_an_adapter_cannot_have_the_models_name(capsys):
    assert main(["serve", "--served-name", "m", "--lora", "m=folder"]) == 1
    assert "the model's own name" in capsys.readouterr().err


@pytest.mark.slow
def test_an_adapter_as_the_model_chats_in_its_own_template(tiny_model, tmp_path):
    from tests.adapters import save_adapter  # imports torch

    own, other = (save_adapter(tmp_path / str(seed), tiny_model, seed) for seed in (0, 1))
    (own / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    options = {"lora": {"own": own, "other": other}, "workers": 1, "kv_cache_tokens": 1024}
    with pelton.launch(own, device="cpu", **options) as client:

        def reply(**choice):
            [result] = client.chat_many(["the"], max_tokens=8, temperature=0, **choice)
            [completion] = result.completions
            assert completion.end.usage.prompt_tokens <= len("the")
            return completion.token_ids

        assert reply() == reply(adapter="own") != reply(adapter="other")
