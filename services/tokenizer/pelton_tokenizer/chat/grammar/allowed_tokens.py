"""`allowed_token_ids`, as a grammar: the engine masks tokens in no other way."""

from collections.abc import Iterable
from itertools import groupby

from pelton_common.errors import RequestError


def allowed_tokens_grammar(ids: Iterable[int], vocab_size: int) -> str:
    """It never ends, since a grammar that may end also allows the end tokens."""
    ordered = sorted(set(ids))
    if ordered[-1] >= vocab_size:
        raise RequestError(
            f"allowed_token_ids holds {ordered[-1]}, which is outside the vocabulary "
            f"of {vocab_size} tokens"
        )
    runs = ([id for _, id in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0]))
    ranges = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    # With forcing, a single allowed token would be written out without end.
    return f'%llguidance {{"no_forcing": true}}\nstart: <[{ranges}]> start'
