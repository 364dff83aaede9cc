"""Matching an agent's calls with the expected calls, and the totals over a suite."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from needle.evaluation.suite import Case, ExpectedCall
from needle.response import FunctionCall, WithheldCall

ABSENT = sentinel("ABSENT")  # What a predicate receives for an omitted argument.


@dataclass(frozen=True, slots=True)
class CaseResult:
    """An agent's first turn for one case.

    Attributes:
        error: Why the turn is incomplete. A case with an error is never correct.
        defaults: The default arguments by tool name. Passing one is equivalent to omitting it.
    """

    case: Case
    calls: Sequence[FunctionCall]
    withheld_calls: Sequence[WithheldCall] = ()
    seconds: float = 0.0
    error: str | None = None
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @property
    def is_correct(self) -> bool:
        is_complete = len(self.calls) == len(self.case.calls) and self.error is None
        return is_complete and all(self.match_calls(self.calls))

    def match_calls(self, calls: Sequence[FunctionCall]) -> list[bool]:
        """Return whether each call matches an expected call of its own."""
        return match_items(calls, self.case.calls, self._matches_call)

    def _matches_call(self, call: FunctionCall, expected: ExpectedCall) -> bool:
        defaults = self.defaults.get(expected.name, {})
        return call["name"] == expected.name and matches_value(
            {**defaults, **call["arguments"]}, {**defaults, **expected.arguments}
        )


def match_items[T, E](
    items: Sequence[T], expected_items: Sequence[E], is_match: Callable[[T, E], bool]
) -> list[bool]:
    """Return whether each item is in a maximum bipartite matching with `expected_items`."""
    matches: dict[int, int] = {}  # From an expected item's index to an item's index.

    def augment_matching(item_index: int, visited: set[int]) -> bool:
        for index, expected in enumerate(expected_items):
            if index not in visited and is_match(items[item_index], expected):
                visited.add(index)
                if index not in matches or augment_matching(matches[index], visited):
                    matches[index] = item_index
                    return True
        return False

    return [augment_matching(item_index, set()) for item_index in range(len(items))]


def matches_value(value: object, expected: object) -> bool:
    """Compare as JSON, where `true` is not 1. `expected` may have predicates and patterns."""
    if isinstance(expected, re.Pattern):
        return isinstance(value, str) and bool(expected.search(value))
    if callable(expected):
        return bool(expected(value))
    if isinstance(value, dict) and isinstance(expected, dict):
        keys = value.keys() | expected.keys()
        return all(matches_value(value.get(key, ABSENT), expected.get(key, ABSENT)) for key in keys)
    if isinstance(value, list) and isinstance(expected, list):
        return len(value) == len(expected) and all(map(matches_value, value, expected, strict=True))
    return value == expected and isinstance(value, bool) == isinstance(expected, bool)


@dataclass(frozen=True, slots=True)
class Score:
    """The totals over some cases. A positive case expects calls, and a negative one expects none.

    Attributes:
        false_positive_count: The negative cases in which the agent made a call.
        error_count: The cases of either kind that are not correct.
    """

    positive_count: int
    correct_positive_count: int
    negative_count: int
    false_positive_count: int
    error_count: int
    withheld_call_count: int

    @classmethod
    def from_results(cls, results: Sequence[CaseResult]) -> Score:
        positives = [result for result in results if result.case.calls]
        negatives = [result for result in results if not result.case.calls]
        return cls(
            positive_count=len(positives),
            correct_positive_count=sum(1 for result in positives if result.is_correct),
            negative_count=len(negatives),
            false_positive_count=sum(1 for result in negatives if result.calls),
            error_count=sum(1 for result in results if not result.is_correct),
            withheld_call_count=sum(len(result.withheld_calls) for result in results),
        )


def choose_threshold(results: Sequence[CaseResult], current: float) -> float | None:
    """Return the `min_confidence` with the fewest errors, the nearest to `current` among equals.

    Return `None` if no call has a confidence.
    """
    if all(call["confidence"] is None for each in results for call in _list_candidates(each)):
        return None
    thresholds = [step / 20 for step in range(20)]
    return min(thresholds, key=lambda each: (count_errors(results, each), abs(each - current)))


def count_errors(results: Sequence[CaseResult], threshold: float) -> int:
    """Return the number of failed cases under `threshold`, taking every call for a write."""

    def apply_threshold(result: CaseResult) -> CaseResult:
        calls = [c for c in _list_candidates(result) if (c["confidence"] or 0) >= threshold]
        return replace(result, calls=calls)

    return sum(not apply_threshold(result).is_correct for result in results)


def _list_candidates(result: CaseResult) -> list[FunctionCall]:
    return [*result.calls, *(call for call in result.withheld_calls if call["can_confirm"])]
