"""The settings of one engine, and of the service around it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pelton_common.access import Access
from pelton_engine.core.keywords import suggesting_keywords


@suggesting_keywords
@dataclass(frozen=True, slots=True)
class EngineOptions:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a folder or a Hugging Face name
    device: str = "auto"  # auto, cpu or cuda
    dtype: str = "auto"  # auto, bfloat16 or float32
    quantize: str | None = None  # int8 on the CPU, fp8 or fp8-dynamic on Hopper
    kv_dtype: str = "auto"  # auto, or fp8 on Hopper
    speculate: str | None = None  # off, ngram, mtp or a drafter; None is mtp if it can, else ngram
    tensor_parallel: int = 1  # the processes, each with its own GPU, that share the model
    max_context: int | None = None
    kv_cache_tokens: int | None = None
    memory_fraction: float = 0.9
    prefix_cache: bool = True
    max_running: int = 256
    step_tokens: int | None = None  # None takes the device's default
    graphs: bool = True
    random_weights: bool = False  # seeded, and made on the device
    lora: Mapping[str, str] = field(default_factory=dict, hash=False)  # adapters' folders, by name
    max_loras: int | None = None  # that can be loaded at a time; None is as many as in `lora`
    max_lora_rank: int | None = None  # None is the largest in `lora`, and at least 16
    fp8_activations: bool = True  # on Hopper, for an FP8 checkpoint whose config asks for them
    draft_tokens: int | None = None  # for each sequence and step; None follows what pays
    synthetic_acceptance: float | None = None  # tokens a step, for benchmarks on random weights
    kv_host_gb: float | None = None  # GiB; None is a quarter of what is available, on a GPU
    kv_disk: str | None = None  # a folder
    kv_disk_gb: float = 32.0
    language_model_only: bool = False  # a vision tower is not loaded
    self_test: bool = True  # of the kernels, at the first start on an untested kind of GPU
    wrap_ops: Callable[[Any], Any] | None = None  # for the self-test, which watches every op


@dataclass(frozen=True, slots=True)
class ServiceOptions:
    host: str = "127.0.0.1"
    port: int = 50052
    access: Access = field(default_factory=Access)
    max_waiting: int = 4096
    max_unread_tokens: int = 1 << 23  # per stream; each log probability counts as one too
    drain_timeout: float = 30.0
    stall_timeout: float = 60.0
    weights_root: str | None = None  # callers may have weights and adapters loaded from below it
    weights_journal: str | None = None  # a file that keeps their changes across a restart
