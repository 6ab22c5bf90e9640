"""The embedding and the head. Each rank has a run of the vocabulary's rows."""

from torch import Tensor

from pelton_engine.model.layers.stream import Stream
from pelton_engine.model.loading.parameters import VOCABULARY
from pelton_engine.model.step import FULL, StepInputs, resolve_tokens
from pelton_engine.model.weights import ModelWeights


class Embedding:
    def __init__(self, weights: ModelWeights, key: str, scale: float) -> None:
        self.weight = weights.matrix(key)
        self._ops, self._ranks, self._scale = weights.ops, weights.ranks, scale
        self._rows = VOCABULARY.share(weights.spec.vocab_size, weights.ranks.size)

    def __call__(self, step: StepInputs) -> Tensor:
        if self._ranks.size == 1:
            return self._look_up(step.tokens, step)
        # The leader names the tokens, so no other rank has to sample as it does.
        tokens = resolve_tokens(step.tokens, step.pending)
        rows = self._ranks.broadcast(tokens) - self._ranks.rank * self._rows
        own_rows = rows.clamp(0, self._rows - 1)
        embeddings = self._look_up(own_rows, step).masked_fill_((rows != own_rows)[:, None], 0)
        return self._ranks.all_reduce(embeddings)

    def _look_up(self, rows: Tensor, step: StepInputs) -> Tensor:
        batch = step.groups[FULL]
        return self._ops.begin_step(rows, step.pending, self.weight, self._scale, batch)


class Head:
    def __init__(self, weights: ModelWeights, embedding: Embedding) -> None:
        spec = weights.spec
        self._ops, self._ranks, self._cap = weights.ops, weights.ranks, spec.logit_cap
        self.width = spec.vocab_size
        self.norm = weights.norm("final_norm", spec.stream_eps, spec.logit_scale)
        self.weight = embedding.weight if spec.tied_embeddings else weights.matrix("head")

    def __call__(self, stream: Stream, out: Tensor) -> None:
        if self._ranks.size == 1:
            self._ops.norm_gemm(*stream.operand(self.norm), self.weight, out)
        else:
            own = self._ops.norm_gemm(*stream.operand(self.norm), self.weight)
            shares = out.split(own.shape[1], dim=1)  # type: ignore[no-untyped-call]
            for columns, logits in zip(shares, self._ranks.all_gather(own), strict=False):
                columns.copy_(logits[:, : columns.shape[1]])
        if self._cap:
            self._ops.cap_logits(out, self._cap)


class NoHead(Head):
    """For a model that pools its hidden states."""

    def __init__(self, weights: ModelWeights, embedding: Embedding) -> None:
        spec, self._ops = weights.spec, weights.ops
        self.width, self.weight = spec.hidden_size, embedding.weight
        self.norm = weights.norm("final_norm", spec.stream_eps, spec.logit_scale)

    def __call__(self, stream: Stream, out: Tensor) -> None:
        self._ops.copy_rows(stream.normed(self.norm), out[:, : self.width], 1.0)
