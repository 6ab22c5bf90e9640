"""Structured output, judged by jsonschema and re."""

import json
import os
import re
import shutil
from collections import Counter
from unittest.mock import patch

import jsonschema
import psutil
import pytest
from tokenizers import Tokenizer

from pelton_engine.core.checker import MAX_CONSTRAINT_LENGTH
from pelton_engine.engine import FinishReason, InvalidRequest, SamplingParams
from pelton_engine.grammar import client
from tests.checkpoints import END_ID
from tests.engine.reference import greedy, make_engine
from tests.server import is_gone, wait_for

WORKERS = 3
WORD = {"type": "string", "maxLength": 6}
COUNT = {"type": "integer", "minimum": -5, "maximum": 300}


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SCHEMAS = [
    record(ok={"type": "boolean"}),
    record(name=WORD, age=COUNT),
    record(inner=record(colour={"enum": ["red", "grün", "青", None]})),
    {"type": "array", "items": COUNT, "minItems": 2, "maxItems": 4},
    {"anyOf": [WORD, COUNT, {"type": "null"}]},
    {"$defs": {"word": WORD}, **record(a={"$ref": "#/$defs/word"}, b={"const": 1.5})},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
]


@pytest.fixture(scope="module", autouse=True)
def several_lanes():
    with patch.object(client, "worker_count", lambda cores: WORKERS):
        yield


@pytest.fixture(scope="module")
def engine(tiny_model, device):
    return make_engine(tiny_model, device, overlaps=True)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


def texts(engine, tokenizer, params):
    completions = engine.generate([[3]] * len(params), params)
    assert {completion.end.reason for completion in completions} == {FinishReason.STOP}
    assert {completion.token_ids[-1] for completion in completions} == {END_ID}
    return [tokenizer.decode(completion.token_ids) for completion in completions]


def nested(depth):
    return '{"items":' * (depth - 1) + "{}" + "}" * (depth - 1)


@pytest.mark.parametrize("count", [24, pytest.param(200, marks=pytest.mark.slow)])
def test_generations_under_varied_schemas_all_validate(engine, tokenizer, count):
    schemas = [SCHEMAS[index % len(SCHEMAS)] for index in range(count)]
    params = [SamplingParams(seed=i, json_schema=json.dumps(schemas[i])) for i in range(count)]
    results = texts(engine, tokenizer, params)
    for schema, text in zip(schemas, results, strict=True):
        jsonschema.validate(json.loads(text), schema)
    assert len(set(results)) > count // 2


def test_regexes_and_lark_grammars_are_followed(engine, tokenizer):
    pattern = r"(cat|dog)s? [0-9]{2,4}é"
    lark = 'start: "(" start ")" | %json {"type": "boolean"}'
    for text in texts(engine, tokenizer, [SamplingParams(seed=i, regex=pattern) for i in range(6)]):
        assert re.fullmatch(pattern, text)
    params = [SamplingParams(seed=i, lark_grammar=lark) for i in range(6)]
    for text in texts(engine, tokenizer, params):
        depth = text.count("(")
        assert text in ("(" * depth + word + ")" * depth for word in ("true", "false"))


@pytest.mark.parametrize("kind", ["json_schema", "lark_grammar", "regex"])
def test_a_digit_in_a_pattern_is_from_0_to_9(engine, tokenizer, kind):
    schema = json.dumps({"type": "string", "pattern": r"^\d{4}$"})
    text = {"json_schema": schema, "lark_grammar": f"start: %json {schema}", "regex": r'"\d{4}"'}
    params = [SamplingParams(seed=seed, **{kind: text[kind]}) for seed in range(8)]
    assert all(re.fullmatch('"[0-9]{4}"', each) for each in texts(engine, tokenizer, params))


def test_a_grammar_that_is_used_again_starts_afresh(engine, tokenizer):
    params = [SamplingParams(seed=seed, json_schema=json.dumps(SCHEMAS[1])) for seed in range(4)]
    first = texts(engine, tokenizer, params)
    engine.generate([[3]] * 4, greedy(5, json_schema=params[0].json_schema))  # cut off midway
    assert texts(engine, tokenizer, params[::-1]) == first[::-1]


def test_a_model_that_favours_whitespace_still_finishes(engine, tokenizer):
    bias = {tokenizer.encode(space).ids[-1]: 50 for space in " \n"}
    params = SamplingParams(max_tokens=128, logit_bias=bias, json_schema=json.dumps(SCHEMAS[0]))
    jsonschema.validate(json.loads(texts(engine, tokenizer, [params])[0]), SCHEMAS[0])


def test_min_tokens_holds_back_the_end_unless_the_grammar_is_complete(engine, tokenizer):
    eager = {"min_tokens": 6, "logit_bias": {END_ID: 100}}
    params = [SamplingParams(regex=pattern, **eager) for pattern in ("#+", "##")]
    assert texts(engine, tokenizer, params) == ["######", "##"]


def test_with_ignore_eos_a_complete_grammar_is_followed_by_end_tokens(engine, tokenizer):
    [completion] = engine.generate([[3]], greedy(4, regex="#"))
    assert completion.token_ids == [tokenizer.token_to_id("#"), END_ID, END_ID, END_ID]


@pytest.mark.parametrize(
    ("kind", "text", "words"),
    [
        ("json_schema", '{"type":"colour"}', "colour"),
        ("json_schema", '{"$ref":"#/nope"}', "nope"),
        ("json_schema", '{"$ref":"other.json"}', "other.json"),
        ("json_schema", '{"type":"string","pattern":"(["}', "unclosed"),
        ("json_schema", '{"type":"array","uniqueItems":true}', "uniqueItems"),
        ("json_schema", "false", "JSON object"),
        ("json_schema", '{"type":"integer","minimum":3,"maximum":2}', "Unsatisfiable"),
        ("json_schema", "", "not valid JSON"),
        pytest.param("json_schema", nested(101), "limit of 100", id="deep"),
        pytest.param("json_schema", nested(50_000), "limit of 100", id="deeper"),
        pytest.param("regex", "a" * (MAX_CONSTRAINT_LENGTH + 1), "limit is 1048576", id="long"),
        ("regex", "(a", "unclosed"),
        ("lark_grammar", "start: missing", "missing"),
        ("lark_grammar", "start: start", "no token"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_refused_with_the_reason(engine, kind, text, words):
    with pytest.raises(InvalidRequest, match=f"^{kind} .*{words}"):
        engine.generate([[3]], SamplingParams(**{kind: text}))


def test_a_schema_at_the_nesting_limit_is_accepted(engine):
    assert engine.generate([[3]], greedy(1, json_schema=nested(100)))[0].token_ids


def ends_and_tokens(steps):
    ends, tokens = {}, {}
    for outputs in steps:
        for output in outputs:
            tokens.setdefault(output.request_id, []).extend(output.token_ids)
            if output.end:
                ends[output.request_id] = output.end
    return ends, tokens


def test_a_grammar_that_fails_early_or_late_ends_alone(engine):
    dead_end = 'start: "#" loop\nloop: loop'
    params = [greedy(30), greedy(30, regex="("), greedy(30, lark_grammar=dead_end)]
    ends, tokens = ends_and_tokens(engine.stream([[3]] * 3, params))
    assert ends[1].reason == ends[2].reason == FinishReason.REFUSED
    assert "no token can continue it" in ends[2].error
    assert tokens[0] == engine.generate([[3]], greedy(30))[0].token_ids


def test_a_large_schema_is_accepted(engine, tokenizer):
    choices = [f"choice number {index}" for index in range(2000)]
    [text] = texts(engine, tokenizer, [SamplingParams(json_schema=json.dumps({"enum": choices}))])
    assert json.loads(text) in choices


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a", "A"])
def test_the_longest_chain_of_rules_is_refused_and_other_grammars_go_on(engine, name):
    count = MAX_CONSTRAINT_LENGTH // 18
    rules = "".join(f'{name}{i}:{name}{i + 1}"x"\n' for i in range(count))
    chain = f'start:{name}0\n{rules}{name}{count}:"x"'
    params = [greedy(200, regex="[a-z]{9000}"), greedy(2, lark_grammar=chain)]
    ends, _ = ends_and_tokens(engine.stream([[3]] * 2, params))
    assert ends[0].reason == FinishReason.LENGTH
    assert ends[1].reason == FinishReason.REFUSED and "too complex" in ends[1].error


def engine_and_workers(folder, device, **options):
    before = set(psutil.Process().children(recursive=True))
    engine = make_engine(folder, device, **options)
    engine.generate([[3]], greedy(1))
    assert set(psutil.Process().children()) <= before, "they start only when they are needed"
    engine.generate([[3]] * WORKERS, greedy(1, regex="a"))
    started = set(psutil.Process().children(recursive=True)) - before
    workers = [each for each in started if "pelton_engine.grammar.process" in each.cmdline()]
    assert len(workers) == WORKERS
    return engine, sorted(workers, key=lambda worker: worker.ppid() != os.getpid())


def until(steps, is_awaited):
    """The steps up to the first with such an output, as lists."""
    taken = []
    while not (taken and any(map(is_awaited, taken[-1]))):
        taken.append(list(next(steps)))
    return taken


@pytest.mark.parametrize("overlaps", [False, True])
def test_masks_that_stall_hold_up_no_other_request_and_change_no_token(
    tiny_model, device, overlaps
):
    engine, workers = engine_and_workers(tiny_model, device, overlaps=overlaps)
    steered = {"temperature": 1, "frequency_penalty": 0.5, "logprobs": 2}
    params = [greedy(900), greedy(200, regex="[a-z ]{9000}", **steered)]
    expected = engine.generate([[3]] * 2, params)
    steps = engine.stream([[3]] * 2, params)
    before = until(steps, lambda output: output.request_id == 1)
    workers[0].suspend()
    try:
        stalled = until(steps, lambda output: output.end)
    finally:
        workers[0].resume()
    assert list(ends_and_tokens(stalled)[0]) == [0]
    everything = [*before, *stalled, *map(list, steps)]
    assert ends_and_tokens(everything)[1] == dict(enumerate(c.token_ids for c in expected))
    assert [e for step in everything for o in step for e in o.logprobs] == expected[1].logprobs


def test_preempted_requests_keep_their_own_masks_in_whichever_slot_they_get(tiny_model, device):
    patterns = ["[a-f]{9000}", "[0-9]{9000}", "[g-z]{9000}", "[A-Z]{9000}"] * 3
    params = [greedy(40, regex=each, temperature=1, seed=i) for i, each in enumerate(patterns)]
    engine = make_engine(tiny_model, device, overlaps=True, kv_cache_tokens=96, max_running=4)
    alone = [engine.generate([[3]], each)[0].token_ids for each in params]
    assert [c.token_ids for c in engine.generate([[3]] * len(params), params)] == alone
    assert engine.preemptions > 0


@pytest.mark.parametrize(("fault", "worker"), [("kill", 0), ("kill", 1), ("suspend", 2)])
def test_losing_a_grammar_process_fails_only_constrained_requests_and_only_once(
    tiny_model, device, fault, worker
):
    engine, workers = engine_and_workers(tiny_model, device)
    params = [greedy(100), *[greedy(2000, regex="[a-z ]+")] * WORKERS]
    steps = engine.stream([[3]] * len(params), params)
    before = until(steps, lambda output: output.request_id == WORKERS)
    with patch.object(client, "MASK_TIMEOUT", 0.2):
        getattr(workers[worker], fault)()
        ends, _ = ends_and_tokens([*before, *steps])
    assert ends.pop(0).reason == FinishReason.LENGTH
    failed = [end for end in ends.values() if end.reason != FinishReason.LENGTH]
    assert failed and all(e.reason == FinishReason.ERROR and e.transient for e in failed)
    assert "grammar process" in failed[0].error
    wait_for(lambda: all(map(is_gone, workers)))
    assert engine.generate([[3]], greedy(3, regex="a+"))[0].end.reason == FinishReason.LENGTH


def test_a_vocabulary_with_padding_left_on_works_and_a_missing_one_is_named(
    tiny_model, tokenizer, tmp_path
):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    padded = Tokenizer.from_str(tokenizer.to_str())
    padded.enable_padding(length=64, direction="left")
    padded.enable_truncation(2)
    padded.save(str(folder / "tokenizer.json"))
    params = [SamplingParams(regex="the quick brown fox")]
    assert texts(make_engine(folder), tokenizer, params) == ["the quick brown fox"]
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InvalidRequest, match=r"tokenizer\.json is missing"):
        make_engine(folder).generate([[3]], params)


@pytest.mark.parametrize("has_vocabulary", [True, False])
def test_more_grammars_than_the_pipes_hold_are_each_answered(tiny_model, tmp_path, has_vocabulary):
    engine = make_engine(folder := shutil.copytree(tiny_model, tmp_path / "model"))
    if not has_vocabulary:
        (folder / "tokenizer.json").unlink()
    ends, _ = ends_and_tokens(engine.stream([[3]] * 3000, greedy(1, regex="(")))
    assert Counter(end.reason for end in ends.values()) == {FinishReason.REFUSED: 3000}
