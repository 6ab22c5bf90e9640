"""One file a kind of drafter: `describe` turns its config.json into a `DrafterSpec`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pelton_engine.model import families
from pelton_engine.model.config.settings import Settings
from pelton_engine.model.drafters import assistant, dflash, eagle3
from pelton_engine.model.drafters.spec import DrafterSpec, SmallModel
from pelton_engine.model.loading.parameters import list_parameters
from pelton_engine.model.spec import ModelSpec

_KINDS = {"eagle3": eagle3.describe, "dflash": dflash.describe, "dflash2": dflash.describe}
_MOST_PASSES = 7  # of a small model in a step


def read_drafter(folder: Path, target: ModelSpec) -> DrafterSpec:
    """Recognises its kind, and refuses one that does not fit the target."""
    config = Settings.read(folder / "config.json")
    config.require("speculators_model_type", *_KINDS)
    drafter = _describer(config)(config, target)
    model = drafter.model
    if model.vocab_size != target.vocab_size:
        raise config.error(
            f"the drafter has {model.vocab_size} tokens and the model has {target.vocab_size}; "
            "choose one with the same vocabulary, or ngram"
        )
    default = model.hidden_size if drafter.reads else target.hidden_size
    default = config.count("backbone_hidden_size", default)
    if (size := config.count("target_hidden_size", default)) != target.hidden_size:
        raise config.error(
            f"the drafter reads a hidden size of {size} and the model has {target.hidden_size}; "
            "use one that was trained for this model"
        )
    return replace(drafter, model=model.within(target.positions))


def _describer(config: Settings) -> Callable[[Settings, ModelSpec], DrafterSpec]:
    if kind := config.get("speculators_model_type"):
        return _KINDS[kind]
    architectures = str(config.get("architectures")).lower()
    if "dflash" in architectures or config.get("dflash_config"):
        return dflash.describe
    if "eagle3" in architectures or config.get("draft_vocab_size"):
        return eagle3.describe
    return (
        assistant.describe if str(config.get("model_type")).endswith("assistant") else _small_model
    )


def _small_model(config: Settings, target: ModelSpec) -> DrafterSpec:
    """Past the length that it was trained for, it only drafts worse."""
    model = replace(families.describe(config), positions=target.positions)
    return DrafterSpec(
        "a small model", SmallModel(), model, list_parameters(model), (), _MOST_PASSES
    )
