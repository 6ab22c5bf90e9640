"""Find a checkpoint's files, in a folder or on Hugging Face, and read its JSON."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pelton_common.errors import CheckpointError

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "generation_config.json",
)
_ADAPTER_CONFIG = "adapter_config.json"
_LFS_POINTER = b"version https://git-lfs"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w-]*([./][\w-]+)*)?")


def find_checkpoint(model: str, files: Iterable[str] = (), *, weights: bool = False) -> Path:
    """Return the folder of `model`, which is a folder or a Hugging Face name.

    A name may end in `@` and a branch, tag or commit.

    For a name, config.json is downloaded, with those of `files` that the repository has, and the
    safetensors if `weights` is set. What is cached is used without asking the network.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        if (folder / _ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
            raise _only_an_adapter(model, folder / _ADAPTER_CONFIG)
        return folder
    if folder.exists():
        raise CheckpointError(f"{model} is a file: give the folder that holds config.json")
    if not _HUB_NAME.fullmatch(model):
        raise CheckpointError(f"{model} is neither a folder nor a Hugging Face name (owner/model)")
    return _download(model, files, weights)


def check_file(path: Path) -> None:
    """Refuse a file that is missing, unreadable or only a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing: download it from the model's source") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from None
    if start == _LFS_POINTER:
        raise CheckpointError(f"{path} is a Git LFS pointer: fetch its content with `git lfs pull`")


def read_text(path: Path) -> str:
    """Read UTF-8 text, without its byte-order mark and with plain newlines."""
    check_file(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise CheckpointError(f"{path} is not UTF-8 text: save or download it again") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Read a JSON object. An optional file that is absent reads as an empty one."""
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise CheckpointError(
            f"{path} is truncated or not valid JSON ({error}): fix it or download it again"
        ) from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object: fix it or download it again")
    return content


def _download(model: str, files: Iterable[str], weights: bool) -> Path:
    from pelton_common.hub import Repository  # slow to import, and a folder never needs it

    repository = Repository(*model.split("@"))
    config = repository.fetch("config.json")
    if config is None:
        if adapter := repository.fetch(_ADAPTER_CONFIG):
            raise _only_an_adapter(model, adapter)
        raise CheckpointError(f"{model} has no config.json: choose a model in safetensors format")
    for name in files:
        repository.fetch(name, optional=True)
    if weights:
        repository.fetch(_ADAPTER_CONFIG, optional=True)  # so that an adapter is not overlooked
        index = repository.fetch("model.safetensors.index.json", optional=True)
        shards = read_json(index).get("weight_map", {}).values() if index else ["model.safetensors"]
        for shard in sorted(set(shards)):
            repository.fetch(shard)
    return config.parent


def _only_an_adapter(model: str, settings: Path) -> CheckpointError:
    base = read_json(settings).get("base_model_name_or_path") or "another model"
    return CheckpointError(
        f"{model} holds only an adapter for {base}: merge the two with peft's "
        "`AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload()"
        ".save_pretrained(FOLDER)`, and save the tokenizer there too"
    )
