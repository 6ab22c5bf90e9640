"""What the start-up lines must say about how a model is being run."""

from collections.abc import Iterator

from pelton_engine.model.config.generation import GenerationConfig
from pelton_engine.model.spec import FixedScaling, ModelSpec


def model_notes(spec: ModelSpec, generation: GenerationConfig, asked: int | None) -> Iterator[str]:
    """`asked` is the value of --max-context."""
    context = spec.within(asked).positions
    if asked and asked > context:
        yield f"--max-context {asked} is above the model's context, so {context} is used"
    for scaling in spec.attention.rope.scalings if spec.attention.rope else ():
        if isinstance(scaling, FixedScaling) and 0 < scaling.beyond < context:
            yield (
                f"every position uses RoPE's factors for texts longer than {scaling.beyond} "
                f"tokens; --max-context {scaling.beyond} takes those for short texts"
            )
    if generation.ignored:
        yield f"generation_config.json sets {', '.join(generation.ignored)}, which pelton ignores"
