"""Selecting the part of a conversation that the model sees, when all of it exceeds the context."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from math import inf

from needle.errors import ContextLengthError
from needle.messages import (
    ContextWindow,
    Entry,
    GenerationRequest,
    Query,
    Results,
    RetryPrompt,
    Turn,
)
from needle.rendering import truncate_text
from needle.workers.inference.prompting.prompts import PromptEncoder, truncate_results

TRUNCATED_RESULT_CHARACTERS = 200
_UNANSWERED_QUERY_CHARACTERS = 2000  # Its length may be the reason that it got no answer.
_INTERRUPTED_TURN = Turn("(I was stopped before I could answer.)")


def fit_to_context(
    prompts: PromptEncoder, request: GenerationRequest
) -> tuple[GenerationRequest, list[int], int]:
    """Return the request with only its visible history, its tokens, and their prefix length.

    Truncation invalidates the cached KV of all later tokens. So the window moves only when too few
    tokens remain for the output, and then frees a third to a half of the context at once: first by
    truncating old results, then by dropping old entries.
    """
    history, window = request.history, request.window
    if not window or window.model_key != prompts.model_key:
        window = ContextWindow(prompts.model_key)
    may_truncate = len(history) > 1 and request.constraints.truncation == "auto"

    def count_tokens(candidate: ContextWindow) -> float:
        try:
            return len(prompts.encode(_apply_window(request, candidate))[0])
        except ContextLengthError:
            return inf

    try:
        visible_request = _apply_window(request, window)
        tokens, prefix_length = prompts.encode(visible_request)
        output_reserve = min(request.max_new_tokens, (prompts.max_length - prefix_length) // 4)
        if not may_truncate or len(tokens) + output_reserve <= prompts.max_length:
            return visible_request, tokens, prefix_length
    except ContextLengthError:
        if not may_truncate:
            raise
        prefix_length = len(
            prompts.encode_prefix(request.system, request.tools, request.sampling.thinking)
        )
    token_budget = prompts.max_length - prefix_length
    window = replace(window, first_untruncated_index=len(history) - 1)
    if count_tokens(window) > prefix_length + token_budget * 2 // 3:
        start_indices = _list_start_indices(history, window.start_index)
        candidates = [replace(window, start_index=index) for index in start_indices]
        target_length = prefix_length + token_budget // 2
        index = bisect_left(candidates, True, key=lambda each: count_tokens(each) <= target_length)
        window = candidates[min(index, len(candidates) - 1)]
    visible_request = _apply_window(request, window)
    return visible_request, *prompts.encode(visible_request)


def _apply_window(request: GenerationRequest, window: ContextWindow) -> GenerationRequest:
    return replace(
        request,
        history=_build_visible_history(request.history, window),
        window=window if window.first_untruncated_index else None,
    )


def _list_start_indices(history: Sequence[Entry], min_index: int) -> list[int]:
    """Return where a window may start: at any query, or at a later turn of the latest run."""
    query_indices = [
        index for index in range(min_index, len(history)) if isinstance(history[index], Query)
    ]
    latest_run = range(query_indices[-1] + 2 if query_indices else min_index, len(history))
    return query_indices + [index for index in latest_run if isinstance(history[index], Turn)]


def _build_visible_history(history: Sequence[Entry], window: ContextWindow) -> tuple[Entry, ...]:
    entries: list[Entry] = []
    for index, entry in enumerate(history[window.start_index :], window.start_index):
        if isinstance(entry, Query | RetryPrompt):
            if entries and isinstance(unanswered := entries[-1], Query):
                text = truncate_text(unanswered.text, _UNANSWERED_QUERY_CHARACTERS)
                entries[-1] = replace(unanswered, text=text)
            if entries and not isinstance(entries[-1], Turn):
                entries.append(_INTERRUPTED_TURN)
        elif isinstance(entry, Results):
            if all(outcome.hands_off for outcome in entry.outcomes):
                # A small model that sees a hand-off reports it instead of doing the task.
                entries.pop()
                continue
            if index < window.first_untruncated_index:
                entry = truncate_results(entry, TRUNCATED_RESULT_CHARACTERS)
        elif not entries:  # The window starts within a run, whose query is always visible.
            earlier_entries = reversed(history[:index])
            entries.append(next(each for each in earlier_entries if isinstance(each, Query)))
            entry = replace(entry, token_ids=None)
        entries.append(entry)
    return tuple(entries)
