"""The time from a picture's file to the first token on a CPU: pelton served, and transformers.

They take turns, run by run, so that a change in the machine's speed falls on both.
"""

import argparse
import io
import statistics
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import pelton

QUESTION = "What is in this picture?"


def with_transformers(model: str, dtype: torch.dtype, picture: bytes) -> Callable[[], object]:
    processor = AutoProcessor.from_pretrained(model, backend="pil")  # type: ignore[no-untyped-call]
    loaded = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]

    def first_token() -> object:
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(io.BytesIO(picture))], return_tensors="pt")
        return loaded.generate(**inputs.to(dtype), max_new_tokens=1)

    return first_token


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu_images", description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument(
        "--dtypes", nargs="+", default=["bfloat16", "float32"], help="of transformers"
    )
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    picture = args.picture.read_bytes()
    contenders = {
        f"transformers, {name}": with_transformers(args.model, getattr(torch, name), picture)
        for name in args.dtypes
    }
    with pelton.launch(args.model, device="cpu", workers=1) as client:
        contenders["pelton"] = lambda: list(  # under a new salt, nothing is cached
            client.chat(QUESTION, images=[picture], max_tokens=1, cache_salt=uuid.uuid4().hex)
        )
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(args.runs):
            for name, first_token in contenders.items():
                started = time.perf_counter()
                first_token()
                seconds[name].append(time.perf_counter() - started)
    for name, times in seconds.items():
        print(
            f"{name:24}{statistics.median(times):6.2f} s, from {min(times):.2f} to {max(times):.2f}"
        )


if __name__ == "__main__":
    main()
