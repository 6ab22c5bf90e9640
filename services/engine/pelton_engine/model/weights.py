"""Reads a checkpoint's tensors onto the device, in the layout that the ops take."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pelton_engine.model.checkpoint import EMBEDDING, HEAD, Checkpoint
from pelton_kernels.ops import Ops
from pelton_kernels.types import Heads, Norm

_VOCAB_MULTIPLE = 64  # keeps every row of logits aligned, whatever the vocabulary


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Tensor
    heads: Heads
    output: Tensor
    mlp_norm: Norm
    gate_up: Tensor
    down: Tensor


@dataclass(frozen=True, slots=True)
class Weights:
    embedding: Tensor
    layers: list[Layer]
    final_norm: Norm
    head: Tensor

    def one_of_each_shape(self) -> list[Tensor]:
        first = self.layers[0]
        return [first.qkv, first.output, first.gate_up, first.down, self.head]


def padded_vocab_size(vocab_size: int) -> int:
    return -(-vocab_size // _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE


def load_weights(checkpoint: Checkpoint, ops: Ops, turns: Tensor, dtype: torch.dtype) -> Weights:
    config = checkpoint.config

    def read(name: str) -> Tensor:
        return checkpoint.read(name).to(turns.device).to(dtype)

    def norm(name: str) -> Norm:
        return Norm(read(f"{name}.weight").clone(), config.norm_eps)  # not a view of the file

    def vocabulary(name: str) -> Tensor:
        table = read(name)
        padding = padded_vocab_size(len(table)) - len(table)
        return ops.pack(torch.nn.functional.pad(table, (0, 0, 0, padding)))

    def pair_up(rows: Tensor) -> Tensor:
        """RoPE turns value i with value i + head size / 2: make them neighbours."""
        halves = rows.view(-1, 2, config.head_size // 2, *rows.shape[1:])
        return halves.transpose(1, 2).flatten(0, 2)

    def qkv(prefix: str, kind: str) -> Tensor:
        q, k, v = (read(f"{prefix}.{part}_proj.{kind}") for part in "qkv")
        return torch.cat([pair_up(q), pair_up(k), v])

    def head_norm(name: str) -> Norm | None:
        return Norm(pair_up(read(f"{name}.weight")), config.norm_eps) if config.qk_norm else None

    def layer(prefix: str) -> Layer:
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        bias = qkv(attention, "bias") if config.qkv_bias else None
        gate_up = [read(f"{mlp}.gate_proj.weight"), read(f"{mlp}.up_proj.weight")]
        return Layer(
            attention_norm=norm(f"{prefix}.input_layernorm"),
            qkv=ops.pack(qkv(attention, "weight")),
            heads=Heads(
                turns, bias, head_norm(f"{attention}.q_norm"), head_norm(f"{attention}.k_norm")
            ),
            output=ops.pack(read(f"{attention}.o_proj.weight")),
            mlp_norm=norm(f"{prefix}.post_attention_layernorm"),
            gate_up=ops.pack(torch.stack(gate_up, dim=1).flatten(0, 1)),
            down=ops.pack(read(f"{mlp}.down_proj.weight")),
        )

    embedding = vocabulary(EMBEDDING)
    return Weights(
        embedding=embedding,
        layers=[layer(f"model.layers.{index}") for index in range(config.layers)],
        final_norm=norm("model.norm"),
        head=embedding if config.tied_embeddings else vocabulary(HEAD),
    )
