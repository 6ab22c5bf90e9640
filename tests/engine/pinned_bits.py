"""Digests of what every family and format answers, which pinned_bits.json keeps between builds.

`make pin-bits` renews those of this machine: its CPU's instruction sets, or its Hopper GPU.
"""

import argparse
import json
import logging
import os
import platform
import subprocess
import sys
import tempfile
import zlib
from functools import partial
from hashlib import sha256
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from pelton_engine.engine import SamplingParams
from pelton_engine.runtime import device as devices
from pelton_kernels.cpu import CpuOps, instruction_sets
from tests.adapters import save_adapter
from tests.engine.reference import make_engine, random_prompt
from tests.families import FAMILIES, save_family
from tests.quantized import QUANTIZED, quantize

PINS = Path(__file__).with_suffix(".json")
ROWS = [*FAMILIES, *QUANTIZED]
OPTIONS = {
    "cpu": {"float32": {"dtype": "float32"}, "int8": {"quantize": "int8"}},
    "cuda": {
        "fp8": {"quantize": "fp8"},
        "fp8-dynamic": {"quantize": "fp8-dynamic"},
        "fp8 KV": {"kv_dtype": "fp8"},
    },
}
ROWS_WITH_OPTIONS = ("llama with biases", "qwen3_next", "gemma4 with layer inputs and shared KV")

_sampled = partial(SamplingParams, max_tokens=12, ignore_eos=True, seed=5, logprobs=3)
# Prompt lengths and settings. The longest passes 256 tokens, where quantized GEMMs change kernel.
REQUESTS = [
    (300, _sampled(temperature=0, prompt_logprobs=2)),
    (70, _sampled(temperature=0.8, top_p=0.9, top_k=40)),
    (33, _sampled(temperature=1, min_p=0.05, logit_bias={7: 4.0, 9: -3.0})),
    (1, _sampled(repetition_penalty=1.3, presence_penalty=0.7, frequency_penalty=0.4)),
]


def take_digests(device):
    """By platform and case. They are taken in a process whose torch uses no vector code.

    torch makes the RoPE tables, and its last bits would otherwise depend on the processor.
    """
    command = [sys.executable, "-m", "tests.engine.pinned_bits", "--print", device]
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    printed = subprocess.check_output(command, env=environment, cwd=PINS.parents[2])
    return json.loads(printed.splitlines()[-1])


def _digests(device):
    logging.disable(logging.WARNING)  # each engine's start-up notes
    digests = {}
    for row in ROWS:
        with tempfile.TemporaryDirectory() as root:
            folder = _save_row(Path(root, "model"), row)
            for case, options in _cases(row, folder, device).items():
                for name, digest in _by_platform(folder, device, options):
                    digests.setdefault(name, {})[case] = digest
    return digests


def _cases(row, folder, device):
    cases = {row: {}}
    if row in ROWS_WITH_OPTIONS:
        cases |= {f"{row}; {name}": options for name, options in OPTIONS[device].items()}
    if row == ROWS_WITH_OPTIONS[0]:
        adapter = save_adapter(folder.with_name("adapter"), folder)
        _reseed(adapter / "adapter_model.safetensors")
        cases[f"{row}; adapter"] = {"lora": {"tuned": str(adapter)}}
    return cases


def _by_platform(folder, device, options):
    if device == "cuda":
        yield "hopper", _digest(folder, device, options)
        return
    for instruction_set in instruction_sets():
        with patch.object(devices, "CpuOps", partial(CpuOps, instruction_set=instruction_set)):
            yield f"{platform.machine()} {instruction_set}", _digest(folder, device, options)


def _digest(folder, device, options):
    settings = {"dtype": "bfloat16", "max_context": 512, "max_running": 4} | options
    engine = make_engine(folder, device, step_tokens=512, **settings)
    prompts = [random_prompt(length, seed=length) for length, _ in REQUESTS]
    adapter = "tuned" if "lora" in options else ""
    completions = engine.generate(prompts, [params for _, params in REQUESTS], adapter)
    entries = [entry for c in completions for entry in c.prompt_logprobs + c.logprobs]
    assert all(np.isfinite(entry.logprob) for entry in entries)
    return sha256(json.dumps(entries).encode()).hexdigest()[:16]


def _save_row(folder, row):
    family, *packing = QUANTIZED.get(row, [row])
    _reseed(save_family(folder, family) / "model.safetensors")
    return quantize(folder, *packing) if packing else folder


def _reseed(path):
    """A tensor's values then follow from its name, whichever release of a library saved it."""
    tensors = {}
    for name, old in load_file(path).items():
        noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(old.shape)
        values = noise / old.shape[-1] ** 0.5 if old.dim() > 1 else 0.75 + noise / 4
        if name.endswith("A_log"):  # so that a state remembers for many tokens
            values -= 4
        tensors[name] = torch.tensor(values).to(old.dtype)
    path.unlink()
    save_file(tensors, path, metadata={"format": "pt"})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--print", choices=OPTIONS, help="print this device's, and renew nothing")
    if device := parser.parse_args().print:
        print(json.dumps(_digests(device)))
        return
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and not devices.is_hopper(torch.device(device)):
        sys.exit("only Hopper's bits are pinned; hide this GPU to renew the CPU's")
    pins = json.loads(PINS.read_text()) | take_digests(device)
    PINS.write_text(json.dumps(pins, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
