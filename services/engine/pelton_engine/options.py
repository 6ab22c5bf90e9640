"""The settings of one engine."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class EngineOptions:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a folder or a Hugging Face name
    device: str = "auto"  # auto, cpu or cuda
    dtype: str = "auto"  # auto, bfloat16 or float32
    max_context: int | None = None
    kv_cache_tokens: int | None = None
    memory_fraction: float = 0.9
    prefix_cache: bool = True
    max_running: int = 256
    step_tokens: int | None = None  # None takes the device's default
    graphs: bool = True
