"""The drafters that make a block of drafts in one pass.

A block is the last sampled token and a mask token for each draft. It attends to itself, and to
KV that is made from the target's hidden states.
"""

import torch
from torch import Tensor

from pelton_engine.model.decoder import layer_parts
from pelton_engine.model.drafters.spec import DFlash
from pelton_engine.model.drafters.vocabulary import DraftVocabulary
from pelton_engine.model.layers.attention import AttentionPart, QkvPart
from pelton_engine.model.layers.mlp import MlpPart
from pelton_engine.model.layers.rope import CosSinCache
from pelton_engine.model.layers.stream import Stream
from pelton_engine.model.step import StepInputs
from pelton_engine.model.weights import ModelWeights


class Block:
    def __init__(
        self,
        weights: ModelWeights,
        cos_sin: CosSinCache,
        method: DFlash,
        vocabulary: DraftVocabulary,
    ) -> None:
        self.method, self._ops, self._vocabulary = method, weights.ops, vocabulary
        self._fc = weights.matrix("fc")
        self._hidden_norm = weights.norm("hidden_norm", weights.spec.norm_eps)
        kind = _ConvolvedLayer if method.convolution_group else _Layer
        self._layers = [kind(weights, index, cos_sin) for index in range(len(weights.spec.layers))]
        self.selector = Selector(weights, method.candidates) if method.candidates else None

    def write_cache(self, hidden: Tensor, step: StepInputs) -> None:
        ops = self._ops
        context = ops.add_rms_norm(ops.linear(hidden, self._fc), None, self._hidden_norm)
        for layer in self._layers:
            layer.qkv.project(Stream(ops, context, step.groups), None, step)

    def forward(self, step: StepInputs, rows: int) -> tuple[Tensor, Tensor]:
        """Of blocks of so many rows: each draft's features and logits, the first drafts first."""
        stream = Stream(self._ops, self._vocabulary.embed(step), step.groups)
        for layer in self._layers:
            layer(stream, step, rows)
        normed = self._vocabulary.normed(stream)
        by_draft = normed.view(-1, rows, normed.shape[1])[:, self.method.first_row :].transpose(
            0, 1
        )
        features = by_draft.flatten(0, 1).contiguous()
        return features, self._vocabulary.logits(features)


class _Layer:
    def __init__(self, weights: ModelWeights, index: int, cos_sin: CosSinCache) -> None:
        qkv, attention, mlp = layer_parts(weights, index, cos_sin)
        assert isinstance(qkv, QkvPart) and isinstance(attention, AttentionPart)
        assert isinstance(mlp, MlpPart)
        self.qkv, self._attention, self._mlp = qkv, attention, mlp

    def __call__(self, stream: Stream, step: StepInputs, rows: int) -> None:
        for part in (self.qkv, self._attention, self._mlp):
            part(stream, step)


class _ConvolvedLayer(_Layer):
    """DFlash2's: each part's input and its result pass a convolution along the block."""

    def __init__(self, weights: ModelWeights, index: int, cos_sin: CosSinCache) -> None:
        super().__init__(weights, index, cos_sin)
        self._around_attention = _Convolutions(weights, f"{index}.attention_convolution")
        self._around_mlp = _Convolutions(weights, f"{index}.mlp_convolution")

    def __call__(self, stream: Stream, step: StepInputs, rows: int) -> None:
        x, after = self._around_attention.begin(stream.normed(self.qkv.norm), rows)
        stream.mixed = self.qkv.project(Stream(stream.ops, x, stream.groups), None, step)
        stream.add(_convolve(self._attention.result(stream, step), after))
        x, after = self._around_mlp.begin(stream.normed(self._mlp.norm), rows)
        stream.add(
            _convolve(self._mlp.result_of(Stream(stream.ops, x, stream.groups), None), after)
        )


class _Convolutions:
    """A weight is a learnt base for its value, plus what the row predicts for its group."""

    def __init__(self, weights: ModelWeights, key: str) -> None:
        self._ops, self._projection = weights.ops, weights.matrix(key)
        piece = weights.loader.source.table[f"{key}.base"].pieces[0]
        self._width = weights.loader.source.table[key].pieces[0].shape[0]
        taps = piece.shape[1]
        self._base = weights.vector(f"{key}.base").view(2, taps, self._width // (2 * taps), -1)

    def begin(self, x: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """Convolves x, and returns the weights for the part's result too."""
        predicted = self._ops.linear(x, self._projection)[:, : self._width]
        both = predicted.reshape(-1, rows, *self._base.shape[:3], 1) + self._base
        before, after = both.flatten(-2).unbind(2)
        return _convolve(x, before), after


def _convolve(x: Tensor, weights: Tensor) -> Tensor:
    """`weights` is [blocks, rows, taps, values]. Tap i is for the row i before."""
    blocks = x.view(*weights.shape[:2], -1)
    out = blocks * weights[:, :, 0]
    for tap in range(1, min(weights.shape[1:3])):
        out[:, tap:].addcmul_(blocks[:, :-tap], weights[:, tap:, tap])
    return out.view(x.shape)


class Selector:
    """DFlash2's: it scores a draft's likeliest tokens again, knowing the draft before."""

    def __init__(self, weights: ModelWeights, candidates: int) -> None:
        self._ops, self._candidates = weights.ops, candidates
        self._projection = weights.small_linear("selector").weight
        self._predecessors = weights.vector("predecessor")
        self._successors = weights.vector("successor")

    def prepare(self, features: Tensor, logits: Tensor) -> list[Tensor]:
        """What `rescored` needs of each row."""
        vocab_size, rank = self._successors.shape
        no_choice = torch.zeros(len(logits), dtype=torch.int32, device=logits.device)
        _, tokens, _ = self._ops.log_probabilities(
            logits[:, :vocab_size], no_choice, self._candidates
        )
        tokens = tokens.long().clamp(0, vocab_size - 1)
        projected = self._ops.linear(features, self._projection)[:, None, :rank]
        keys = self._successors[tokens] * projected
        return [tokens, logits.gather(1, tokens)[..., None], keys, logits.fill_(-torch.inf)]

    def rescored(self, prepared: list[Tensor], previous: Tensor) -> Tensor:
        """Logits in which only the candidates are finite."""
        tokens, scores, keys, logits = prepared
        scores = torch.baddbmm(scores, keys, self._predecessors[previous][..., None])
        return logits.scatter_(1, tokens, scores[..., 0])
