"""A runner with no model, whose tokens depend on everything that a real one's would."""

import random
import zlib
from array import array
from operator import eq
from pathlib import Path
from types import SimpleNamespace

from pelton_engine.core.plan import (
    FAILED,
    LATE,
    MAX_DRAFTS,
    PAGE_TOKENS,
    PENDING,
    Capacity,
    DrafterCapacity,
    StepResult,
    TokenLogprobs,
)
from pelton_engine.grammar.client import Grammars

VOCAB_SIZE = 64
POISON = 63  # a sequence that holds it has logits that are not finite; it is never sampled


def digest(history):
    return zlib.crc32(array("i", history).tobytes())


def next_token(history, seed):
    return FAILED if POISON in history else (digest(history) + seed) % POISON


def score(history, token, count=0):
    return TokenLogprobs(token, -float(digest(history) % 1000), [*range(count)], [-1.0] * count)


def as_seen(request, tokens, start=0):
    """Tokens from position `start` on, with a value of its image in each place that one holds."""
    seen = list(tokens)
    for image in request.images:
        for position in range(max(start, image.start), min(start + len(seen), image.end)):
            seen[position - start] = VOCAB_SIZE + image.digest[0]
    return seen


def expected_tokens(request):
    """The request's new tokens, worked out with no scheduler and no pages."""
    history = as_seen(request, [*request.prompt_ids, *request.output_ids])
    given = len(history)
    while len(history) < len(request.prompt_ids) + request.max_tokens:
        if len(history) > len(request.prompt_ids) and history[-1] in request.end_ids:
            break
        token = next_token(history, request.sampling.seed)
        if token == FAILED:
            break
        history.append(token)
    return history[given:]


def wrong_sometimes(history, seed, count, accuracy):
    """Drafts of what follows."""
    history, rng = list(history), random.Random(digest(history))
    for _ in range(count):
        right = max(0, next_token(history, seed))
        history.append(right if rng.random() < accuracy else (right + 1) % (POISON + 1))
    return history[-count:]


class FakeRunner:
    """Stores tokens where a model stores KV, and reads each history back through the pages."""

    copier = None

    def __init__(
        self,
        pages=64,
        slots=8,
        step_tokens=64,
        shared_step_tokens=32,
        overlaps=True,
        token_depth=None,
        accuracy=None,
        tower=None,
    ):
        """With an `accuracy`, it has a drafter that is right so often."""
        budgets = (step_tokens, shared_step_tokens)
        context = pages * PAGE_TOKENS
        drafter = None if accuracy is None else DrafterCapacity(MAX_DRAFTS, 0.02, False)
        self.capacity = Capacity(
            pages,
            slots,
            context,
            *budgets,
            overlaps,
            4 * slots,
            0.002,
            token_depth,
            drafter=drafter,
            tower=tower,
        )
        self.layers_done = {}  # of each image in the tower's cache
        self.accuracy, self.proposed = accuracy, {}
        self.grammars = Grammars(Path("no-checkpoint"), VOCAB_SIZE, slots)
        self.plans = []
        self.is_late = lambda request: False
        self.memory = [[None] * PAGE_TOKENS for _ in range(pages)]
        self.memories = [self.memory]  # of each kind
        self.tables, self.requests, self.last_tokens = {}, {}, {}

    def launch(self, plan):
        self.plans.append(plan)
        assert len({span.slot for span in plan.spans}) == len(plan.spans)
        tower, tokens = self.capacity.tower, sum(len(span.tokens) for span in plan.spans)
        assert tokens or plan.tower
        assert tokens <= self.capacity.step_tokens + 2 * (tower.uncut_tokens if tower else 0)
        if plan.tower:
            self._encode(plan.tower, tower)
        for admission in plan.admissions:
            assert 0 <= admission.slot < self.capacity.slots
            self.tables[admission.slot] = []
            self.requests[admission.slot] = admission.request
            self.last_tokens.pop(admission.slot, None)
        for span in plan.spans:
            self.tables[span.slot] += span.new_pages
        # Read before writing: no span may rely on what another writes in the same step.
        histories = [self._read(span.slot, span.start) for span in plan.spans]
        result = StepResult([], {}, {}, proposed=self.proposed)
        for span, history in zip(plan.spans, histories, strict=True):
            self._run(self._with_drafts(span), history, result)
        self.proposed = {
            plan.spans[i].slot: self._propose(plan, plan.spans[i], histories[i], result.tokens[i])
            for i in plan.proposals.spans
        }
        assert sum(map(len, result.tokens)) <= self.capacity.sampled_rows
        return SimpleNamespace(wait=lambda: result)

    def _encode(self, work, tower):
        done = self.layers_done = {k: v for k, v in self.layers_done.items() if k in work.kept}
        for key, image, layers in work.encodes:
            if not layers.start:
                done[key] = 0, tower.rules.tokens(image)
            assert done[key][0] == layers.start
            done[key] = layers.stop, done[key][1]
            assert sum(count < tower.layers for count, _ in done.values()) <= 1
        assert sum(tokens for _, tokens in done.values()) <= tower.cache_tokens

    def _check_images(self, request, start, end):
        for image in request.images:
            if image.start < end and start < image.end:
                tower = self.capacity.tower
                assert self.layers_done[request.cache_salt, image.key][0] == tower.layers
                assert end >= image.end or not tower.is_mutual

    def _with_drafts(self, span):
        if len(span.tokens) == 1 or span.tokens[1] != PENDING:
            return span
        drafts = self.proposed[span.slot][: len(span.tokens) - 1]
        assert len(drafts) == len(span.tokens) - 1
        return span._replace(tokens=[span.tokens[0], *drafts])

    def _propose(self, plan, span, history, sampled):
        count, seed = plan.proposals.drafts, self.requests[span.slot].sampling.seed
        assert len(history) + 1 + count <= len(self.tables[span.slot]) * PAGE_TOKENS
        first = len(history) - len(sampled) + 1  # of the drafts
        right = [*map(eq, history[first:], sampled), False].index(False)
        return wrong_sometimes(
            [*history[: first + right], sampled[right]], seed, count, self.accuracy
        )

    def _read(self, slot, length):
        history = [token for page in self.tables[slot] for token in self.memory[page]][:length]
        assert len(history) == length and None not in history
        return history

    def _run(self, span, history, result):
        request, index = self.requests[span.slot], len(result.tokens)
        end = span.start + len(span.tokens)
        assert end < len(request.prompt_ids) + request.max_tokens, "nothing follows the last token"
        self._check_images(request, span.start, end)
        for position, token in enumerate(as_seen(request, span.tokens, span.start), span.start):
            history.append(max(0, self.last_tokens[span.slot]) if token == PENDING else token)
            page = self.tables[span.slot][position // PAGE_TOKENS]
            self.memory[page][position % PAGE_TOKENS] = history[-1]
        result.tokens.append([])
        for length in range(end - span.logit_rows + 1, end + 1):
            if length < len(request.prompt_ids):
                token = request.prompt_ids[length]
                entry = score(history[:length], token, request.sampling.prompt_logprobs)
                result.prompt_logprobs.setdefault(index, []).append(entry)
                continue
            token = next_token(history[:length], request.sampling.seed)
            self.last_tokens[span.slot] = token
            result.tokens[index].append(token)
            if request.sampling.logprobs is not None:
                entry = score(history[:length], token, request.sampling.logprobs)
                result.logprobs.setdefault(index, []).append(entry)
        if request.sampling.logprobs == 0 and len(result.tokens[index]) == 1:
            result.lone_logprobs[index] = result.logprobs.pop(index)[0].logprob
        for row, token in enumerate(result.tokens[index]):
            if self.is_late(request):
                self.last_tokens[span.slot] = (token + 1) % POISON
                result.tokens[index][row] = LATE
