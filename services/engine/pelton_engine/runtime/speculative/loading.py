"""Loads the chosen drafter. Only the first rank runs it, and holds all of its weights."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from pelton_common.checkpoint import find_checkpoint
from pelton_common.errors import CheckpointError, StartupError
from pelton_engine.core.plan import DrafterCapacity
from pelton_engine.model.decoder import Decoder
from pelton_engine.model.drafters.blocks import Block
from pelton_engine.model.drafters.chains import (
    AssistantChain,
    Clusters,
    Eagle3Chain,
    MtpChain,
    SmallModelChain,
)
from pelton_engine.model.drafters.choice import Choice, choose_drafter
from pelton_engine.model.drafters.spec import (
    Assistant,
    DFlash,
    DrafterSpec,
    Eagle3,
    Mtp,
    SmallModel,
)
from pelton_engine.model.drafters.vocabulary import DraftVocabulary, Target
from pelton_engine.model.layers.rope import CosSinCache
from pelton_engine.model.layers.stream import HiddenStates
from pelton_engine.model.loading.checkpoint import Checkpoint
from pelton_engine.model.loading.files import open_weights, weight_files
from pelton_engine.model.loading.loader import Loader
from pelton_engine.model.loading.random_weights import RandomWeights
from pelton_engine.model.loading.source import WeightSource
from pelton_engine.model.ranks import Ranks
from pelton_engine.model.weights import ModelWeights
from pelton_engine.options import EngineOptions
from pelton_engine.runtime import device as devices
from pelton_engine.runtime.cache.kv_cache import KvCache
from pelton_engine.runtime.memory import free_bytes
from pelton_engine.runtime.preflight import weight_bytes
from pelton_engine.runtime.sampling.sampler import Sampler
from pelton_engine.runtime.speculative.drafters import (
    AssistantDrafter,
    BlockDrafter,
    ChainDrafter,
    Drafter,
    DrafterParts,
)
from pelton_engine.runtime.speculative.passes import Passes
from pelton_engine.runtime.speculative.recordings import Recordings
from pelton_kernels.ops import GraphCapturer
from pelton_kernels.weights import Format

DEFAULT_SHARE = 0.25  # of the memory that the target leaves: the most for an unasked drafter


class DrafterLoader:
    """It checks the drafter's files before the target loads, and loads them after."""

    def __init__(self, target: WeightSource, options: EngineOptions, ranks: Ranks) -> None:
        self._target, self._options, self._ranks = target, options, ranks
        self._device, self._dtype = devices.choose_device(options)
        self.choice = choose_drafter(options, target.folder, target.spec)
        self._source: WeightSource | None = None
        self._hidden = torch.empty(0)
        if not (drafter := self.choice.drafter):
            return
        if self.choice.is_default:
            if lack := self._open_default(drafter):
                note = f"drafts come from n-grams, since {lack}"
                self.choice = Choice(notes=(*self.choice.notes, note))
        elif self._fits(1):
            self._source = self._open(drafter)
        else:
            raise StartupError(
                f"the drafter's {self.choice.weight_bytes(options) / 1e9:,.1f} GB do not fit "
                "beside the model; use --speculate ngram"
            )

    @property
    def capacity(self) -> DrafterCapacity | None:
        if not (drafter := self.choice.drafter):
            return None
        target = self._target.spec
        step_share = target.step_parameters / target.stored_parameters
        step_bytes = step_share * weight_bytes(target, self._target.quantization, self._options)
        own_bytes = drafter.model.step_parameters * (4 if self._dtype is torch.float32 else 1)
        in_one_pass = isinstance(drafter.method, DFlash)
        return DrafterCapacity(drafter.most_drafts, own_bytes / step_bytes, in_one_pass)

    def hidden_states(self, rows: int) -> dict[int, HiddenStates]:
        """The target's parts that copy them. Every rank has those, so all keep the same rows."""
        if not (drafter := self.choice.drafter):
            return {}
        size, scale = self._target.spec.hidden_size, self._target.spec.residual_scale
        shape = (rows, len(drafter.reads) * size)
        self._hidden = torch.empty(shape, dtype=self._dtype, device=self._device)
        of_every_row = not isinstance(drafter.method, Assistant)
        return {
            layer: HiddenStates(self._hidden[:, i * size : (i + 1) * size], scale, of_every_row)
            for i, layer in enumerate(drafter.reads)
        }

    def load(
        self,
        decoder: Decoder,
        cos_sin: CosSinCache,
        cache: KvCache,
        sampler: Sampler,
        capturer: GraphCapturer | None,
    ) -> Drafter:
        drafter, source = self.choice.drafter, self._source
        if not drafter or not source or self._ranks.rank:
            return Drafter()
        loader = Loader(source, decoder.ops, self._device, self._dtype, self._format())
        # A small model is narrow, so rounding its activations too would cost it more.
        if devices.is_hopper(self._device) and not isinstance(drafter.method, SmallModel):
            in_fp8 = Format.PLAIN, Format.FP8_GROUPS
            loader = replace(loader, multiplied_in_fp8=in_fp8, multiplies_all=True)
        weights, method = ModelWeights(loader, Ranks()), drafter.method
        first_layer = None if isinstance(method, Assistant) else len(self._target.spec.layers)
        passes = Passes(drafter.model, first_layer, cache, decoder.ops)
        parts = DrafterParts(self._hidden, passes, sampler, Recordings(capturer, self._device))
        layers = len(drafter.model.attentions)
        if isinstance(method, SmallModel):
            return ChainDrafter(parts, SmallModelChain(weights, cos_sin), layers)
        target = self._borrow(drafter, decoder, replace(loader, source=self._target))
        vocabulary = DraftVocabulary(weights, target, self._head_tokens(drafter, source.folder))
        match method:
            case Mtp():
                return ChainDrafter(parts, MtpChain(weights, cos_sin, target, vocabulary), layers)
            case Eagle3():
                return ChainDrafter(
                    parts, Eagle3Chain(weights, cos_sin, method, vocabulary), layers
                )
            case DFlash():
                return BlockDrafter(parts, Block(weights, cos_sin, method, vocabulary))
            case Assistant():
                clusters = self._clusters(weights, method) if method.clusters else None
                chain = AssistantChain(weights, cos_sin, target, vocabulary, clusters)
                return AssistantDrafter(parts, chain)

    def _open_default(self, drafter: DrafterSpec) -> str | None:
        """Or else says why not."""
        try:
            source = self._open(drafter)
        except CheckpointError:
            return "the checkpoint's MTP head is missing or unusable; --speculate mtp says why"
        if not self._fits(DEFAULT_SHARE):
            return "the MTP head would take much of the free memory; --speculate mtp uses it anyway"
        self._source = source
        return None

    def _fits(self, share: float) -> bool:
        """In that share of what the target will leave, on every rank."""
        target, options = self._target, self._options
        gpus = options.tensor_parallel if self._device.type == "cuda" else 1
        taken = weight_bytes(target.spec, target.quantization, options) / gpus
        fits = self.choice.weight_bytes(options) <= share * (free_bytes(self._device) - taken)
        return bool(self._ranks.least(int(fits)))

    def _open(self, drafter: DrafterSpec) -> WeightSource:
        devices.check_support(drafter.model, self._options, self._device)
        folder, is_random = self._target.folder, self._options.random_weights
        if self.choice.model:
            folder = find_checkpoint(self.choice.model, weights=not is_random)
        kind = RandomWeights if is_random else Checkpoint
        return kind(folder, drafter.model, drafter.table)

    def _format(self) -> Format:
        """A drafter changes no output, so it is rounded to half the size."""
        if self._dtype is torch.float32:
            return Format.PLAIN
        return Format.FP8_GROUPS if self._device.type == "cuda" else Format.INT8

    def _borrow(self, drafter: DrafterSpec, decoder: Decoder, whole: Loader) -> Target:
        """A copy where the target's own is sharded, or a head that is larger than it need be."""
        embedding = head = None
        is_whole, spec = self._ranks.size == 1, whole.source.spec
        if "embedding" not in drafter.table:
            embedding = decoder.embedding.weight if is_whole else whole.matrix("embedding")
        if "head" not in drafter.table:
            head = decoder.head.weight
            if not is_whole or (head.format is Format.PLAIN and whole.format is not Format.PLAIN):
                head = whole.head("embedding" if spec.tied_embeddings else "head")
        return Target(embedding, head, decoder.head.norm)

    def _head_tokens(self, drafter: DrafterSpec, folder: Path) -> Tensor | None:
        """d2t is each token less its row."""
        if drafter.head_rows is None:
            return None
        tokens = self._read_integers(folder, "d2t", drafter.head_rows)
        tokens += torch.arange(len(tokens), device=self._device)
        if tokens.min() < 0 or tokens.max() >= drafter.model.vocab_size:
            raise CheckpointError(f"{folder}: the drafter's head names tokens that do not exist")
        return tokens

    def _clusters(self, weights: ModelWeights, method: Assistant) -> Clusters:
        folder, count = weights.loader.source.folder, weights.spec.vocab_size
        ordering = self._read_integers(folder, "masked_embedding.token_ordering", count)
        return Clusters(weights, method, ordering)

    def _read_integers(self, folder: Path, name: str, count: int) -> Tensor:
        if self._options.random_weights:
            return torch.zeros(count, dtype=torch.long, device=self._device)
        for file in map(open_weights, weight_files(folder)):
            if name in set(file.keys()) and file.get_slice(name).get_shape() == [count]:
                values: Tensor = file.get_tensor(name)
                return values.to(self._device, torch.long, copy=True)
        raise CheckpointError(f"{folder}: the weights lack {name}, with {count} entries")
