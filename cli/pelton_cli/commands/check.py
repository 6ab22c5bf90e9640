"""The `check` subcommand: says what serving a model here would take, and reads no weights."""

import argparse
from operator import mul

from pelton_cli.options.flags import options_from
from pelton_common.checkpoint import TOKENIZER_FILES, find_checkpoint
from pelton_common.retrieval import EMBED, Retrieval, read_retrieval
from pelton_engine.core.copies import TierSizes
from pelton_engine.estimate import Estimate, estimate, estimate_retrieval
from pelton_engine.options import EngineOptions
from pelton_engine.self_test import run_self_test
from pelton_tokenizer.chat.capabilities import Capabilities
from pelton_tokenizer.chat.template import load_templates
from pelton_tokenizer.text.prompts import PromptBuilder
from pelton_tokenizer.text.vocabulary import Vocabulary


def check(args: argparse.Namespace) -> None:
    retrieval = read_retrieval(find_checkpoint(args.model))
    lines = _of_retrieval(args, retrieval) if retrieval else _of_generation(args)
    print(f"pelton can serve {args.model}, if its weights, which were not read, are sound")
    for label, text in lines:
        print(f"  {label:<11}{text}", flush=True)
    if args.kernels:
        print("Testing its kernels on random weights ...", flush=True)
        print(run_self_test(options_from(args, EngineOptions)))
        print("The kernels passed their self-test.")


def _of_generation(args: argparse.Namespace) -> list[tuple[str, str]]:
    found = estimate(options_from(args, EngineOptions))
    folder = find_checkpoint(args.model, TOKENIZER_FILES)
    templates = load_templates(folder, args.chat_template, Vocabulary(folder).named_tokens)
    plain, with_tools = (Capabilities(template) if template else None for template in templates)
    context = f"{_size(found.context * found.token_bytes)} for {found.context:,} tokens"
    return [
        ("device", f"{found.device}, {found.dtype}; {_size(found.free_bytes)} free"),
        ("weights", _size(found.weight_bytes)),
        *([("adapters", _size(found.adapter_bytes))] if found.adapter_bytes else []),
        ("context", context),
        ("KV cache", _cache(found)),
        *_tiers(found.tiers),
        ("tools", _tools(with_tools)),
        ("reasoning", _reasoning(plain)),
        *(("note", note) for note in found.notes),
    ]


def _of_retrieval(args: argparse.Namespace, retrieval: Retrieval) -> list[tuple[str, str]]:
    found = estimate_retrieval(options_from(args, EngineOptions), retrieval)
    PromptBuilder(find_checkpoint(args.model, TOKENIZER_FILES), args.chat_template)
    if retrieval.task == EMBED:
        dimensions = min(found.width, retrieval.dimensions or found.width)
        how = f"in {dimensions:,} dimensions, by {retrieval.pooling} pooling"
        how += ", normalized" if retrieval.normalizes else ""
    else:
        how = "with scores from 0 to 1" if retrieval.sigmoid else "with logits as scores"
    return [
        ("device", f"{found.device}, {found.dtype}; {_size(found.free_bytes)} free"),
        ("weights", _size(found.weight_bytes)),
        (f"{retrieval.task}s", f"up to {found.context:,} tokens, {how}"),
        ("prompts", ", ".join(name for name, text in retrieval.prompts.items() if text) or "none"),
    ]


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def _cache(found: Estimate) -> str:
    size = f"{_size(found.cache_tokens * found.token_bytes)}, about {found.cache_tokens:,} tokens"
    if not found.token_bytes:
        return "only that of the windows, below"
    if found.cache_tokens >= found.context:
        return size
    return f"{size}, which then caps the context; --kv-cache-tokens sets it"


def _tiers(sizes: TierSizes) -> list[tuple[str, str]]:
    host = sum(map(mul, sizes.host_units, sizes.unit_bytes))
    tiers = [("KV host", host), ("KV disk", sizes.disk_bytes)]
    return [(label, f"up to {size / 2**30:.3g} GiB") for label, size in tiers if size]


def _tools(capabilities: Capabilities | None) -> str:
    if capabilities is None:
        return "none, and no chats: there is no chat template, so give --chat-template FILE"
    if not capabilities.takes_tools:
        return "none: the chat template shows them in no form that pelton reads"
    return f"in the form of {capabilities.parser.name}"


def _reasoning(capabilities: Capabilities | None) -> str:
    if capabilities and (thinking := capabilities.parser.thinking):
        switch = "; the template can turn it off" if capabilities.can_stop_thinking else ""
        return f"from {thinking.opening.strip()} to {thinking.closing.strip()}{switch}"
    return (
        "in a form that pelton does not read"
        if capabilities and capabilities.keeps_reasoning
        else "none"
    )
