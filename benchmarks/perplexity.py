"""Measure what quantizing a model costs, as its perplexity on a public-domain text."""

import argparse
import math
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest.mock import Mock, patch

from tokenizers import Tokenizer

from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from pelton_engine.engine import Engine, SamplingParams
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import device
from pelton_kernels.reference import ReferenceOps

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
    parser.add_argument("--quantize", choices=["int8", "fp8", "fp8-dynamic"])
    parser.add_argument("--kv-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument(
        "--reference", action="store_true", help="use the plain-torch ops: FP8 with no Hopper GPU"
    )
    args = parser.parse_args()

    def measure(options: EngineOptions) -> float:
        reference = patch.object(
            device, "load_backend", return_value=(ReferenceOps(), Mock(shapes=()))
        )
        with reference if args.reference else nullcontext():
            return perplexity(options)

    options = EngineOptions(model=args.model)
    plain = measure(options)
    if not args.quantize and args.kv_dtype == "auto":
        return print(f"Perplexity {plain:.3f} as stored")
    shrunk = measure(replace(options, quantize=args.quantize, kv_dtype=args.kv_dtype))
    print(f"Perplexity {plain:.3f} as stored, {shrunk:.3f} shrunk: {shrunk / plain - 1:+.2%}")


if __name__ == "__main__":
    main()
