"""Resolving and opening paths so that no symbolic link can escape the allowed directories."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from needle.errors import ToolError

# These flags need no read permission, which the user may lack on a parent of an allowed directory.
_TRAVERSE_FLAGS = getattr(os, "O_PATH", getattr(os, "O_SEARCH", os.O_RDONLY)) | os.O_DIRECTORY
_ASCII_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


def resolve_within(path: str | os.PathLike[str], roots: Sequence[Path]) -> Path:
    """Return `path` without links or `..`. Raise `ToolError` if it is outside every root."""
    requested_path = roots[0] / os.path.expanduser(path)  # noqa: PTH111 (Path's raises on an unknown user)
    resolved_path = _match_equivalent_names(requested_path.resolve()).resolve()
    if not any(map(resolved_path.is_relative_to, roots)):
        raise ToolError(f"{path} is outside the folders that may be used.")
    return resolved_path


@contextmanager
def open_directory(directory: Path, *, create: bool = False) -> Iterator[int]:
    """Yield a descriptor of a resolved directory, for use as `dir_fd`.

    It is opened one component at a time and follows no link. So a link that was swapped in since
    `resolve_within` raises `OSError`.
    """
    descriptor = os.open(directory.anchor, _TRAVERSE_FLAGS)
    try:
        for name in directory.parts[1:]:
            try:
                child_descriptor = os.open(name, _TRAVERSE_FLAGS | os.O_NOFOLLOW, dir_fd=descriptor)
            except FileNotFoundError:
                if not create:
                    raise
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
                child_descriptor = os.open(name, _TRAVERSE_FLAGS | os.O_NOFOLLOW, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = child_descriptor
        yield descriptor
    finally:
        os.close(descriptor)


def _match_equivalent_names(path: Path) -> Path:
    """Replace each nonexistent component of `path` with the one entry that looks identical.

    macOS puts a narrow no-break space in a screenshot's name and a curly apostrophe in a device's
    name, and may store an accent as a combining character. Users type the ordinary forms.
    """
    if os.path.lexists(path):
        return path
    matched_path = Path(path.anchor)
    for name in path.parts[1:]:
        if not os.path.lexists(matched_path / name):
            with suppress(OSError):
                folded_name = _fold_name(name)
                candidates = [
                    entry.name
                    for entry in matched_path.iterdir()
                    if _fold_name(entry.name) == folded_name
                ]
                name = candidates[0] if len(candidates) == 1 else name
        matched_path /= name
    return matched_path


def _fold_name(name: str) -> str:
    """Normalize the accents, punctuation and spaces of a file name, for comparison."""
    characters = (
        unicodedata.normalize("NFC", name).translate(_ASCII_PUNCTUATION).replace("\u2026", "...")
    )
    categories = map(unicodedata.category, characters)
    return "".join(
        " " if category == "Zs" else character
        for character, category in zip(characters, categories, strict=True)
        if category != "Cf"  # Direction marks, as in a date in a right-to-left locale.
    )
