"""Find a checkpoint's files, in a folder or on Hugging Face, and read its JSON."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pelton_common.errors import CheckpointError

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
_LFS_POINTER = b"version https://git-lfs"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_checkpoint(model: str, files: Iterable[str] = (), *, weights: bool = False) -> Path:
    """Return the folder of `model`, which is a folder or a Hugging Face name.

    For a name, config.json is downloaded, with those of `files` that the repository has, and the
    safetensors if `weights` is set. What is cached is used without asking the network.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise CheckpointError(f"{model} is a file: give the folder that holds config.json")
    if not _HUB_NAME.fullmatch(model):
        raise CheckpointError(f"{model} is neither a folder nor a Hugging Face name (owner/model)")

    config = _fetch(model, "config.json", revision="main")
    if config is None:
        raise CheckpointError(f"{model} has no config.json: choose a model in safetensors format")
    commit = config.parent.name  # every other file must come from the same snapshot
    for name in files:
        _fetch(model, name, commit, optional=True)
    if weights:
        index = _fetch(model, "model.safetensors.index.json", commit, optional=True)
        shards = read_json(index).get("weight_map", {}).values() if index else ["model.safetensors"]
        for shard in sorted(set(shards)):
            _fetch(model, shard, commit)
    return config.parent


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


def _fetch(model: str, name: str, revision: str, *, optional: bool = False) -> Path | None:
    """Return one file of a repository, or None if it has no such file."""
    import huggingface_hub as hub  # slow to import, and a folder never needs it
    from huggingface_hub import errors

    try:
        cached = hub.try_to_load_from_cache(model, name, revision=revision)
        if cached is not None:  # the cache also remembers which files don't exist
            return Path(cached) if isinstance(cached, str) else None
        return Path(hub.hf_hub_download(model, name, revision=revision))
    except errors.GatedRepoError:
        raise CheckpointError(
            f"{model} is gated: accept its licence at https://huggingface.co/{model} "
            "and set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise CheckpointError(
            f"{model} is neither a folder nor a model on Hugging Face: check the spelling, "
            "or set HF_TOKEN if it is private"
        ) from None
    except errors.RemoteEntryNotFoundError:
        if optional:
            _remember_absent(model, name, revision)
        return None
    except Exception as error:  # the hub's transport errors share no base class
        if optional and isinstance(error, errors.LocalEntryNotFoundError):
            return None  # offline, with a cache that another tool filled
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{name} of {model} is not cached and cannot be downloaded ({reason}): "
            "check the name, HF_TOKEN and the network, or give a folder"
        ) from None


def _remember_absent(model: str, name: str, commit: str) -> None:
    """The hub's client does this itself only if the 404 names the commit, and mirrors' don't."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
    marker = repository / ".no_exist" / commit / name
    with suppress(OSError):  # a read-only cache
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
