"""Log lines on standard error, as text or JSON. Nothing logged can span or forge a line."""

import json
import logging
import os
import re
import time
import traceback
from types import TracebackType
from typing import Any

LEVEL_VARIABLE = "PELTON_LOG_LEVEL"  # so that every process of a server inherits it
_PLAIN_VALUE = re.compile(r"[\w.:/-]+", re.ASCII)


def configure_logs(log_format: str) -> None:
    """Call once in each process. Loggers take named values as `extra={"fields": {...}}`."""
    handler = logging.StreamHandler()
    handler.setFormatter(LineFormatter(as_json=log_format == "json"))
    level = logging.getLevelNamesMapping()[(os.environ.get(LEVEL_VARIABLE) or "info").upper()]
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    for package in ("pelton_cli", "pelton_engine", "pelton_kernels", "pelton_tokenizer"):
        logging.getLogger(package).setLevel(level)


class LineFormatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        seconds = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        when, level = f"{seconds}.{int(record.msecs):03}Z", record.levelname.lower()
        message = record.getMessage()
        fields: dict[str, Any] = getattr(record, "fields", {})
        if record.exc_info:
            fields = {**fields, "traceback": _without_message(*record.exc_info)}
        if self._as_json:
            return json.dumps({"time": when, "level": level, "message": message, **fields})
        words = [when, level, message if message.isprintable() else json.dumps(message)]
        for name, value in fields.items():
            plain = _PLAIN_VALUE.fullmatch(str(value))
            words.append(f"{name}={value if plain else json.dumps(str(value))}")
        return " ".join(words)


def _without_message(
    kind: type[BaseException] | None, _: BaseException | None, stack: TracebackType | None
) -> str:
    """An error's message may quote what a caller sent. Its place and type cannot."""
    frames = "".join(traceback.format_tb(stack))
    return f"Traceback (most recent call last):\n{frames}{kind.__name__ if kind else ''}"
