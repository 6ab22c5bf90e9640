"""EAGLE-3, as its authors' code saves it (midlayer.*) and as `speculators` does (layers.0.*)."""

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.drafters import trained
from pelton_engine.model.drafters.spec import DrafterSpec, Eagle3, list_layers
from pelton_engine.model.loading.parameters import Parameter, Table, whole
from pelton_engine.model.spec import ModelSpec

_READS = "eagle_aux_hidden_state_layer_ids"
_MOST_DRAFTS = 7  # each is a pass


def describe(config: Settings, target: ModelSpec) -> DrafterSpec:
    config = config.with_values(**config.section("eagle_config").values)
    config.require("use_aux_hidden_state", True)
    count = len(target.layers)
    config = config.with_values(**{_READS: config.get(_READS, [2, count // 2, count - 3])})
    reads = trained.read_inputs(config, _READS, target, first=1)
    model = trained.read_layers(config, target)
    size, head_rows = model.hidden_size, trained.read_head_rows(config, model)
    trains_embedding = config.flag("embed_requires_grad") or size != target.hidden_size
    model, table = trained.with_vocabulary(model, trains_embedding, head_rows or model.vocab_size)
    table |= list_layers(model) | _input_norms(config, len(reads), target.hidden_size)
    table["fc"] = whole("fc.weight", (size, len(reads) * target.hidden_size))
    table["hidden_norm"] = whole("layers.0.hidden_norm.weight", (size,))
    wider = (p._replace(stored_shape=(p.stored_shape[0], 2 * size)) for p in table["0.qkv"].pieces)
    table["0.qkv"] = Parameter(tuple(wider))
    method = Eagle3(config.flag("norm_before_residual"), config.flag("norm_output"))
    return DrafterSpec("EAGLE-3", method, model, table, reads, _MOST_DRAFTS, head_rows)


def _input_norms(config: Settings, count: int, size: int) -> Table:
    """Before fc: one over all the hidden states, or one over each."""
    if config.flag("norm_before_fc"):
        return {"fc_norm.0": whole("input_norm.weight", (count * size,))}
    if config.flag("fc_norm"):
        return {f"fc_norm.{i}": whole(f"fc_norm.{i}.weight", (size,)) for i in range(count)}
    return {}
