"""Detecting stop strings in text that arrives in chunks."""

from collections.abc import Sequence

from needle.dialects.parser import count_overlap


class StopStringMatcher:
    """Passes text through up to the first stop string, even one that spans several chunks.

    `is_matched` becomes true when a stop string is found.
    """

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.is_matched = False
        self._stop_strings = stop_strings
        self._buffer = ""

    def feed(self, text: str) -> str:
        """Add a chunk, and return the new text that certainly precedes any stop string."""
        text = self._buffer + text
        if offsets := [
            offset for stop_string in self._stop_strings if (offset := text.find(stop_string)) >= 0
        ]:
            self.is_matched, self._buffer = True, ""
            return text[: min(offsets)]
        end = len(text) - max(
            (count_overlap(text, stop_string) for stop_string in self._stop_strings), default=0
        )
        self._buffer = text[end:]
        return text[:end]

    def finish(self) -> str:
        """Return the buffered text, which was an incomplete match, at the end of the input."""
        return self._buffer
