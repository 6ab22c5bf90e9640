"""One file a storage format: `describe` turns its `quantization_config` into a `Quantization`."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from pelton_engine.model.config.settings import Settings

if TYPE_CHECKING:
    from pelton_engine.model.loading.quant.scheme import Quantization

# By `quant_method`. Their files import torch, which a mistake in a config need not wait for.
METHODS = ("auto-round", "awq", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4")
WHAT_LOADS = f"use the model's 16-bit original, or a copy in one of {', '.join(METHODS)}"
QUANTIZATION_FILES = {  # and the method whose tool writes each
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_KEYS = ("quantization_config", "compression_config", "quantization")
_ROTATIONS = ("transform_config", "rotation_config", "spinquant_config")
_OLD_AWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


def read_quantization(folder: Path) -> "Quantization | None":
    """Some tools write a file of their own, and leave config.json as it was."""
    config = Settings.read(folder / "config.json")
    key, section = _section(config)
    for name, method in QUANTIZATION_FILES.items():
        # ModelOpt's has all the settings, where its section of config.json may lack some.
        outranks = section is None or _method(section) == method == "modelopt"
        if outranks and (own := Settings.read(folder / name, optional=True)).values:
            renamed = {new: own.get(old) for old, new in _OLD_AWQ_KEYS.items() if own.get(old)}
            return _describe("the file", own.with_defaults(quant_method=method, **renamed))
    return _describe(key, section) if section else None


def describe(config: Settings) -> "Quantization | None":
    key, section = _section(config)
    return _describe(key, section) if section else None


def _section(config: Settings) -> tuple[str, Settings | None]:
    places = ((each, key) for each in (config, config.section("text_config")) for key in _KEYS)
    return next(((key, each.section(key)) for each, key in places if each.get(key)), ("", None))


def _method(section: Settings) -> str:
    made_by = "modelopt" if section.get("quant_algo") or section.get("producer") else None
    method = str(section.get("quant_method", made_by)).lower().replace("_", "-")
    if method.startswith("modelopt-"):  # such as modelopt_mixed, which only repeats quant_algo
        return "modelopt"
    return method.removeprefix("intel/")


def _describe(key: str, section: Settings) -> "Quantization":
    """Refuses any setting that would change what the tensors mean."""
    found, method = section.get("quant_method"), _method(section)
    if method not in METHODS:
        named = f"the quant_method {found!r}" if found else "no quant_method"
        raise section.error(
            f"{key} has {named}, which is not supported; {WHAT_LOADS}; or, if no tensor is "
            "quantized, delete it"
        )
    for rotation in _ROTATIONS:  # AutoRound adds its own to any method that it exports
        if section.get(rotation):
            raise section.error(f"{rotation} is not supported; use a model with no rotations")
    file = import_module(f"{__name__}.{method.replace('-', '_')}")
    quantization: Quantization = file.describe(section)
    return quantization
