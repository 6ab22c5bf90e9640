"""One chat with a tool, in each HTTP dialect."""

from tests.vocabularies import WEATHER

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
USER = {"role": "user", "content": "hi"}
ANTHROPIC_WEATHER = {"name": "weather", "input_schema": WEATHER["parameters"]}
BODIES = {
    CHAT: {"messages": [USER], "tools": [{"type": "function", "function": WEATHER}]},
    RESPONSES: {"input": [USER], "tools": [{"type": "function", **WEATHER}]},
    MESSAGES: {"messages": [USER], "tools": [ANTHROPIC_WEATHER], "max_tokens": 999},
}


def with_history(path, history):
    return {"input" if path == RESPONSES else "messages": history}


def next_turn(path, reply):
    """What an agent adds to its history."""
    if path == CHAT:
        message = reply["choices"][0]["message"]
        ids = [each["id"] for each in message["tool_calls"]]
        return [message, *({"role": "tool", "tool_call_id": id, "content": "2"} for id in ids)]
    if path == RESPONSES:
        ids = [item["call_id"] for item in reply["output"] if "call_id" in item]
        results = [{"type": "function_call_output", "call_id": id, "output": "2"} for id in ids]
        return reply["output"] + results
    ids = [block["id"] for block in reply["content"] if "id" in block]
    results = [{"type": "tool_result", "tool_use_id": id, "content": "2"} for id in ids]
    return [
        {"role": "assistant", "content": reply["content"]},
        {"role": "user", "content": results},
    ]
