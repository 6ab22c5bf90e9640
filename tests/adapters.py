"""Random adapters, made and saved by peft."""

import re

import peft
import pytest
import torch

from tests.checkpoints import load_reference
from tests.families import FAMILIES

_PROJECTION = re.compile(
    r".*\.layers\.\d+\.(self_attn|linear_attn|mamba|mixer|mlp|shared_mlp)\."
    r".*(proj.*|_linear|t_gate)(?<!mixer\.out_proj)"  # which peft refuses to adapt
)
_QUICK = ("llama with biases", "phi4")  # with matrices stored apart, and stored fused
# These have the same kinds of tensor as another row.
_ALIKE = {"mistral with a window", "qwen2 with late windows", "granite", "granite_moe", "smollm3"}
_ALIKE |= {"phi3", "qwen3_moe with dense layers", "qwen3_5", "gemma4_unified", "granite4"}
EVERY_FAMILY = [
    pytest.param(name, marks=[pytest.mark.slow] * (name not in _QUICK))
    for name in FAMILIES
    if name not in _ALIKE
]


def save_adapter(folder, base, seed=0, **config):
    """By default it changes every projection of the layers, as much as their own weights weigh."""
    model = load_reference(base)
    projections = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and _PROJECTION.fullmatch(name)
    ]
    settings = {"r": 8, "lora_alpha": 12, "target_modules": projections} | config
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.data = 0.5 * noise / parameter.shape[-1] ** 0.5
    adapted.save_pretrained(folder)
    return folder


@torch.no_grad()
def peft_scores(base, adapter, prompt, dtype=torch.float32):
    """The log probability of each token after the first. The adapter is not merged."""
    model = peft.PeftModel.from_pretrained(load_reference(base, dtype), adapter).eval()
    logprobs = model(input_ids=torch.tensor([prompt])).logits[0, :-1].float().log_softmax(1)
    return logprobs.gather(1, torch.tensor(prompt[1:])[:, None])[:, 0]
