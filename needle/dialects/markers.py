"""Control tokens, represented separately from text until the prompt is tokenized."""

import re
from collections.abc import Iterable, Set
from dataclasses import dataclass

# Precedes a control token's name in a string. Decoded text never contains a lone surrogate.
CONTROL = "\ud800"


@dataclass(frozen=True, slots=True)
class Marker:
    """A control token. A `str` is never tokenized as one, even if it contains the token's name."""

    name: str

    def __str__(self) -> str:
        """Return the form that the parser and the grammars use: `CONTROL`, then the name."""
        return CONTROL + self.name


type Piece = str | Marker


def join_pieces(pieces: Iterable[Piece]) -> str:
    """Concatenate `pieces`, with `CONTROL` before the name of each marker."""
    return "".join(map(str, pieces))


def split_markers(text: str, markers: Set[str], prefix: str = CONTROL) -> list[Piece]:
    """Split `text` into strings and markers. This is the inverse of `join_pieces`.

    A marker is a name in `markers` that follows `prefix`. With an empty `prefix`, every occurrence
    of a name is a marker, so `text` must not contain user input.
    """
    names = sorted((name for name in markers if prefix + name in text), key=len, reverse=True)
    if not names:
        return [text]
    parts = re.split(f"{prefix}({'|'.join(map(re.escape, names))})", text)
    return [Marker(part) if index % 2 else part for index, part in enumerate(parts) if part]


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate with "?". File names and JSON escapes can contain them."""
    return text.encode(errors="replace").decode()
