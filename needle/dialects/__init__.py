"""Dialects: the prompt format, grammar and tool call parser of each model family.

This package does no I/O and does not import MLX.
"""

from collections.abc import Set

from needle.dialects.base import Dialect
from needle.dialects.gemma4 import Gemma4
from needle.dialects.gpt_oss import GptOss
from needle.dialects.lfm2 import LFM2
from needle.dialects.llama3 import Llama3
from needle.dialects.markers import Marker
from needle.dialects.mistral import Mistral
from needle.dialects.parser import Framing
from needle.dialects.qwen import Qwen
from needle.dialects.qwen_xml import QwenXML
from needle.dialects.smollm2 import SmolLM2
from needle.dialects.smollm3 import SmolLM3
from needle.dialects.templated import Templated
from needle.errors import ModelLoadError, UsageError

__all__ = [
    "DIALECTS",
    "Dialect",
    "Framing",
    "Marker",
    "Templated",
    "get_dialect_class",
    "select_dialect",
]

DIALECTS: dict[str, type[Dialect]] = {
    dialect_class.name: dialect_class
    for dialect_class in (SmolLM2, SmolLM3, Qwen, QwenXML, Llama3, Gemma4, Mistral, LFM2, GptOss)
}


def get_dialect_class(dialect: object) -> type[Dialect]:
    """Return the class for a `dialect=` option, which is a name or a subclass of `Dialect`."""
    if isinstance(dialect, type) and issubclass(dialect, Dialect):
        return dialect
    if not isinstance(dialect, str) or dialect not in DIALECTS:
        raise UsageError(
            f"dialect must be a subclass of Dialect or one of {', '.join(DIALECTS)}, "
            f"not {dialect!r}."
        )
    return DIALECTS[dialect]


def select_dialect(
    template: str, markers: Set[str], dialect_class: type[Dialect] | None = None
) -> Dialect | None:
    """Instantiate `dialect_class`, or else the first dialect that matches the model.

    Args:
        template: The model's chat template.
        markers: The names of the tokenizer's control tokens.

    Returns:
        The dialect, or `None` if `dialect_class` is `None` and no dialect matches.

    Raises:
        ModelLoadError: If `dialect_class` requires a token that is not in `markers`.
    """
    if dialect_class is None:
        for candidate in DIALECTS.values():
            if candidate.fits(template) and not _list_missing_markers(candidate, markers):
                return candidate(template, markers)
        return None
    if missing_markers := _list_missing_markers(dialect_class, markers):
        raise ModelLoadError(
            f"The {dialect_class.__name__} dialect needs the token {missing_markers[0]}, which "
            "this model's tokenizer lacks. Pass a different dialect, or omit dialect=."
        )
    return dialect_class(template, markers)


def _list_missing_markers(dialect_class: type[Dialect], markers: Set[str]) -> list[str]:
    return [marker.name for marker in dialect_class.needs if marker.name not in markers]
