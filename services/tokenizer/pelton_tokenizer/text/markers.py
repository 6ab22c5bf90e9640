"""Find marker strings in text that arrives in pieces."""

from collections.abc import Sequence


class MarkerScanner:
    """Holds back any ending that could grow into a marker, so no part of one is passed on."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self._first_chars = {marker[0] for marker in markers}
        self._held = ""
        self.found = ""  # the last marker that was met

    def split(self, text: str, final: bool) -> tuple[str, str | None]:
        """Return the text before the first marker and that after it, or None if there is none."""
        text, self._held = self._held + text, ""
        hits = [(at, len(m)) for m in self._markers if (at := text.find(m)) >= 0]
        if hits:
            start, length = min(hits)
            self.found = text[start : start + length]
            return text[:start], text[start + length :]
        cut = len(text) if final else self._partial_marker_start(text)
        self._held = text[cut:]
        return text[:cut], None

    def _partial_marker_start(self, text: str) -> int:
        for at, char in enumerate(text):
            if char in self._first_chars:
                ending = text[at:]
                if any(marker.startswith(ending) for marker in self._markers):
                    return at
        return len(text)
