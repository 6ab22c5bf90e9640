"""AutoRound's own export: integers or NVFP4 in other tools' tensors, set module by module."""

import re

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.loading.quant.awq import Awq
from pelton_engine.model.loading.quant.gptq import Gptq
from pelton_engine.model.loading.quant.nvfp4 import COMPRESSED_NVFP4
from pelton_engine.model.loading.quant.scheme import (
    EMBEDDING,
    EVERY_MODULE,
    HEAD,
    INTEGER_FORMATS,
    Quantization,
    Rule,
    Scheme,
    read_group,
    read_pattern,
    rules_by_name,
)
from pelton_kernels.weights import NVFP4_GROUP

_AS_GPTQ = ("auto_round:auto_gptq", "auto_round:gptq", "auto")
_AS_GPTQ_V2 = ("auto_round", "auto_round:gptqmodel")
_AS_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_AS_COMPRESSED = "auto_round:llm_compressor"
_PLAIN_BITS = 16
_MODULE_NAME = re.compile(r"[\w.]+")


def describe(config: Settings) -> Quantization:
    """A key of `extra_config` is a module's name or, if it cannot be one, a pattern."""
    config.require("packing_format", *_AS_GPTQ, *_AS_GPTQ_V2, *_AS_AWQ, _AS_COMPRESSED)
    extra = config.section("extra_config")
    schemes = {key: _scheme(config, extra.section(key)) for key in extra.values}
    named = {key: scheme for key, scheme in schemes.items() if _MODULE_NAME.fullmatch(key)}
    patterns = [
        Rule(read_pattern(config, f".*?(?:{key})"), scheme)
        for key, scheme in schemes.items()
        if key not in named
    ]
    usual = Rule(EVERY_MODULE, _scheme(config, config))
    return Quantization("auto-round", (*rules_by_name(named), *patterns, EMBEDDING, HEAD, usual))


def _scheme(usual: Settings, changes: Settings) -> Scheme | None:
    config = usual.with_values(**{k: v for k, v in changes.values.items() if v is not None})
    if config.count("bits") >= _PLAIN_BITS:
        return None
    if config.get("packing_format") == _AS_COMPRESSED:
        config.require("data_type", "nv_fp", "nv_fp4")
        config.require("bits", 4)
        config.require("group_size", NVFP4_GROUP)
        return COMPRESSED_NVFP4
    config.require("data_type", "int", "int_sym", "int_asym")
    packing, group = config.get("packing_format", _AS_GPTQ[0]), read_group(config, default=128)
    config.require("bits", *([4] if packing in _AS_AWQ else INTEGER_FORMATS))
    format, has_zeros = INTEGER_FORMATS[config.count("bits")], not config.flag("sym", True)
    if packing in _AS_AWQ:
        return Awq(format, group, has_zeros)
    return Gptq(format, group, has_zeros, zeros_less_one=packing in _AS_GPTQ)
