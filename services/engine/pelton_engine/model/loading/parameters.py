"""The one table of a model's parameters. Checking, loading, sharding and random weights read it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

from pelton_engine.model.names import DeltaNetNames, MlpNames, MoeNames, Names
from pelton_engine.model.spec import (
    Attention,
    GatedDeltaNet,
    Layer,
    Mamba2,
    Mlp,
    ModelSpec,
    Moe,
    SquaredRelu,
)

ROWS, COLUMNS = 0, 1
WIDTH_MULTIPLE = 64  # what the GPU's GEMMs take; it also keeps every row of logits aligned


class Sharding(NamedTuple):
    """Each rank has an equal share along `axis`, padded with zeros to a `multiple`."""

    axis: int
    multiple: int
    repeats: bool = False  # if there are more ranks than multiples, neighbours have the same one

    def share(self, length: int, ranks: int = 1) -> int:
        return -(-length // (ranks * self.multiple)) * self.multiple


VOCABULARY = Sharding(ROWS, WIDTH_MULTIPLE)


class Pairing(NamedTuple):
    """Stored, RoPE turns value i of a head with value i + turned / 2. The ops want neighbours.

    A stored head may also hold another piece's rows, such as a gate's, which are left out.
    """

    head_size: int
    turned: int
    kept: range | None = None  # of a stored head's rows; None is all

    def order(self, rows: int) -> list[int]:
        """For each row that the ops take, which of so many stored rows it is."""
        head, half = list(self.kept or range(self.head_size)), self.turned // 2
        head[: self.turned] = [head[i // 2 + i % 2 * half] for i in range(self.turned)]
        return [first + row for first in range(0, rows, self.head_size) for row in head]


class Piece(NamedTuple):
    """A stored tensor, or a run of its rows. Experts' matrices are stacked along a first axis."""

    name: str
    stored_shape: tuple[int, ...]
    rows: range
    sharding: Sharding | None = None  # None: every rank has all of it
    pairing: Pairing | None = None
    added_once: bool = False  # the ranks' results are summed, so all but the first have zeros
    apart: str = ""  # what expert {}'s matrix is called, if a checkpoint does not stack them
    transposed: bool = False  # a plain tensor in a file has its last two axes the other way round
    padded: bool = False  # a rank's rows are padded with zeros to WIDTH_MULTIPLE
    gain: float = 1.0  # a power of two, by which it is multiplied

    @property
    def row_axis(self) -> int:
        is_filters = self.stored_shape[1:2] == (1,)  # a convolution's: [channels, 1, taps]
        return int(len(self.stored_shape) == 3 and not is_filters)

    @property
    def shape(self) -> tuple[int, ...]:
        axis = self.row_axis
        return (*self.stored_shape[:axis], len(self.rows), *self.stored_shape[axis + 1 :])

    def share(self, ranks: int) -> tuple[int, ...]:
        """The shape that the ops take on one of so many ranks."""
        shape = list(self.shape)
        if self.sharding:
            shape[self.sharding.axis] = self.sharding.share(shape[self.sharding.axis], ranks)
        if self.pairing and self.pairing.kept:
            shape[ROWS] = shape[ROWS] // self.pairing.head_size * len(self.pairing.kept)
        return tuple(shape)

    def under(self, prefix: str) -> "Piece":
        apart = self.apart and f"{prefix}.{self.apart}"
        return self._replace(name=f"{prefix}.{self.name}", apart=apart)

    def names_apart(self) -> list[str]:
        return [self.apart.format(i) for i in range(self.stored_shape[0])] if self.apart else []


class Parameter(NamedTuple):
    pieces: tuple[Piece, ...]
    alternate: bool = False  # their outputs take turns; otherwise one piece follows another


Table = dict[str, Parameter]
_Rows = Iterator[tuple[str, Parameter]]


def list_parameters(spec: ModelSpec) -> Table:
    """By the decoder's name for each. The head is there even if it is tied."""
    names, vocabulary = spec.names, (spec.vocab_size, spec.hidden_size)
    table = {"embedding": whole(f"{names.embedding}.weight", vocabulary, VOCABULARY)}
    for index, layer in enumerate(spec.layers):
        for key, (pieces, alternate) in _layer(layer, spec.hidden_size, names):
            named = (piece.under(names.layer.format(index)) for piece in pieces)
            table[f"{index}.{key}"] = Parameter(tuple(named), alternate)
    if spec.ple_width:
        table |= _per_layer_embeddings(spec)
    table["final_norm"] = whole(f"{names.final_norm}.weight", (spec.hidden_size,))
    table["head"] = whole(f"{names.head}.weight", vocabulary, VOCABULARY)
    return table


def stored_shapes(table: Table, stored: Iterable[str] | None = None) -> dict[str, tuple[int, ...]]:
    """Experts have tensors of their own wherever the `stored` names have no stack of them."""
    pieces = [piece for row in table.values() for piece in row.pieces]
    stacks = tuple({piece.name for piece in pieces if piece.apart})
    of_stacks = stacks if stored is None else [name for name in stored if name.startswith(stacks)]
    shapes: dict[str, tuple[int, ...]] = {}
    for piece in pieces:
        if piece.apart and not any(name.startswith(piece.name) for name in of_stacks):
            shapes |= dict.fromkeys(piece.names_apart(), piece.shape[1:])
        elif piece.transposed:
            shapes[piece.name] = (piece.stored_shape[0], *piece.stored_shape[:0:-1])
        else:
            shapes[piece.name] = piece.stored_shape
    return shapes


def is_turned(stored: Sequence[int], wanted: tuple[int, ...] | None) -> bool:
    """Whether stacked experts have their inputs first, which only their shape tells."""
    return len(stored) == 3 and tuple(stored) != wanted == (stored[0], stored[2], stored[1])


def _layer(layer: Layer, hidden_size: int, names: Names) -> _Rows:
    if layer.mixer:
        yield "mixer_norm", whole(f"{names.mixer_norm}.weight", (hidden_size,))
    if isinstance(layer.mixer, Attention):
        yield from _attention(layer.mixer, hidden_size, names)
    elif isinstance(layer.mixer, Mamba2):
        yield from _mamba(layer.mixer, hidden_size, names.mamba)
    elif layer.mixer:
        yield from _deltanet(layer.mixer, hidden_size, names.deltanet)
    if layer.feed_forward:
        yield "feed_forward_norm", whole(f"{names.feed_forward_norm}.weight", (hidden_size,))
    if isinstance(layer.feed_forward, Mlp):
        yield from _mlp(layer.feed_forward, hidden_size, names.mlp)
    elif layer.feed_forward:
        yield from _moe(layer.feed_forward, hidden_size, names)
    yield from _endings(layer, hidden_size, names)


def _deltanet(part: GatedDeltaNet, hidden_size: int, names: DeltaNetNames) -> _Rows:
    heads, columns, sharding = part.value_heads, (hidden_size,), Sharding(ROWS, 1)
    keys, values = part.key_heads * part.key_size, heads * part.value_size
    qkv = (keys, keys, values)
    if len(names.inputs) == 1:
        inputs = _by_head(f"{names.inputs[0]}.weight", part.key_heads, (*qkv, values), columns)
        rates = _by_head(f"{names.rates[0]}.weight", part.key_heads, (heads, heads), columns)
    else:
        inputs = _fused(names.inputs[:1], "weight", qkv, columns, sharding)
        inputs += _fused(names.inputs[1:], "weight", (values,), columns, sharding)
        rates = _fused(names.rates, "weight", (heads, heads), columns, sharding)
    yield "deltanet", Parameter(inputs)
    yield "rates", Parameter(rates)
    yield "filters", Parameter(_fused([names.convolution], "weight", qkv, (1, part.taps), sharding))
    yield "decay_logs", whole(names.decay_logs, (heads,), sharding)
    yield "step_bias", whole(names.step_bias, (heads,), sharding)
    yield "deltanet_norm", whole(f"{names.norm}.weight", (part.value_size,))
    yield from _summed("output", names.output, (hidden_size, values), part.value_size, bias=False)


def _mamba(part: Mamba2, hidden_size: int, module: str) -> _Rows:
    heads, values, keys = part.heads, part.heads * part.head_size, part.groups * part.state_size
    by_head, by_group = Sharding(ROWS, 1), Sharding(ROWS, part.state_size, repeats=True)
    for key, suffix, columns in _tensors("mamba", hidden_size, part.bias):
        heights = (values, values, keys, keys, heads)
        gate, x, b, c, steps = _fused([f"{module}.in_proj"], suffix, heights, columns, by_head)
        b, c = (each._replace(sharding=by_group) for each in (b, c))
        yield key, Parameter((x, b, c, gate, steps._replace(padded=True)))
    for key, suffix, _ in _tensors("filters", part.taps, part.filter_bias):
        columns = (1, part.taps) if suffix == "weight" else ()
        x, b, c = _fused([f"{module}.conv1d"], suffix, (values, keys, keys), columns, by_group)
        yield key, Parameter((x._replace(sharding=by_head), b, c))
    for key, name in (("decay_logs", "A_log"), ("step_bias", "dt_bias"), ("skips", "D")):
        yield key, whole(f"{module}.{name}", (heads,), by_head)
    whole_groups = by_group._replace(multiple=values // part.groups)
    yield "mamba_norm", whole(f"{module}.norm.weight", (values,), whole_groups)
    shape = (hidden_size, values)
    yield from _summed("output", f"{module}.out_proj", shape, part.head_size, part.bias)


def _attention(attention: Attention, hidden_size: int, names: Names) -> _Rows:
    size, has_kv = attention.head_size, attention.kv_of is None
    queries, keys = attention.query_heads * size, attention.kv_heads * size
    pairing = Pairing(size, attention.rope.size) if attention.rope else None
    by_head, (key_scale, value_scale) = Sharding(ROWS, size, repeats=True), attention.kv_scales
    # A norm would undo a gain on its matrix, and so takes that gain itself.
    query_gain = 1.0 if attention.head_norms else key_scale
    value_gain = 1.0 if attention.value_norm else 1 / value_scale
    for key, suffix, columns in _tensors("qkv", hidden_size, attention.qkv_bias):
        q, k, v = _fused(names.qkv, suffix, (queries, keys, keys), columns, by_head)
        v = (k if attention.keys_as_values else v)._replace(gain=value_gain)
        kept = (k._replace(pairing=pairing, gain=1 / query_gain), v)
        q = q._replace(pairing=pairing)
        if attention.output_gate:
            q, gate = _by_head(q.name, attention.query_heads, (queries, queries), columns)
            q = q._replace(pairing=Pairing(2 * size, pairing.turned if pairing else 0, range(size)))
            yield key.replace("qkv", "output_gate"), Parameter((gate,))
        yield key, Parameter((q._replace(gain=query_gain), *(kept if has_kv else ())))
    if attention.sinks:
        yield "sinks", whole(names.sinks, (attention.query_heads,), Sharding(ROWS, 1))
    if attention.head_norms:
        for key, name in zip(
            ("query_norm", "key_norm")[: 1 + has_kv], names.head_norms, strict=False
        ):
            yield key, Parameter((Piece(f"{name}.weight", (size,), range(size), None, pairing),))
    shape = (hidden_size, queries)
    yield from _summed("output", names.output, shape, size, attention.output_bias, value_scale)


def _moe(moe: Moe, hidden_size: int, names: Names) -> _Rows:
    """Every rank has a share of each expert's width, so their loads are equal for any routing."""
    count, width, named = moe.count, moe.width, names.moe
    gate, up, down = (f"{named.expert}.{module}.weight" for module in named.apart)
    yield "router", whole(f"{named.router}.weight", (count, hidden_size))
    if size := moe.latent_size:
        yield "latent_in", whole(f"{named.latent[0]}.weight", (size, hidden_size))
        yield "latent_out", whole(f"{named.latent[1]}.weight", (hidden_size, size))
    size = size or hidden_size
    shape, sharding = (count, 2 * width, size), Sharding(1 + ROWS, WIDTH_MULTIPLE)
    gates = Piece(named.gate_up, shape, range(width), sharding, apart=gate)
    ups = gates._replace(rows=range(width, 2 * width), apart=up)
    if isinstance(moe.gating, SquaredRelu):
        ups = Piece(named.gate_up, (count, width, size), range(width), sharding, apart=up)
        yield "experts.gate_up", Parameter((ups,))
    elif named.inputs_first:
        both = Piece(named.gate_up, shape, range(2 * width), _in_pairs(1 + ROWS), transposed=True)
        yield "experts.gate_up", Parameter((both,))
    else:
        yield "experts.gate_up", Parameter((gates, ups), alternate=True)
    shape, sharding = (count, size, width), Sharding(1 + COLUMNS, WIDTH_MULTIPLE)
    downs = Piece(named.down, shape, range(size), sharding, transposed=named.inputs_first)
    yield "experts.down", Parameter((downs._replace(apart="" if named.inputs_first else down),))
    yield from _moe_vectors(moe, hidden_size, named)
    if moe.shared:
        yield from _mlp(moe.shared, hidden_size, named.shared or names.mlp)


def _moe_vectors(moe: Moe, hidden_size: int, names: MoeNames) -> _Rows:
    count = moe.count
    if moe.bias:
        yield "router_bias", whole(f"{names.router}.bias", (count,))
        yield from _expert_biases(moe, hidden_size, names)
    if moe.sigmoid:
        yield "score_bias", whole(f"{names.router}.e_score_correction_bias", (count,))
    if moe.shared_gate:
        yield "shared_gate", whole(f"{names.shared_gate}.weight", (1, hidden_size))
    if moe.gains:
        yield "experts.gains", whole(names.gains, (count,))
    if moe.own_norms:
        yield "router_norm", whole(names.router_norm, (hidden_size,))
        keys = ("experts_norm", "experts_post_norm", "shared_post_norm")
        for key, name in zip(keys, names.own_norms, strict=True):
            yield key, whole(f"{name}.weight", (hidden_size,))


def _expert_biases(moe: Moe, hidden_size: int, names: MoeNames) -> _Rows:
    """They are stacked if the matrices have their inputs first, and otherwise stored apart."""
    count, width = moe.count, moe.width
    downs = Piece(f"{names.down}_bias", (count, hidden_size), range(count), added_once=True)
    if names.inputs_first:
        gate_up = whole(f"{names.gate_up}_bias", (count, 2 * width), _in_pairs(COLUMNS))
    else:
        gate, up, down = (f"{names.expert}.{module}.bias" for module in names.apart)
        sharding = Sharding(COLUMNS, WIDTH_MULTIPLE)
        gates = Piece(f"{names.gate_up}_bias", (count, width), range(count), sharding, apart=gate)
        gate_up = Parameter((gates, gates._replace(apart=up)), alternate=True)
        downs = downs._replace(apart=down)
    yield "experts.gate_up_bias", gate_up
    yield "experts.down_bias", Parameter((downs,))


def _in_pairs(axis: int) -> Sharding:
    """For gate and up values that are stored in turn."""
    return Sharding(axis, 2 * WIDTH_MULTIPLE)


def _endings(layer: Layer, hidden_size: int, names: Names) -> _Rows:
    """What follows a layer's parts."""
    if layer.post_norms:
        for part, name in zip(("mixer", "feed_forward"), names.post_norms, strict=True):
            yield f"{part}_post_norm", whole(f"{name}.weight", (hidden_size,))
    if width := layer.ple_width:
        yield "ple_gate", whole(f"{names.ple.gate}.weight", (width, hidden_size))
        yield "ple_output", whole(f"{names.ple.output}.weight", (hidden_size, width))
        yield "ple_post_norm", whole(f"{names.ple.post_norm}.weight", (hidden_size,))
    if layer.scales_stream:
        yield "stream_scale", whole(names.stream_scale, (1,))


def _per_layer_embeddings(spec: ModelSpec) -> Table:
    names, width = spec.names.ple, spec.ple_width
    embedding = whole(f"{names.embedding}.weight", (spec.vocab_size, width), VOCABULARY)
    return {
        "ple_embedding": embedding,
        "ple_projection": whole(f"{names.projection}.weight", (width, spec.hidden_size)),
        "ple_norm": whole(f"{names.norm}.weight", (spec.layers[0].ple_width,)),
    }


def _mlp(mlp: Mlp, hidden_size: int, names: MlpNames) -> _Rows:
    heights = (mlp.width,) if isinstance(mlp.gating, SquaredRelu) else (mlp.width, mlp.width)
    for key, suffix, columns in _tensors("gate_up", hidden_size, mlp.bias):
        pieces = _fused(names.gate_up, suffix, heights, columns, Sharding(ROWS, WIDTH_MULTIPLE))
        yield key, Parameter(pieces, alternate=True)
    yield from _summed("down", names.down, (hidden_size, mlp.width), WIDTH_MULTIPLE, mlp.bias)


def _tensors(key: str, inputs: int, bias: bool) -> list[tuple[str, str, tuple[int, ...]]]:
    """Of a module: each tensor's key, the end of its name, and its shape after the rows."""
    weight = (key, "weight", (inputs,))
    return [weight, (f"{key}_bias", "bias", ())] if bias else [weight]


def _fused(
    modules: Sequence[str],
    suffix: str,
    heights: Sequence[int],
    columns: tuple[int, ...],
    sharding: Sharding,
) -> tuple[Piece, ...]:
    """A piece for each height: from a module of its own, or in turn from the only one."""
    pieces, first = [], 0
    for index, height in enumerate(heights):
        if len(modules) == 1:
            module, stored, rows = modules[0], sum(heights), range(first, first + height)
        else:
            module, stored, rows = modules[index], height, range(height)
        pieces.append(Piece(f"{module}.{suffix}", (stored, *columns), rows, sharding))
        first += height
    return tuple(pieces)


def _by_head(
    name: str, heads: int, heights: Sequence[int], columns: tuple[int, ...]
) -> tuple[Piece, ...]:
    """A piece for each height, from a tensor in which each head has its share of all in turn."""
    rows, ends = sum(heights), list(accumulate(height // heads for height in heights))
    whole = Piece(name, (rows, *columns), range(rows), Sharding(ROWS, ends[-1]))
    runs = starmap(range, pairwise([0, *ends]))
    return tuple(whole._replace(pairing=Pairing(ends[-1], 0, run)) for run in runs)


def _summed(
    key: str, module: str, shape: tuple[int, int], multiple: int, bias: bool, gain: float = 1.0
) -> _Rows:
    """A GEMM of which each rank computes a partial sum."""
    sharding = Sharding(COLUMNS, multiple)
    yield key, Parameter((Piece(f"{module}.weight", shape, range(shape[0]), sharding, gain=gain),))
    if bias:
        piece = Piece(f"{module}.bias", shape[:1], range(shape[0]), added_once=True)
        yield f"{key}_bias", Parameter((piece,))


def whole(name: str, shape: tuple[int, ...], sharding: Sharding | None = None) -> Parameter:
    return Parameter((Piece(name, shape, range(shape[0]), sharding),))
