"""An encoder's rows of the table of parameters."""

from collections.abc import Sequence

from pelton_engine.model.encoder.spec import EncoderSpec, Norms
from pelton_engine.model.loading.parameters import (
    COLUMNS,
    ROWS,
    WIDTH_MULTIPLE,
    Pairing,
    Parameter,
    Piece,
    Sharding,
    Table,
    whole,
)

_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def encoder_parameters(spec: EncoderSpec, prefix: str) -> Table:
    layer = _layer(spec)
    return {
        f"{prefix}.{index}.{key}": Parameter(
            tuple(piece.under(spec.names.layer.format(index)) for piece in pieces), alternate
        )
        for index in range(spec.layers)
        for key, (pieces, alternate) in layer.items()
    }


def linear_parameters(key: str, module: str, outputs: int, inputs: int, bias: bool = True) -> Table:
    table = {key: whole(f"{module}.weight", (outputs, inputs))}
    return table | ({f"{key}_bias": whole(f"{module}.bias", (outputs,))} if bias else {})


def norm_parameters(key: str, module: str, size: int, rms: bool = False) -> Table:
    table = {key: whole(f"{module}.weight", (size,))}
    return table | ({} if rms else {f"{key}_bias": whole(f"{module}.bias", (size,))})


def _layer(spec: EncoderSpec) -> Table:
    names, hidden, width = spec.names, spec.hidden_size, spec.heads * spec.head_size
    pairing = Pairing(spec.rope_span, spec.rope_span) if spec.rope_span else None
    qkv = _pieces(names.qkv, 3, width, hidden)
    qkv[:2] = [piece._replace(pairing=pairing) for piece in qkv[:2]]
    up = _pieces(names.up, len(names.up), spec.mlp_width, hidden, Sharding(ROWS, WIDTH_MULTIPLE))
    down = _pieces([names.down], 1, hidden, spec.mlp_width, Sharding(COLUMNS, WIDTH_MULTIPLE))
    table = _projection(spec, "qkv", qkv, spec.attention_bias)
    table |= _projection(
        spec, "output", _pieces([names.output], 1, hidden, width), spec.attention_bias
    )
    table |= _projection(spec, "up", up, spec.mlp_bias)
    table |= _projection(spec, "down", down, spec.mlp_bias)

    norms = {"attention_norm": names.attention_norm, "mlp_norm": names.mlp_norm}
    if spec.norms is Norms.AROUND:
        norms |= zip(("attention_post_norm", "mlp_post_norm"), names.post_norms, strict=True)
    for key, module in norms.items():
        table |= norm_parameters(key, module, hidden, spec.rms_norms)
    if spec.head_norms:
        size = spec.head_size
        for key, module in zip(("query_norm", "key_norm"), names.head_norms, strict=True):
            table[key] = Parameter(
                (Piece(f"{module}.weight", (size,), range(size), None, pairing),)
            )
    return table


def _pieces(
    modules: Sequence[str], count: int, height: int, inputs: int, padding: Sharding | None = None
) -> list[Piece]:
    """Matrices of one height, named for their modules: each has its own, or they share one."""
    if len(modules) == count:
        return [Piece(module, (height, inputs), range(height), padding) for module in modules]
    runs = (range(i * height, (i + 1) * height) for i in range(count))
    return [Piece(modules[0], (count * height, inputs), run, padding) for run in runs]


def _projection(spec: EncoderSpec, key: str, modules: list[Piece], bias: bool) -> Table:
    """Modules that clip their inputs cannot share a GEMM."""
    if not spec.clips:
        return _matrix(spec, key, modules, bias)
    table: Table = {}
    for index, module in enumerate(modules):
        table |= _matrix(spec, f"{key}.{index}", [module], bias)
        bounds = (Piece(f"{module.name}.{bound}", (), range(1)) for bound in _BOUNDS)
        table[f"{key}.{index}_bounds"] = Parameter(tuple(bounds))
    return table


def _matrix(spec: EncoderSpec, key: str, modules: list[Piece], bias: bool) -> Table:
    alternate = key == "up" and spec.is_gated
    weights = (each._replace(name=f"{each.name}.{spec.names.weight_name}") for each in modules)
    table = {key: Parameter(tuple(weights), alternate)}
    if bias:
        table[f"{key}_bias"] = Parameter(tuple(map(_bias, modules)), alternate)
    return table


def _bias(module: Piece) -> Piece:
    padding = module.sharding if module.sharding and module.sharding.axis == ROWS else None
    name = f"{module.name}.bias"
    return module._replace(name=name, stored_shape=module.stored_shape[:1], sharding=padding)
