"""What a drafter computes and what its tensors are called, as plain data."""

from dataclasses import dataclass

from pelton_engine.core.plan import MAX_DRAFTS
from pelton_engine.model.loading.parameters import Table, list_parameters
from pelton_engine.model.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class SmallModel:
    """A model of its own, which reads only the tokens."""


@dataclass(frozen=True, slots=True)
class Mtp:
    """Its layer reads fc(norm(embedding), norm(hidden)), where hidden has had its final norm."""


@dataclass(frozen=True, slots=True)
class Eagle3:
    """Its stream starts as fc(hidden states). Its first layer's QKV also reads the embedding."""

    norms_residual: bool  # the first layer's stream goes on from the hidden state's norm
    norms_output: bool  # the next pass starts from the final norm's result


@dataclass(frozen=True, slots=True)
class DFlash:
    """fc(hidden states) gives each layer its KV. One pass drafts a block from mask tokens."""

    mask_token: int
    full_is_causal: bool  # within the block, in layers with no window
    window_is_causal: bool
    first_row: int = 1  # of the block, that gives a draft; 0 if each row predicts the next token
    convolution_group: int = 0  # DFlash2: so many values share a convolution's dynamic weights
    candidates: int = 0  # DFlash2: among so many, a selector picks by the draft before


@dataclass(frozen=True, slots=True)
class Assistant:
    """Its stream starts from the embedding and the last hidden state. It reads the target's KV."""

    clusters: int = 0  # of the vocabulary, if its head is limited to a row's likeliest few
    chosen_clusters: int = 0


@dataclass(frozen=True, slots=True)
class DrafterSpec:
    """It takes the target's embedding and head where its table has none."""

    name: str
    method: SmallModel | Mtp | Eagle3 | DFlash | Assistant
    model: ModelSpec  # its layers, with the target's vocabulary
    table: Table
    reads: tuple[int, ...] = ()  # the target's layers whose results it reads
    most_drafts: int = MAX_DRAFTS
    head_rows: int | None = None  # if its head has only some of the vocabulary, which d2t names


def list_layers(model: ModelSpec) -> Table:
    """The parameters of its layers and its final norm."""
    table = list_parameters(model)
    return {key: table[key] for key in table if key not in ("embedding", "head")}
