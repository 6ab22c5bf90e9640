"""A Llama checkpoint of random weights, made with no download."""

import json
import shutil
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.shapes import Shape

END_TOKENS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
CHAT_TEMPLATE = (
    "<|begin_of_text|>{% for m in messages %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}<|eot_id|>{% endfor %}"
    "<|start_header_id|>assistant<|end_header_id|>\n\n"
)
# A matrix has variance gain² / columns. These gains spread attention scores and logits by about
# 2, so that attention picks out keys and sampling meets a peaked distribution, as in a real model.
GAINS = {"q_proj": 1.5, "k_proj": 1.5, "embed_tokens": 2.0, "lm_head": 2.0}


def make_checkpoint(folder: Path, shape: Shape, tokenizer_file: Path) -> None:
    """Keeps the weights that a previous call left in `folder`, if they have this shape."""
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    end_ids = [i for i in map(tokenizer.token_to_id, END_TOKENS) if i is not None]
    config = json.dumps(_config(shape, end_ids or [0]), indent=2)
    config_file = folder / "config.json"

    folder.mkdir(parents=True, exist_ok=True)
    if tokenizer_file.resolve() != (folder / "tokenizer.json").resolve():
        shutil.copyfile(tokenizer_file, folder / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    if not config_file.exists() or config_file.read_text() != config:
        config_file.unlink(missing_ok=True)  # written last, it vouches for the weights
        _write_weights(folder, shape)
        config_file.write_text(config)


def _config(shape: Shape, end_ids: list[int]) -> dict[str, object]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.mlp_size,
        "num_attention_heads": shape.query_heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "vocab_size": shape.vocab_size,
        "tie_word_embeddings": shape.tied_embeddings,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "eos_token_id": end_ids,
    }


def _write_weights(folder: Path, shape: Shape) -> None:
    import torch  # slow to import, and not needed when the weights are there
    from safetensors.torch import save_file

    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(0)
    weights = {}
    for name, size in _tensor_sizes(shape).items():
        weight = torch.ones(size, dtype=torch.bfloat16, device=device)
        if len(size) == 2:
            gain = GAINS.get(name.rpartition(".")[2], 1.0)
            weight.normal_(std=gain / size[1] ** 0.5, generator=generator)
        weights[f"{name}.weight"] = weight.cpu()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def _tensor_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    hidden, mlp = shape.hidden_size, shape.mlp_size
    queries, keys = shape.query_heads * shape.head_size, shape.kv_heads * shape.head_size
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    sizes = {"model.embed_tokens": (shape.vocab_size, hidden), "model.norm": (hidden,)}
    if not shape.tied_embeddings:
        sizes["lm_head"] = (shape.vocab_size, hidden)
    for index in range(shape.layers):
        sizes |= {f"model.layers.{index}.{name}": size for name, size in layer.items()}
    return sizes
