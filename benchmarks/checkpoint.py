"""A folder for `--random-weights`, made with no download. As a command, with the weights too."""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from benchmarks.shapes import SHAPES, Shape

END_TOKENS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
IMAGE_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
CHAT_TEMPLATE = (
    "<|begin_of_text|>{% if tools %}"
    'Reply {"name": ..., "parameters": ...} to call one of {{ tools | tojson }}{% endif %}'
    "{% for m in messages %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}<|eot_id|>{% endfor %}"
    "<|start_header_id|>assistant<|end_header_id|>\n\n"
)


def make_checkpoint(folder: Path, shape: Shape, tokenizer_file: Path) -> None:
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    end_ids = [i for i in map(tokenizer.token_to_id, END_TOKENS) if i is not None]
    folder.mkdir(parents=True, exist_ok=True)
    if tokenizer_file.resolve() != (folder / "tokenizer.json").resolve():
        shutil.copyfile(tokenizer_file, folder / "tokenizer.json")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {**shape.config, "eos_token_id": end_ids or [0]}
    if isinstance(tower := shape.config.get("vision_config"), dict):
        config |= _add_image_files(folder, tokenizer, tower)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if shape.drafter:
        (folder / "drafter").mkdir(exist_ok=True)
        (folder / "drafter/config.json").write_text(json.dumps(shape.drafter, indent=2))


def _add_image_files(folder: Path, tokenizer: Tokenizer, tower: dict[str, Any]) -> dict[str, Any]:
    """Qwen3.5's image tokens and published settings. Returns the IDs, for config.json."""
    tokenizer.add_special_tokens(list(IMAGE_TOKENS.values()))
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "patch_size": tower["patch_size"],
        "merge_size": tower["spatial_merge_size"],
        "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return {name: tokenizer.token_to_id(token) for name, token in IMAGE_TOKENS.items()}


def save_weights(folder: Path) -> None:
    """Writes the random weights to a file, for another program to read."""
    import torch  # slow to import, and the server's clients have no use for it
    from safetensors.torch import save_file

    from pelton_engine.model.loading.random_weights import RandomWeights

    source = RandomWeights(folder)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if source.spec.tied_embeddings:
        source.table["head"] = source.table["embedding"]
    pieces = {piece for parameter in source.table.values() for piece in parameter.pieces}
    runs: dict[str, dict[int, torch.Tensor]] = {}  # of each stored tensor's rows, by the first
    tensors: dict[str, torch.Tensor] = {}
    for piece in pieces:  # a quantized matrix is written as the values that it stands for
        values = source.read(piece, device)
        plain = values if isinstance(values, torch.Tensor) else values.dequantized(torch.bfloat16)
        if piece.apart:  # as experts are published
            tensors |= dict(zip(piece.names_apart(), map(torch.clone, plain.cpu()), strict=True))
        else:
            runs.setdefault(piece.name, {})[piece.rows.start] = plain.cpu()
    axes = {piece.name: piece.row_axis for piece in pieces if not piece.apart}
    for name, axis in axes.items():
        tensors[name] = torch.cat([run for _, run in sorted(runs.pop(name).items())], axis)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoint", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("tokenizer", type=Path, help="a tokenizer.json")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    make_checkpoint(args.folder, SHAPES[args.shape], args.tokenizer)
    save_weights(args.folder)


if __name__ == "__main__":
    main()
