"""Serves a few requests on random weights of a model's shapes and formats, under an `Audit`."""

from collections.abc import Iterator
from typing import NamedTuple

from pelton_engine.engine import Engine
from pelton_engine.options import EngineOptions
from pelton_engine.trial.requests import choose_requests
from pelton_kernels.audit import Audit

_CONTEXT = 4096


class Line(NamedTuple):
    passes: bool
    subject: str
    finding: str

    def __str__(self) -> str:
        return f"{'ok' if self.passes else 'FAILED':<9}{self.subject:<20}{self.finding}"


def examine(options: EngineOptions, audit: Audit) -> Iterator[Line]:
    engine = Engine(_trial_options(options, audit))
    requests, answer = choose_requests(engine, options)
    audit.is_on = True
    together = answer(requests)
    alone = [answer([request])[0] for request in requests]
    for op, found in audit.findings.items():
        text = f"{found.rows:,} rows, at most {found.error:.2%} from the reference"
        if not found.passes:
            text += f"; {found.wrong_rows:,} are wrong, the worst in {found.call}"
        elif found.wrong_rows:
            text += f"; {found.wrong_rows:,} took other experts, after a near tie"
        yield Line(found.passes, op, text)
    changed = sum(first != second for first, second in zip(alone, together, strict=True))
    text = f"{changed} of {len(requests)} requests have other bits in a batch than alone"
    if not engine.repeatable:
        text += "; the server says at start that its answers are not repeatable here"
    yield Line(not changed or not engine.repeatable, "batches", text)


def _trial_options(options: EngineOptions, audit: Audit) -> EngineOptions:
    """Drafters are left out, since they cannot change an answer. A graph would hide its calls."""
    return EngineOptions(
        model=options.model,
        device=options.device,
        dtype=options.dtype,
        quantize=options.quantize,
        kv_dtype=options.kv_dtype,
        fp8_activations=options.fp8_activations,
        language_model_only=options.language_model_only,
        lora=options.lora,
        max_loras=options.max_loras,
        max_lora_rank=options.max_lora_rank,
        max_context=min(options.max_context or _CONTEXT, _CONTEXT),
        kv_cache_tokens=2 * _CONTEXT,
        max_running=16,
        speculate="off",
        prefix_cache=False,
        graphs=False,
        random_weights=True,
        self_test=False,
        wrap_ops=audit.wrap,
    )
