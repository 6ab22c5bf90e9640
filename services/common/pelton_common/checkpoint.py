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
    "chat_template.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)
TEKKEN = "tekken.json"  # stands in for tokenizer.json
MODULES = "modules.json"  # of sentence-transformers, which a model that generates lacks
_MODULE_FILES = (
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    *(f"{module}/config.json" for module in ("1_Pooling", "1_LogitScore", "2_Normalize")),
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_WEIGHTS = "model.safetensors"
_LFS_POINTER = b"version https://git-lfs"
_GGUF = re.compile(r"[.-]gguf(:\w+)?$", re.IGNORECASE)  # a file, or a repository and its variant
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w-]*([./][\w-]+)*)?")


def find_checkpoint(model: str, files: Iterable[str] = (), *, weights: bool = False) -> Path:
    """Return the folder of `model`, which is a folder or a Hugging Face name.

    A name may end in `@` and a branch, tag or commit. For an adapter, it is its base's folder.

    For a name, config.json is downloaded, with those of `files` that the repository has, and the
    safetensors if `weights` is set. What is cached is used without asking the network.
    """
    folder = _find(model, files, weights)
    if not _is_adapter(folder):
        return folder
    settings = read_json(folder / ADAPTER_CONFIG)
    base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    cure = "or give the base as the model, and this with --lora"
    if not base or not isinstance(base, str):
        raise CheckpointError(f"{model} is an adapter: set its base_model_name_or_path, {cure}")
    if revision and not Path(base).is_dir():
        base = f"{base}@{revision}"
    try:
        folder = _find(base, files, weights)
    except CheckpointError as error:
        raise CheckpointError(f"{model} is an adapter for {base}, but {error}; {cure}") from None
    if _is_adapter(folder):
        raise CheckpointError(f"{model} is an adapter for {base}, which is one too; merge that one")
    return folder


def adapter_given_as(model: str, files: Iterable[str] = ()) -> Path | None:
    """Return the folder of `model` itself if it holds only an adapter, with `files` as above."""
    return find_adapter(model) if _is_adapter(_find(model, files, weights=False)) else None


def find_adapter(adapter: str) -> Path:
    """Return the folder of an adapter, which is a folder or a Hugging Face name."""
    if folder := _local_folder(adapter, ADAPTER_CONFIG):
        return folder
    from pelton_common.hub import Repository

    repository = Repository(*adapter.split("@"))
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (path := repository.fetch(name)):
            raise CheckpointError(f"{adapter} has no {name}: choose an adapter that peft has saved")
    assert path
    return path.parent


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
    if not isinstance(content := read_any_json(path), dict):
        raise CheckpointError(f"{path} does not hold a JSON object: fix it or download it again")
    return content


def read_any_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise CheckpointError(
            f"{path} is truncated or not valid JSON ({error}): fix it or download it again"
        ) from None


def list_shards(index: Path) -> list[str]:
    """The files that an index of weights names."""
    files = read_json(index).get("weight_map") or {}
    if not isinstance(files, dict):
        raise CheckpointError(f"{index}: weight_map is {files!r}, but must be an object")
    return sorted(set(map(str, files.values())))


def list_extra_files(index: Path) -> list[str]:
    """Those that an index adds to model.safetensors, as AutoRound does for an MTP head.

    An index that is damaged, or that omits that file, is a tool's stale copy of its input's.
    """
    try:
        shards = list_shards(index)
    except CheckpointError:
        return []
    return [name for name in shards if name != _WEIGHTS] if _WEIGHTS in shards else []


def _find(model: str, files: Iterable[str], weights: bool) -> Path:
    _refuse_gguf(model)
    return _local_folder(model, "config.json") or _download(model, files, weights)


def _refuse_gguf(model: str) -> None:
    folder = Path(model).expanduser()
    only_gguf = any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors"))
    if only_gguf or (_GGUF.search(model) and not folder.is_dir()):
        raise CheckpointError(
            f"{model} is in GGUF, which is not supported: use the model in safetensors, in 16 bits "
            "or quantized with AWQ, GPTQ, AutoRound, FP8, NVFP4, compressed-tensors or MXFP4"
        )


def _local_folder(name: str, holding: str) -> Path | None:
    """None for a Hugging Face name."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise CheckpointError(f"{name} is a file: give the folder that holds {holding}")
    if not _HUB_NAME.fullmatch(name):
        raise CheckpointError(f"{name} is neither a folder nor a Hugging Face name (owner/model)")
    return None


def _is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists()


def _download(model: str, files: Iterable[str], weights: bool) -> Path:
    from pelton_common.hub import Repository  # slow to import, and a folder never needs it

    repository = Repository(*model.split("@"))
    config = repository.fetch("config.json") or repository.fetch(ADAPTER_CONFIG)
    if config is None:
        raise CheckpointError(f"{model} has no config.json: choose a model in safetensors format")
    for name in _MODULE_FILES if repository.fetch(MODULES, optional=True) else ():
        repository.fetch(name, optional=True)
    for name in files:
        if not repository.fetch(name, optional=True) and name == "tokenizer.json":
            repository.fetch(TEKKEN, optional=True)
    if weights and config.name != ADAPTER_CONFIG:
        repository.fetch(ADAPTER_CONFIG, optional=True)  # so that an adapter is not overlooked
        index = repository.fetch(f"{_WEIGHTS}.index.json", optional=True)
        if repository.fetch(_WEIGHTS, optional=True):
            for name in list_extra_files(index) if index else ():
                repository.fetch(name, optional=True)
        else:
            for name in list_shards(index) if index else [_WEIGHTS]:
                repository.fetch(name)
    return config.parent
