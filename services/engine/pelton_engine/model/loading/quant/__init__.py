"""One file a storage format: `describe` turns its `quantization_config` into a `Quantization`."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from pelton_engine.model.config.settings import Settings

if TYPE_CHECKING:
    from pelton_engine.model.loading.quant.scheme import Quantization

# By `quant_method`. Their files import torch, which a mistake in a config need not wait for.
METHODS = ("awq", "compressed-tensors", "fp8", "gptq", "mxfp4")
WHAT_LOADS = f"use the model's 16-bit original, or a copy in one of {', '.join(METHODS)}"
_KEYS = ("quantization_config", "compression_config", "quantization")


def read_quantization(folder: Path) -> "Quantization | None":
    return describe(Settings.read(folder / "config.json"))


def describe(config: Settings) -> "Quantization | None":
    """Refuses any setting that would change what the tensors mean."""
    places = ((each, key) for each in (config, config.section("text_config")) for key in _KEYS)
    key, section = next(((k, each.section(k)) for each, k in places if each.get(k)), ("", None))
    if section is None:
        return None
    found = section.get("quant_method")
    method = str(found).lower().replace("_", "-")
    if method not in METHODS:
        named = f"the quant_method {found!r}" if found else "no quant_method"
        raise config.error(
            f"{key} has {named}, which is not supported; {WHAT_LOADS}; or, if no tensor is "
            "quantized, delete that key"
        )
    file = import_module(f"{__name__}.{method.replace('-', '_')}")
    quantization: Quantization = file.describe(section)
    return quantization
