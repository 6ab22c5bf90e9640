"""The quantized formats that are measured, each as its `quantization_config`."""

FORMATS: dict[str, dict[str, object]] = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "gptq32": {"quant_method": "gptq", "bits": 4, "group_size": 32},  # as wide as llama.cpp's Q4_0
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
    "mxfp4": {"quant_method": "mxfp4"},  # of experts only
}
