"""Whether an answer is accepted as the object that `output=` asks for."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from needle.agent.policy.grounding import GroundingIndex, parse_number
from needle.agent.policy.inputs import Validation
from needle.agent.policy.reasons import Cause, Reason
from needle.json_schema import JsonPath

MAX_RETRIES = 2
_LIMIT_KEYWORDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"


@dataclass(frozen=True, slots=True)
class Attempt:
    """One of a run's answers."""

    text: str
    validation: Validation


@dataclass(frozen=True, slots=True)
class OutputDecision:
    """With "withhold" the run has no output, and with "fail" it raises `OutputError`."""

    action: Literal["accept", "retry", "withhold", "fail"]
    reason: Reason | None = None


def format_schema_instruction(schema: Mapping[str, Any]) -> str:
    return _require_schema(schema).format_for_model()


def decide_output(
    attempts: Sequence[Attempt],
    schema: Mapping[str, Any],
    source: GroundingIndex,
    *,
    retry_count: int,
    needs_user: bool,
) -> OutputDecision:
    """Decide what to do with the last of `attempts`.

    Args:
        source: The texts of the user and of the tools.
        retry_count: The retry prompts since the query, including the one with the schema.
        needs_user: Whether a call of the previous step needs the user.
    """
    *earlier_attempts, answer = attempts
    if needs_user:  # Any object would be invented.
        return OutputDecision("withhold", Reason(Cause.QUESTION_TO_USER))
    if (error := answer.validation.error) is not None:
        if not retry_count:
            return OutputDecision("retry", _require_schema(schema))
        if retry_count <= MAX_RETRIES:
            return OutputDecision("retry", Reason(Cause.INVALID_OUTPUT, detail=error))
        detail = f"{MAX_RETRIES + 1} times. {error}"
        return OutputDecision("fail", Reason(Cause.RETRIES_EXHAUSTED, detail=detail))
    for attempt in earlier_attempts:
        error = attempt.validation.error
        if error is not None and _has_substitution(attempt, answer, schema, source):
            return OutputDecision("fail", Reason(Cause.SUBSTITUTED_OUTPUT, detail=error))
    return OutputDecision("accept")


def _require_schema(schema: Mapping[str, Any]) -> Reason:
    return Reason(Cause.SCHEMA_REQUIRED, detail=json.dumps(schema, ensure_ascii=False))


def _has_substitution(
    rejected: Attempt, accepted: Attempt, schema: Mapping[str, Any], source: GroundingIndex
) -> bool:
    """After the error that 200 exceeds the limit, a model answers with the limit."""
    accepted_values, limits = _parse_leaves(accepted.text), set(_iter_limits(schema))
    validation = rejected.validation
    for path, value in _parse_leaves(rejected.text).items():
        if not any(_is_on_path(path, error_path) for error_path in validation.error_paths):
            continue
        replacement = accepted_values.get(path)
        if (number := parse_number(value)) is not None:
            if _is_substituted_number(number, parse_number(replacement), limits, source):
                return True
        elif validation.out_of_bounds and _is_substituted_string(value, replacement, source):
            return True
    return False


def _is_substituted_string(rejected: object, accepted: object, source: GroundingIndex) -> bool:
    if not (isinstance(rejected, str) and _fold(rejected) and source.contains_exactly(rejected)):
        return False
    is_respelled = _fold(rejected) == _fold(str(accepted))
    return not (is_respelled or (accepted and source.contains_exactly(str(accepted))))


def _is_substituted_number(
    rejected: Decimal, accepted: Decimal | None, limits: set[Decimal], source: GroundingIndex
) -> bool:
    if accepted == rejected:
        return False
    if accepted in limits:  # However the user stated the value, the limit does not correct it.
        return True
    if accepted == rejected.copy_negate():
        return rejected < 0 and source.contains_number(rejected)
    # A sign may be stated in words.
    if accepted is not None and any(map(source.contains_number, (accepted, accepted.copy_abs()))):
        return False
    return source.contains(rejected) or source.contains(rejected.copy_abs())


def _is_on_path(path: JsonPath, error_path: JsonPath) -> bool:
    """An error's path may also name union members, and may be that of an enclosing object."""
    keys = [key for key in error_path if key in path]
    return tuple(keys) == path[: len(keys)] and (bool(keys) or not error_path or not path)


def _parse_leaves(text: str) -> dict[JsonPath, Any]:
    with suppress(ValueError, RecursionError):
        return dict(_iter_leaves(json.loads(text, parse_float=Decimal), ()))
    return {}


def _iter_leaves(value: Any, path: JsonPath) -> Iterator[tuple[JsonPath, Any]]:
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _iter_leaves(item, (*path, key))
    else:
        yield path, value


def _iter_limits(schema: Mapping[str, Any]) -> Iterator[Decimal]:
    """Yield each bound, and for an exclusive one the nearest values that it allows."""
    for (*_, keyword), bound in _iter_leaves(schema, ()):
        if keyword in _LIMIT_KEYWORDS and type(bound) in (int, float):
            steps = ("1", "0.1", "0.01") if "exclusive" in str(keyword) else ("0",)
            sign = 1 if "minimum" in str(keyword).lower() else -1
            yield from (Decimal(str(bound)) + sign * Decimal(step) for step in steps)


def _fold(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold())
