"""DFlash and DFlash2, as their authors' code saves them and as `speculators` does."""

from dataclasses import replace

from pelton_engine.core.plan import MAX_DRAFTS
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.drafters import trained
from pelton_engine.model.drafters.spec import DFlash, DrafterSpec, list_layers
from pelton_engine.model.loading.parameters import VOCABULARY, Table, whole
from pelton_engine.model.spec import ModelSpec


def describe(config: Settings, target: ModelSpec) -> DrafterSpec:
    config = config.with_values(**config.section("dflash_config").values)
    model = trained.read_layers(config, target, "qwen3")
    if config.get("speculators_model_type"):
        reads = trained.read_inputs(config, "aux_hidden_state_layer_ids", target, first=1)
        causal = False, not config.flag("sliding_window_non_causal")
    else:
        config = config.with_defaults(target_layer_ids=_spread(len(model.layers), target))
        reads = trained.read_inputs(config, "target_layer_ids", target, first=0)
        causal = config.flag("is_causal", False), config.flag("is_causal", True)
    first_row = 0 if config.flag("sample_from_anchor") else 1
    method = DFlash(_read_mask_token(config, model), *causal, first_row)
    model = replace(
        model,
        embedding_scale=config.positive("input_embedding_scale", 1.0),
        logit_scale=config.positive("output_multiplier", 1.0),
        logit_cap=config.number("final_logit_softcapping", 0) or None,
    )
    size, head_rows = model.hidden_size, trained.read_head_rows(config, model)
    model, table = trained.with_vocabulary(model, embedding=False, head=head_rows)
    table |= list_layers(model)
    table["fc"] = whole("fc.weight", (size, len(reads) * target.hidden_size))
    table["hidden_norm"] = whole("hidden_norm.weight", (size,))
    most = max(1, min(config.count("block_size", 16) - first_row, MAX_DRAFTS))
    drafter = DrafterSpec("DFlash", method, model, table, reads, most, head_rows)
    return _as_dflash2(drafter, method, config) if config.get("selector_rank") else drafter


def _as_dflash2(drafter: DrafterSpec, method: DFlash, config: Settings) -> DrafterSpec:
    model, group = drafter.model, config.count("conv_group_size")
    size, rank = model.hidden_size, config.count("selector_rank")
    taps = config.count("conv_kernel_size")
    table: Table = {"selector": whole("candidate_selector.hidden_projection.weight", (rank, size))}
    for role in ("predecessor", "successor"):
        table[role] = whole(f"candidate_selector.{role}_codebook", (model.vocab_size, rank))
    for index in range(len(model.layers)):
        for part in ("attention", "mlp"):
            name, key = f"layers.{index}.{part}_conv", f"{index}.{part}_convolution"
            table[f"{key}.base"] = whole(f"{name}.base_kernel", (2, taps, size))
            shape = (2 * taps * (size // group), size)
            table[key] = whole(f"{name}.kernel_projection.weight", shape, VOCABULARY)
    respelt = (*model.names.respelt, ("_codebook.weight", "_codebook"))
    return replace(
        drafter,
        name="DFlash2",
        method=replace(method, convolution_group=group, candidates=config.count("selector_top_k")),
        model=model.with_names(respelt=respelt),
        table=drafter.table | table,
    )


def _spread(count: int, target: ModelSpec) -> list[int]:
    """The layers that it reads if none are named: evenly from the second to the third last."""
    layers = len(target.layers)
    if count == 1:
        return [layers // 2]
    return [round(1 + index * (layers - 4) / (count - 1)) for index in range(count)]


def _read_mask_token(config: Settings, model: ModelSpec) -> int:
    token = config.number("mask_token_id")
    if token not in range(model.vocab_size):
        raise config.error(f"mask_token_id is {token:g}, but there are {model.vocab_size} tokens")
    return int(token)
