"""What the start-up lines must say about how a model is being run."""

from collections.abc import Iterator

from pelton_engine.model.config.generation import GenerationConfig
from pelton_engine.model.spec import ModelSpec


def model_notes(spec: ModelSpec, generation: GenerationConfig, asked: int | None) -> Iterator[str]:
    """`asked` is the value of --max-context."""
    context = spec.within(asked).positions
    if asked and asked > context:
        yield f"--max-context {asked} is above the model's context, so {context} is used"
    ropes = (each.rope for each in spec.attentions.values() if each.rope)
    if ignored := sorted({key for rope in ropes for key in rope.ignored}):
        yield f"RoPE's {', '.join(ignored)} in config.json has no effect, as in transformers"
    if generation.ignored:
        yield f"generation_config.json asks for {', '.join(generation.ignored)}, which pelton lacks"
