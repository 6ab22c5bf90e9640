"""Other people's clients against a real server. All but `openai` come with the `compat` extra."""

import json
import subprocess
import sys
from typing import Literal

import openai
import pydantic
import pytest

from tests.server import SMOLLM, TIMEOUT, Server
from tests.vocabularies import WEATHER

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# Steers a random model to end as soon as its grammar allows.
BRIEF = {"logit_bias": {2: 20}, "seed": 1}


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    warm: bool


class Trip(pydantic.BaseModel):
    start: Place
    days: Literal[1, 2, 3]


def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def test_openai_chats_and_streams(smollm_server):
    client = sdk(smollm_server)
    [model] = client.models.list()
    request = {"model": model.id, "messages": QUESTION, "temperature": 0, "max_tokens": 12}
    whole = client.chat.completions.create(**request)
    assert "Paris" in whole.choices[0].message.content and whole._request_id
    with client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])
    assert text == whole.choices[0].message.content
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    counted = client.completions.create(model=SMOLLM, prompt="1, 2, 3,", temperature=0, stop="6")
    assert counted.choices[0].text == " 4, 5, "


def test_openai_parses_structured_output_and_calls_tools(tiny_server):
    completions, request = sdk(tiny_server).chat.completions, {"model": "m", **BRIEF}
    parsed = completions.parse(messages=QUESTION, response_format=Trip, **request)
    assert isinstance(parsed.choices[0].message.parsed, Trip)

    request["tools"] = [openai.pydantic_function_tool(Trip)]
    said = (
        completions.parse(messages=QUESTION, tool_choice="required", **request).choices[0].message
    )
    with completions.stream(messages=QUESTION, tool_choice="required", **request) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    [call] = said.tool_calls
    assert isinstance(call.function.parsed_arguments, Trip)
    assert streamed.function.parsed_arguments == call.function.parsed_arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "booked"}
    assert completions.create(messages=[*QUESTION, said, result], max_tokens=2, **request).choices


def test_openai_raises_its_own_errors(tiny_server):
    create = sdk(tiny_server).chat.completions.create
    with pytest.raises(openai.NotFoundError, match="only 'm'"):
        create(model="other", messages=QUESTION)
    with pytest.raises(openai.BadRequestError, match="top_p"):
        create(model="m", messages=QUESTION, top_p=2, stream=True)
    with pytest.raises(openai.BadRequestError) as caught:
        create(model="m", messages=QUESTION, modalities=["audio"])
    assert caught.value.param == "modalities"


def test_langchain_chats_calls_tools_and_gets_structure(smollm_server, tiny_server):
    langchain = pytest.importorskip("langchain_openai")
    from langchain_core.messages import ToolMessage

    def connect(server, **options):
        return langchain.ChatOpenAI(base_url=f"{server.url}/v1", api_key="unused", **options)

    real = connect(smollm_server, model=SMOLLM, temperature=0, max_tokens=12)
    answer = real.invoke(QUESTION).content
    assert "Paris" in answer and "".join(c.content for c in real.stream(QUESTION)) == answer

    tiny = connect(tiny_server, model="m", **BRIEF)
    for method in ("json_schema", "function_calling"):
        assert isinstance(tiny.with_structured_output(Trip, method=method).invoke("hi"), Trip)
    said = tiny.bind_tools([WEATHER], tool_choice="any", parallel_tool_calls=False).invoke("hi")
    [call] = said.tool_calls
    assert call["name"] == "weather" and Place(**call["args"])
    result = ToolMessage("sunny", tool_call_id=call["id"])
    assert tiny.bind_tools([WEATHER]).invoke([*QUESTION, said, result]).usage_metadata


def test_guidellm_completes_a_run(tiny_server, tiny_folder, tmp_path):
    pytest.importorskip("guidellm")
    options = {
        "--backend": f"kind=openai_http,target={tiny_server.url}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=8",
        "--tokenizer": f"kind=huggingface_auto,model={tiny_folder}",
        "--data": "kind=synthetic_text,prompt_tokens=40,output_tokens=12",
        "--output": f"kind=json,path={tmp_path / 'run.json'}",
    }
    command = [sys.executable, "-m", "guidellm", "run", *map("=".join, options.items())]
    result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=2 * TIMEOUT
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    [benchmark] = json.loads((tmp_path / "run.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"]
    assert [request["output_tokens"] for request in requests["successful"]] == [12] * 8


def test_lm_eval_scores_as_with_its_own_transformers_back_end(tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    import datasets

    rows = [
        ("The capital of France is", ["Paris", "Rome", "a large blue whale"], 0),
        ("Water freezes at zero degrees", ["of freedom", "Celsius", "🌵"], 1),
        ("Two plus two equals", ["seven", "nothing at all", "four"], 2),
        ("The opposite of hot is", ["cold", "hotter", "日本語"], 0),
    ]
    documents = [dict(zip(("text", "choices", "answer"), row, strict=True)) for row in rows]
    task = {
        "task": "small",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(documents)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }

    def scores(back_end, **model_args):
        results = lm_eval.simple_evaluate(
            back_end, model_args, tasks=[dict(task)], batch_size=4, bootstrap_iters=0, device="cpu"
        )
        samples = sorted(results["samples"]["small"], key=lambda sample: sample["doc_id"])
        return zip(*(pair for sample in samples for pair in sample["filtered_resps"]), strict=True)

    with Server("--dtype", "float32", "--device", "cpu").ready() as server:
        ours, greedy = scores(
            "local-completions", model=SMOLLM, base_url=f"{server.url}/v1/completions"
        )
    theirs, their_greedy = scores("hf", pretrained=SMOLLM, dtype="float32")
    assert len(ours) == 12 and ours == pytest.approx(theirs, abs=1e-3)
    assert greedy == their_greedy and any(greedy)
