"""Draft text, labelled with the kind of prediction that produced each part of it."""

from typing import Literal

type DraftKind = Literal[
    "syntax",
    "preamble",
    "call_start",
    "call_start_after_results",
    "tool_name",
    "required_key",
    "optional_key",
    "value_from_result",
    "value_from_query",
    "copied_text",
    "arbitrary",
    "arguments_end",
    "call_end",
    "ngram8",
    "ngram4",
    "ngram3",
    "ngram2",
    "ngram1",
    "draft_model",
]

# Consecutive pieces of text, each with the kind of its first token.
type DraftSpans = list[tuple[str, DraftKind]]

# The assumed acceptance rate of each kind, until enough of its tokens have been verified.
PRIOR_ACCEPTANCE_RATES: dict[DraftKind, float] = {
    "syntax": 0.98,
    "preamble": 0.7,
    "call_start": 0.7,
    "call_start_after_results": 0.2,
    "tool_name": 0.7,
    "required_key": 0.95,
    "optional_key": 0.7,
    "value_from_result": 0.9,
    "value_from_query": 0.85,
    "copied_text": 0.6,
    "arbitrary": 0.3,
    "arguments_end": 0.8,
    "call_end": 0.7,
    "ngram8": 0.8,
    "ngram4": 0.6,
    "ngram3": 0.5,
    "ngram2": 0.4,
    "ngram1": 0.2,
    "draft_model": 0.65,
}


def get_kind_at(kind: DraftKind, offset: int) -> DraftKind:
    """Return the kind at `offset` in a span of `kind`.

    The start of a span determines the rest of it, except that copied text can end anywhere.
    """
    return kind if offset == 0 or kind == "copied_text" else "syntax"


def remove_prefix(spans: DraftSpans, prefix: str) -> DraftSpans | None:
    """Return the spans after `prefix`, or `None` if their text does not start with it."""
    if not "".join(text for text, _ in spans).startswith(prefix):
        return None
    remaining_spans: DraftSpans = []
    offset = len(prefix)
    for text, kind in spans:
        if offset < len(text):
            remaining_spans.append((text[offset:], get_kind_at(kind, offset)))
        offset = max(0, offset - len(text))
    return remaining_spans
