"""A checkpoint's tensors, checked against its config before anything is allocated."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from pelton_common.checkpoint import check_file
from pelton_common.errors import CheckpointError
from pelton_engine.model.config import ModelConfig, read_model_config
from pelton_engine.model.settings import Settings

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
STORED_DTYPES = ("BF16", "F16", "F32")
_MISMATCH_CURE = "check that both belong to the same model"


class Checkpoint:
    """The safetensors files of one folder, mapped into memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_model_config(folder)
        self._files: dict[str, tuple[Path, Any]] = {}  # by tensor name
        for path in _weight_files(folder):
            file = _open(path)
            self._files.update(dict.fromkeys(file.keys(), (path, file)))
        self._check_tensors()
        # As in transformers, a stored head that differs from the embedding outranks the config.
        if self.config.tied_embeddings and HEAD in self._files:
            tied = torch.equal(self.read(HEAD), self.read(EMBEDDING))
            self.config = replace(self.config, tied_embeddings=tied)

    def read(self, name: str) -> torch.Tensor:
        """A view of the mapped file, in the stored dtype, by Hugging Face name."""
        tensor: torch.Tensor = self._files[name][1].get_tensor(name)
        return tensor

    def _check_tensors(self) -> None:
        shapes = tensor_shapes(self.config)
        for name in shapes:
            if name not in self._files and not (name == HEAD and self.config.tied_embeddings):
                raise CheckpointError(
                    f"{self.folder}: the weights lack {name}, which config.json calls for; "
                    f"{_MISMATCH_CURE}"
                )
        for name, (path, file) in self._files.items():
            if name.endswith("rotary_emb.inv_freq"):  # older checkpoints store this constant
                continue
            stored = file.get_slice(name)
            shape = tuple(stored.get_shape())
            if stored.get_dtype() not in STORED_DTYPES:
                raise CheckpointError(
                    f"{path}: {name} is pre-quantized to {stored.get_dtype()}; "
                    "use the model's bf16, fp16 or fp32 original"
                )
            if shape != shapes.get(name):
                raise CheckpointError(
                    f"{path}: {name} has shape {shape}, but config.json calls for "
                    f"{shapes.get(name, 'no such tensor')}; {_MISMATCH_CURE}"
                )


def tensor_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Every tensor of a model by Hugging Face name, with the head even if it is tied."""
    hidden, mlp = config.hidden_size, config.mlp_size
    queries, keys = config.query_heads * config.head_size, config.kv_heads * config.head_size
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (queries, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (mlp, hidden),
        "mlp.up_proj.weight": (mlp, hidden),
        "mlp.down_proj.weight": (hidden, mlp),
    }
    if config.qkv_bias:
        layer["self_attn.q_proj.bias"] = (queries,)
        layer["self_attn.k_proj.bias"] = layer["self_attn.v_proj.bias"] = (keys,)
    if config.qk_norm:
        layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (config.head_size,)
    return {
        EMBEDDING: (config.vocab_size, hidden),
        **{f"model.layers.{i}.{name}": layer[name] for i in range(config.layers) for name in layer},
        "model.norm.weight": (hidden,),
        HEAD: (config.vocab_size, hidden),
    }


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        shards = Settings.read(index).section("weight_map").values.values()
        return [folder / name for name in sorted(set(map(str, shards)))]
    for pattern in ("pytorch_model*.bin", "*.pt", "*.pth"):
        for pickle in folder.glob(pattern):
            raise CheckpointError(
                f"{pickle} is a pickle, which can run code when loaded; convert it to safetensors"
            )
    missing = index if any(folder.glob("model-*.safetensors")) else single
    raise CheckpointError(f"{missing} is missing; download the checkpoint again")


def _open(path: Path) -> Any:
    check_file(path)
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is truncated or damaged ({error}); download it again"
        ) from None
