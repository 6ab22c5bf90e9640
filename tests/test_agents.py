"""Agent frameworks, at their defaults, finish a task with a tool on a real model."""

import asyncio
import json

import anthropic
import pytest
from pydantic import BaseModel

from pelton_engine.core.plan import PAGE_TOKENS
from tests.calls import fetch
from tests.dialects import BODIES, CHAT, MESSAGES, RESPONSES, next_turn, with_history
from tests.server import GRANITE, Server

pytestmark = pytest.mark.slow

TASK = "What is the temperature in Oslo? Answer in one short sentence."


@pytest.fixture(scope="module")
def server():
    """So small a model is reliable only when greedy."""
    flags = ["--served-name", "m", "--max-context", 4096, "--default-temperature", 0]
    with Server("--model", GRANITE, *flags).ready() as server:
        yield server


@pytest.fixture
def environment(server, monkeypatch):
    """All that the clients are told: where pelton is, and to call no one else."""
    for name, value in {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": "unused",
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": "unused",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def tool(environment):
    """Its result cannot be guessed, and it must have been asked about Oslo."""
    asked = []

    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        asked.append(city)
        return "37 degrees"

    yield get_temperature
    assert asked and "oslo" in asked[0].lower()


class Reading(BaseModel):
    degrees: int


def test_openai_agents(tool):
    agents = pytest.importorskip("agents")
    agent = agents.Agent(name="assistant", model="m", tools=[agents.function_tool(tool)])

    async def run_whole_and_streamed():
        assert "37" in (await agents.Runner.run(agent, TASK)).final_output
        run = agents.Runner.run_streamed(agent.clone(output_type=Reading), TASK)
        assert [event async for event in run.stream_events()]
        assert run.final_output == Reading(degrees=37)

    asyncio.run(run_whole_and_streamed())


def test_pydantic_ai(tool):
    agent = pytest.importorskip("pydantic_ai").Agent("openai:m", tools=[tool])
    assert "37" in asyncio.run(agent.run(TASK)).output


@pytest.mark.parametrize(
    "options", [{}, {"reasoning": {"effort": "low"}}], ids=["chat", "responses"]
)
def test_langchain(tool, options):
    model = pytest.importorskip("langchain_openai").ChatOpenAI(model="m", **options)
    agent = pytest.importorskip("langchain.agents").create_agent(model, [tool])
    assert "37" in agent.invoke({"messages": [("user", TASK)]})["messages"][-1].text


def test_litellm(tool):
    litellm = pytest.importorskip("litellm")
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    function = {"name": tool.__name__, "description": tool.__doc__, "parameters": parameters}
    request = {"model": "openai/m", "tools": [{"type": "function", "function": function}]}
    messages = [{"role": "user", "content": TASK}]
    said = litellm.completion(messages=messages, **request).choices[0].message
    [call] = said.tool_calls
    result = tool(**json.loads(call.function.arguments))
    messages += [said, {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert "37" in litellm.completion(messages=messages, **request).choices[0].message.content


def test_anthropic(tool):
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="m",
        max_tokens=100,
        tools=[anthropic.beta_tool(tool)],
        messages=[{"role": "user", "content": TASK}],
    )
    assert "37" in runner.until_done().content[0].text


@pytest.fixture(scope="module")
def random_server(tiny_folder):
    """Thirty turns of a real model would take minutes."""
    with Server("--model", tiny_folder, "--device", "cpu").ready() as server:
        yield server


@pytest.mark.parametrize(
    ("path", "forced"),
    [
        (CHAT, {"type": "function", "function": {"name": "weather"}}),
        (RESPONSES, {"type": "function", "name": "weather"}),
        (MESSAGES, {"type": "tool", "name": "weather"}),
    ],
    ids=["chat", "responses", "messages"],
)
def test_every_turn_of_a_tool_loop_finds_the_last_prompt_in_the_cache(random_server, path, forced):
    history, last = [{"role": "user", "content": "Is it warm?"}], 0
    for _ in range(10):
        body = BODIES[path] | with_history(path, history) | {"tool_choice": forced}
        reply = fetch(random_server, path, body | {"cache_salt": path, "max_tokens": 100}).json
        history += next_turn(path, reply)
        match reply["usage"]:
            case {"input_tokens": new, "cache_read_input_tokens": cached}:
                total = new + cached
            case {"input_tokens": total, "input_tokens_details": {"cached_tokens": cached}} | {
                "prompt_tokens": total,
                "prompt_tokens_details": {"cached_tokens": cached},
            }:
                pass
        assert last - PAGE_TOKENS < cached < total and total > last
        last = total
