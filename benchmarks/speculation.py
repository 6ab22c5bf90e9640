"""What speculation gains on real prompts: two embedded engines, with and without it, take turns.

python -m benchmarks.speculation [--speculate ngram|MODEL] [other engine flags]
"""

import argparse
import time
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from pelton_cli.options import flags
from pelton_engine.engine import Engine, SamplingParams
from pelton_engine.options import EngineOptions

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


class PromptSet(NamedTuple):
    texts: list[str]
    at_once: int = 1
    settings: Mapping[str, Any] = {}  # of SamplingParams


def prompt_sets() -> dict[str, PromptSet]:
    prompts = tomllib.loads(Path(__file__).with_name("speculation_prompts.toml").read_text())
    editing = [
        f"{task}\n\n{passage}"
        for kind in ("prose", "code")
        for passage in prompts[kind]["passages"]
        for task in prompts[kind]["tasks"]
    ]
    chat, extraction = prompts["chat"], prompts["extraction"]
    notes = [f"{extraction['task']}\n\n{passage}" for passage in extraction["passages"]]
    return {
        "editing": PromptSet(editing),
        "editing8": PromptSet(editing[:12] + editing[-12:], 8),
        "penalties": PromptSet(editing[::3], settings={"repetition_penalty": 1.05}),
        "extraction": PromptSet(notes, settings={"json_schema": extraction["schema"]}),
        "chat": PromptSet(chat),
        "load": PromptSet(editing + chat, 60),
    }


def compare(
    engines: tuple[Engine, Engine],
    batches: list[list[list[int]]],
    params: SamplingParams,
    clock: Callable[[], float],
) -> str:
    """The time includes the prompts. Which engine goes first alternates."""
    seconds, tokens = [0.0, 0.0], 0
    accepted_before, drafted_before = engines[1].drafts
    for turn, batch in enumerate(batches):
        outputs = []
        for index in (turn % 2, 1 - turn % 2):
            started = clock()
            completions = engines[index].generate(batch, params)
            seconds[index] += clock() - started
            outputs.append([completion.token_ids for completion in completions])
        if outputs[0] != outputs[1]:
            raise SystemExit("speculation changed the output")
        tokens += sum(map(len, outputs[0]))
    accepted, drafted = engines[1].drafts
    return (
        f"{tokens} tokens: {tokens / seconds[0]:.0f} tok/s plain, {tokens / seconds[1]:.0f} with "
        f"speculation, {seconds[0] / seconds[1]:.2f}x; "
        f"{accepted - accepted_before} of {drafted - drafted_before} drafts kept"
    )


def main() -> None:
    sets = prompt_sets()
    parser = argparse.ArgumentParser(description=__doc__)
    flags.add_flags(parser, flags.MODEL + flags.ENGINE)
    parser.add_argument("--sets", nargs="+", choices=sets, default=list(sets))
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--runs", type=int, default=1, help="passes over each set")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits one thread")
    parser.set_defaults(speculate="ngram", prefix_cache=False)
    args = flags.parse(parser, None)
    options = flags.options_from(args, EngineOptions)
    engines = Engine(replace(options, speculate="off", draft_tokens=None)), Engine(options)
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    plain = SamplingParams(max_tokens=args.max_tokens, temperature=args.temperature, seed=0)
    for name in args.sets:
        texts, size, settings = sets[name]
        params = replace(plain, **settings)
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        for engine in engines:
            engine.generate(prompts[:size], replace(params, max_tokens=2))
        batches = [prompts[first : first + size] for first in range(0, len(prompts), size)]
        print(name, compare(engines, batches * args.runs, params, CLOCKS[args.clock]), flush=True)


if __name__ == "__main__":
    main()
