"""What the towers' descriptions share."""

from pelton_engine.model.config.settings import Settings
from pelton_engine.model.spec import ModelSpec
from pelton_engine.model.vision.spec import PatchRope, TowerNames


def image_token(config: Settings, model: ModelSpec, default: int) -> int:
    key = "image_token_id" if config.get("image_token_id") else "image_token_index"
    if (token := config.count(key, default)) >= model.vocab_size:
        raise config.error(f"the image token {token} is outside the vocabulary")
    return token


def under_any_root(*modules: str, unused: tuple[str, ...] = ()) -> TowerNames:
    """These modules may be stored at the top, under `model`, or under its language model."""
    roots = tuple(f"{module}." for module in modules)
    parents = ("model.language_model.", "model.")
    return TowerNames(roots, tuple((p + root, root) for root in roots for p in parents), unused)


def axial_rope(vision: Settings, head_size: int, theta: float, axes: tuple[int, int]) -> PatchRope:
    """Half of a head's pairs turn with each axis, and both halves have the same speeds."""
    quarter = head_size // 4
    pairs = tuple((axis, pair / quarter) for axis in axes for pair in range(quarter))
    return PatchRope(patch_theta(vision, head_size, theta), pairs)


def patch_theta(vision: Settings, head_size: int, default: float) -> float:
    if head_size % 4:
        raise vision.error(f"RoPE on two axes cannot turn the tower's heads of {head_size}")
    rope = vision.section("rope_parameters")
    rope.require("rope_type", "default", "axial")
    return rope.positive("rope_theta", vision.positive("rope_theta", default))
