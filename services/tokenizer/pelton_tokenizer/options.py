"""The settings of the tokenizer service."""

from dataclasses import dataclass, field
from datetime import date
from typing import Any

from pelton_common.access import Access


@dataclass(frozen=True, slots=True)
class TokenizerOptions:
    model: str  # a folder or a Hugging Face name
    served_name: tuple[str, ...] = ()  # none serves it under `model`
    chat_template: str | None = None  # a Jinja file that replaces the checkpoint's template
    template_date: date | None = None  # the day that the template sees; None is today
    host: str = "127.0.0.1"
    port: int = 50051
    http_port: int = 8000
    metrics_port: int | None = None  # set: /metrics and /health are there too, open to all
    access: Access = field(default_factory=Access)
    cors_origins: tuple[str, ...] = ()  # web pages from these may call; "*" is any
    engine: str = "127.0.0.1:50052"
    engine_ca: str | None = None  # set: reach the engine over TLS, trusting this authority
    resume_timeout: float = 30.0
    drain_delay: float = 0.0  # from SIGTERM, new calls are still taken for this long
    drain_timeout: float = 30.0
    reasoning_format: str = "auto"  # "none": over HTTP, thinking stays in the text
    default_temperature: float | None = None  # None: the checkpoint's
    default_logprobs: str = "raw"  # or "after-temperature", for requests that do not say
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    override_generation_config: dict[str, Any] = field(default_factory=dict)
    constrain_tool_calls: bool = True
    allowed_media_domains: tuple[str, ...] = ()  # images are fetched only from these hosts
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_name or (self.model,)

    checkpoint_stops: tuple[str, ...] = ()  # its `stop_strings`; a worker fills them in

    @property
    def model_name(self) -> str:
        """The one that replies give."""
        return self.model_names[0]
