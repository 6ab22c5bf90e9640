"""Measure what quantizing a model costs, as its perplexity on a public-domain text."""

import argparse
import math
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from tokenizers import Tokenizer

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from pelton_engine.engine import Engine, SamplingParams
from pelton_engine.options import EngineOptions

TEXT = Path(__file__).with_name("alice.txt")
WINDOW_TOKENS = 512


def text_windows(model: str) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(str(find_checkpoint(model, TOKENIZER_FILES) / "tokenizer.json"))
    ids = tokenizer.encode(TEXT.read_text()).ids
    return [ids[start : start + WINDOW_TOKENS] for start in range(0, len(ids), WINDOW_TOKENS)]


def perplexity(options: EngineOptions) -> float:
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    completions = Engine(options).generate(text_windows(options.model), params)
    return math.exp(-fmean(entry.logprob for c in completions for entry in c.prompt_logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("--model", default=EngineOptions().model, help="default: %(default)s")
    parser.add_argument("--quantize", default="int8", help="default: %(default)s")
    args = parser.parse_args()
    options = EngineOptions(model=args.model)
    plain, quantized = perplexity(options), perplexity(replace(options, quantize=args.quantize))
    change = quantized / plain - 1
    print(f"Perplexity {plain:.3f} as stored, {quantized:.3f} in {args.quantize}: {change:+.2%}")


if __name__ == "__main__":
    main()
