"""What each format costs SmolLM2-135M, in pelton and in the library that packed it.

Run `python -m tests.quantized_smollm2` for the whole table. The weights are rounded to nearest,
with no calibration, so a published checkpoint loses less.
"""

import math
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from benchmarks.perplexity import perplexity, text_windows
from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from pelton_engine.model.loading.checkpoint import Checkpoint
from pelton_engine.model.loading.loader import Loader
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import device
from pelton_kernels.cpu import CpuOps
from pelton_kernels.reference import ReferenceOps
from pelton_kernels.weights import Format
from tests.checkpoints import load_reference
from tests.quantized import Awq, BlockFp8, Gptq, Mxfp4, floats, integers, nvfp4, quantize

MODEL = EngineOptions().model
TOOLS = {  # its rows of 576 are no multiple of 128
    "fp8, blocks of 64": BlockFp8((64, 64)),
    "compressed-tensors, FP8 in blocks of 128": floats("block", block_structure=[128, 128]),
    "compressed-tensors, FP8 by output": floats("channel"),
    "compressed-tensors, 8 bits by output": integers(8, None),
    "compressed-tensors, 4 bits in 32s, zero points": integers(4, 32, symmetric=False),
    "awq, groups of 64": Awq(64),
    "gptq, groups of 64, desc_act": Gptq(4, 64, sym=False, desc_act=True),
    "mxfp4": Mxfp4(),
    "compressed-tensors, NVFP4": nvfp4(),
}


def quantized_copy(folder, tool):
    original = find_checkpoint(MODEL, TOKENIZER_FILES, weights=True)
    return quantize(shutil.copytree(original, Path(folder, "model")), tool)


@torch.no_grad()
def library_perplexity(folder):
    """Of the model that the library unpacks, in transformers and float32."""
    model, total, count = load_reference(folder / "dequantized"), 0, 0
    for window in text_windows(MODEL):
        tokens = torch.tensor([window])
        total += model(tokens, labels=tokens).loss.item() * (len(window) - 1)
        count += len(window) - 1
    return math.exp(total / count)


def loaded_bytes(folder):
    """Of the packed matrices. The head is tied."""
    source = Checkpoint(folder)
    load = Loader(source, CpuOps(torch.bfloat16), torch.device("cpu"), torch.bfloat16)
    weights = (load.matrix(key) for key in source.table if "norm" not in key and key != "head")
    parts = (part for w in weights for part in w.tensors())
    return sum(part.untyped_storage().nbytes() for part in parts)


def perplexity_in_fp8(folder):
    """With the activations that Hopper gives a checkpoint which asks for FP8, in plain torch."""
    with (
        patch.object(device, "load_ops", return_value=ReferenceOps()),
        patch.object(device, "choose_format", return_value=(Format.PLAIN, (Format.FP8_GROUPS,))),
    ):
        return perplexity(EngineOptions(str(folder), "cpu"))


def main():
    print(f"16 bits: {perplexity(EngineOptions(MODEL, 'cpu')):.2f}")
    for name, tool in TOOLS.items():
        with TemporaryDirectory() as scratch:
            folder = quantized_copy(scratch, tool)
            options = EngineOptions(str(folder), "cpu")
            ours, theirs = perplexity(options), library_perplexity(folder)
            stored, loaded = (folder / "model.safetensors").stat().st_size, loaded_bytes(folder)
            print(
                f"{name}: {ours:.2f}, and {theirs:.2f} in the library ({ours / theirs - 1:+.2%}); "
                f"{stored / 1e6:.1f} MB stored, {loaded / 1e6:.1f} MB loaded",
                flush=True,
            )
            if "FP8" in name:
                print(f"  with activations in FP8: {perplexity_in_fp8(folder):.2f}", flush=True)


if __name__ == "__main__":
    main()
