"""A tiny model and an adapter whose every byte follows from a formula, and so never changes."""

import json

import numpy as np
from safetensors.numpy import save_file

_CONFIG = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
_LAYER = "model.layers.0"
_MATRICES = [f"{_LAYER}.self_attn.{each}_proj" for each in "qkvo"]
_MATRICES += [f"{_LAYER}.mlp.{each}_proj" for each in ("gate", "up", "down")]
_NORMS = ["model.norm", f"{_LAYER}.input_layernorm", f"{_LAYER}.post_attention_layernorm"]


def _values(shape, salt):
    steps = np.arange(np.prod(shape)).reshape(shape)
    return (((steps + salt) ** 2 % 251 - 125) / 256).astype(np.float32)


def save_model(folder, salt):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    (folder / "generation_config.json").write_text('{"top_p": 0.9, "suppress_tokens": [6]}')
    names = ["model.embed_tokens", *_MATRICES]
    tensors = {f"{name}.weight": _values((64, 64), salt + i) for i, name in enumerate(names)}
    tensors |= {f"{name}.weight": np.ones(64, np.float32) for name in _NORMS}
    save_file(tensors, folder / "model.safetensors")


def save_adapter(folder, salt, rank=4):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": 8}))
    name = f"base_model.model.{_MATRICES[2]}.lora_"
    halves = {"A.weight": _values((rank, 64), salt), "B.weight": _values((64, rank), salt + 1)}
    save_file({name + k: v for k, v in halves.items()}, folder / "adapter_model.safetensors")


def save_run(root):
    """Returns the options of an engine that starts on it."""
    for salt, name in enumerate(("base", "step-7")):
        save_model(root / name, 100 * salt)
    for salt, name in enumerate(("first", "poet")):
        save_adapter(root / name, 10 * salt)
    options = {"model": str(root / "base"), "device": "cpu", "dtype": "float32"}
    return options | {"lora": {"first": str(root / "first")}, "max_loras": 2}
