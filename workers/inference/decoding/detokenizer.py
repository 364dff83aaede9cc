"""Incremental conversion of generated tokens to text."""

import codecs
from collections.abc import Set

from needle.dialects.markers import CONTROL
from needle.workers.inference.tokenizer import Tokenizer


class Detokenizer:
    """A control token in `markers` becomes `CONTROL` plus its name, which no text can spell."""

    def __init__(self, tokenizer: Tokenizer, markers: Set[str]) -> None:
        self._tokenizer = tokenizer
        self._markers = markers
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def has_partial_character(self) -> bool:
        return bool(self._utf8_decoder.getstate()[0])

    def feed(self, token: int) -> str:
        """Return the text that `token` completes. A foreign control token has none."""
        name = self._tokenizer.marker_names.get(token)
        if name is None:
            return self._utf8_decoder.decode(self._tokenizer.detokenize([token]))
        return CONTROL + name if CONTROL + name in self._markers else self.get_literal_tag(token)

    def get_literal_tag(self, token: int) -> str:
        """Return the text of a token that only resembles a control token, such as an HTML tag."""
        if token not in self._tokenizer.non_special_marker_ids:
            return ""
        name = self._tokenizer.marker_names[token]
        return "" if CONTROL + name in self._markers else name
