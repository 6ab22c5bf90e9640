"""What evaluators and trainers read from a completion: offsets, IDs, and unabridged text."""

import openai
import pytest
from tokenizers import processors

from pelton_tokenizer.text.vocabulary import Vocabulary
from tests.calls import chat, complete, fetch, joined
from tests.vocabularies import (
    END_ID,
    START_ID,
    byte_level_tokenizer,
    save_vocabulary,
    word_mark_tokenizer,
)


@pytest.fixture
def server(scripted_server):
    return scripted_server


def offsets_and_text(choices):
    offsets = [offset for choice in choices for offset in choice["logprobs"]["text_offset"]]
    return offsets, "".join(choice["text"] for choice in choices)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_each_offset_is_where_its_tokens_text_starts(server, spell, as_ids, stream):
    said = [*spell("é", "<s>"), spell("€")[0], *spell(" go", "</s>")]
    script = server.engine.script(said, step_seconds=0.002)
    prompt = spell("<s>one</s>é two") if as_ids else "one</s>é two"
    reply = complete(server, prompt, cache_salt=script.salt, echo=True, logprobs=0, stream=stream)
    replies = reply.events if stream else [reply.json]
    offsets, text = offsets_and_text([reply["choices"][0] for reply in replies])
    output, control = "é\ufffd go", "" if as_ids else "</s>"
    assert text == f"one{control}é two{output}"
    rests = [text, text, f"{control}é two{output}", *[f"é two{output}"] * 2, f" two{output}"]
    rests += [output, output, output[1:], output[1:], " go", ""]
    assert [text[offset:] for offset in offsets] == rests


def trimming_tokenizer():
    tokenizer = byte_level_tokenizer()
    trim = processors.ByteLevel(trim_offsets=True)
    tokenizer.post_processor = processors.Sequence([trim, tokenizer.post_processor])
    return tokenizer


@pytest.mark.parametrize(
    ("new_tokenizer", "rests"),
    [
        (trimming_tokenizer, ["one two</s>one", " two</s>one", "</s>one", "one"]),
        (word_mark_tokenizer, ["one two</s>one", " two</s>one", "</s>one", "one"]),
        (
            lambda: word_mark_tokenizer(True),
            ["one two</s>one", " two</s>one", "</s>one", "one", "ne", "e"],
        ),
    ],
)
def test_word_marks_move_no_offset(tmp_path, new_tokenizer, rests):
    vocabulary, text = Vocabulary(save_vocabulary(tmp_path, new_tokenizer())), rests[0]
    assert [text[offset:] for offset in vocabulary.offsets(text, add_start=True)] == [text, *rests]


def test_a_prompt_is_scored_once_for_all_its_completions(server, scripted_client):
    script = server.engine.script([70, END_ID])
    prompts = [[67, 68, 69], [71, 72]]
    body = {"cache_salt": script.salt, "echo": True, "logprobs": 1}
    alone = [complete(server, prompt, **body).json["choices"][0]["logprobs"] for prompt in prompts]
    script.starts.clear()
    choices = complete(server, prompts, n=3, **body).json["choices"]
    assert [choice["logprobs"] for choice in choices] == [alone[0]] * 3 + [alone[1]] * 3
    assert [s.params.HasField("prompt_logprobs") for s in script.starts] == [True, False, False] * 2
    assert len({start.call_id for start in script.starts}) == 1 and script.starts[0].call_id

    pieces = list(
        scripted_client.generate([7, 8, 9], n=3, prompt_logprobs=0, cache_salt=script.salt)
    )
    for index in range(3):
        first = next(piece for piece in pieces if piece.index == index)
        assert [position.token_id for position in first.prompt_logprobs] == [8, 9]
    assert script.starts[-1].call_id != script.starts[0].call_id


def test_the_sdks_stream_helper_gathers_what_an_unstreamed_reply_holds(server, spell):
    script = server.engine.script(spell("one two", "</s>"), step_seconds=0.001)
    body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "n": 2}
    body |= {"logprobs": True, "extra_body": {"cache_salt": script.salt}}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        whole = client.chat.completions.create(**body)
        with client.chat.completions.stream(**body) as stream:
            gathered = stream.get_final_completion()
    assert [c.logprobs.content for c in gathered.choices] == [
        c.logprobs.content for c in whole.choices
    ]


@pytest.mark.parametrize("call", [chat, complete])
@pytest.mark.parametrize("stream", [False, True])
def test_token_ids_come_back_on_request(server, spell, call, stream):
    script = server.engine.script(spell("🌵<s>go", "</s>"), step_seconds=0.002)
    reply = call(server, cache_salt=script.salt, stream=stream, return_token_ids=True)
    replies = reply.events if stream else [reply.json]
    assert [id for r in replies for id in r["choices"][0]["token_ids"]] == script.tokens
    holder = replies[0] if call is chat else replies[0]["choices"][0]
    assert holder["prompt_token_ids"] == script.starts[0].prompt_ids


def test_tokens_may_be_named_by_their_ids(server):
    body = {"cache_salt": server.engine.script([70, END_ID]).salt, "logprobs": 2}
    [choice] = complete(server, return_tokens_as_token_ids=True, **body).json["choices"]
    assert choice["logprobs"]["tokens"] == ["token_id:70", "token_id:2"]
    assert list(choice["logprobs"]["top_logprobs"][0]) == ["token_id:70", "token_id:71"]


@pytest.mark.parametrize(
    ("stop", "keep_stop", "keep_special", "text"),
    [
        (None, False, False, "go; hi"),
        (None, False, True, "go<s>; hi"),
        (None, True, True, "go<s>; hi</s>"),
        (";", True, False, "go;"),
    ],
)
def test_stops_and_control_tokens_are_kept_on_request(
    server, scripted_client, spell, stop, keep_stop, keep_special, text
):
    body = {"cache_salt": server.engine.script(spell("go<s>; hi</s>")).salt, "stop": stop}
    over_http = {"include_stop_str_in_output": keep_stop, "skip_special_tokens": not keep_special}
    assert complete(server, **body, **over_http).json["choices"][0]["text"] == text
    over_grpc = {"keep_stop": keep_stop, "keep_special_tokens": keep_special}
    assert joined(scripted_client.generate("hi", **body, **over_grpc)).text == text
    body = {"tokens": spell("go<s>"), "skip_special_tokens": not keep_special}
    assert fetch(server, "/detokenize", body).json["prompt"] == "go" + "<s>" * keep_special


def test_other_servers_words_for_off_and_no_limit_are_understood(server, spell):
    script = server.engine.script([END_ID])
    body = {"logprobs": False, "max_tokens": -1, "add_special_tokens": False}
    [choice] = complete(server, "<s>hi", cache_salt=script.salt, **body).json["choices"]
    [start] = script.starts
    assert choice["logprobs"] is None and start.prompt_ids == [START_ID, *spell("hi")]
    assert [field.name for field, _ in start.params.ListFields()] == ["seed"]


@pytest.mark.parametrize("allowed", [[70], [300, 72, 70, 71, 70], [70, END_ID]])
def test_only_allowed_tokens_are_sampled_and_with_their_own_odds(tiny_server, allowed):
    body = {"max_tokens": 24, "n": 4, "seed": 0, "return_token_ids": True, "min_tokens": 2}
    # Any other token is then e^100 times less likely, and the odds among these are as they were.
    biased = complete(tiny_server, logit_bias=dict.fromkeys(allowed, 100), **body).json["choices"]
    choices = complete(tiny_server, allowed_token_ids=allowed, **body).json["choices"]
    assert choices == biased
    assert {id for choice in choices for id in choice["token_ids"]} == set(allowed)


def test_allowed_tokens_that_cannot_be_honoured_are_refused_by_name(server):
    for body in ({"allowed_token_ids": []}, {"allowed_token_ids": [512]}, {"guided_regex": "a"}):
        reply = chat(server, **{"allowed_token_ids": [5]} | body)
        assert reply.refusal.startswith("allowed_token_ids")


def test_completions_that_share_a_scoring_equal_those_that_have_their_own(tiny_server):
    with tiny_server.client() as client:
        pieces = client.generate("hi", n=3, seed=5, max_tokens=1)
        seeds = [piece.end.seed for piece in sorted(pieces, key=lambda piece: piece.index)]
    for max_tokens in (0, 3):
        body = {"prompt": [*range(60, 100)], "echo": True, "logprobs": 2, "max_tokens": max_tokens}
        together = complete(tiny_server, n=3, seed=5, **body).json["choices"]
        alone = [complete(tiny_server, seed=seed, **body).json["choices"][0] for seed in seeds]
        assert [choice | {"index": 0} for choice in together] == alone


def test_named_tokens_are_the_alternatives_over_http_and_grpc(tiny_server):
    body = {"max_tokens": 2, "seed": 1, "temperature": 0.5, "logprob_token_ids": [300, 7]}
    body |= {"logprobs_after_temperature": True}
    with tiny_server.client() as client:
        raw = joined(client.chat("hi", logprobs=0, **body | {"logprobs_after_temperature": False}))
        tempered = joined(client.chat("hi", logprobs=0, **body))
    for before, after in zip(raw.logprobs, tempered.logprobs, strict=True):
        assert after.top_token_ids == [300, 7]
        gaps = [each.top_logprobs[0] - each.top_logprobs[1] for each in (before, after)]
        assert gaps[1] == pytest.approx(2 * gaps[0], abs=1e-4)
    [choice] = chat(tiny_server, logprobs=True, **body).json["choices"]
    assert [
        [each["logprob"] for each in position["top_logprobs"]]
        for position in choice["logprobs"]["content"]
    ] == [position.top_logprobs for position in tempered.logprobs]
    assert chat(tiny_server, **body).refusal == "logprob_token_ids needs logprobs to be set"
    outside = complete(tiny_server, logprobs=0, logprob_token_ids=[512])
    assert "outside the vocabulary" in outside.refusal
