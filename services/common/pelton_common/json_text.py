"""Parses JSON that a request holds."""

import json
from typing import Any


def parse_json(text: str, max_depth: int) -> Any:
    """Raises ValueError, with a message that reads on from "it is"."""
    too_deep = ValueError(f"nested deeper than the limit of {max_depth} levels")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"not valid JSON: {error}") from None
    level = [value]
    for _ in range(max_depth + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return value
        inner = (item.values() if isinstance(item, dict) else item for item in containers)
        level = [item for items in inner for item in items]
    raise too_deep
