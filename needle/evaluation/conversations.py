"""Running a conversation with its tools, and judging each turn by the state and the answer.

A turn is judged by the change that it makes, so that an earlier failure does not count again.
"""

import json
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from needle import Needle
from needle.errors import ContextLengthError, UsageError, describe_error
from needle.evaluation.runner import get_parameter_defaults
from needle.evaluation.score import ABSENT, CaseResult, match_items, matches_value
from needle.evaluation.suite import Case, ConversationCase, ExpectedTurn
from needle.rendering import to_jsonable
from needle.response import Response

type Row = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class App:
    """The functions of a tools file that create one conversation's `deps`, and list its rows."""

    create_deps: Callable[[], object] | None = None
    get_state: Callable[[Any], Iterable[Row]] | None = None

    @classmethod
    def from_module(cls, module: object) -> App:
        return cls(getattr(module, "create_deps", None), getattr(module, "get_state", None))


@dataclass(frozen=True, slots=True)
class TurnResult:
    """`problems` is empty if the turn is correct. `response` is `None` if its run failed."""

    location: str
    turn: ExpectedTurn
    response: Response | None
    problems: Sequence[str]
    seconds: float


async def run_conversation(
    agent: Needle, app: App, case: ConversationCase, max_new_tokens: int
) -> list[TurnResult]:
    deps, session = _call_app(app.create_deps), agent.session()
    defaults = get_parameter_defaults({n: tool.spec.parameters for n, tool in agent.tools.items()})

    async def respond(query: str) -> Response:
        return await session.run(query, deps=deps, max_new_tokens=max_new_tokens)

    return await judge_conversation(case, respond, app, deps, defaults)


async def judge_conversation(
    case: ConversationCase,
    respond: Callable[[str], Awaitable[Response]],
    app: App,
    deps: object,
    defaults: Mapping[str, Mapping[str, Any]],
) -> list[TurnResult]:
    """Pass each query to `respond`, whose tools change `deps`. `defaults` is as in `CaseResult`."""
    results, state = [], _snapshot_state(app, deps)
    for number, turn in enumerate(case.turns, 1):
        start_time, previous_state = time.perf_counter(), state
        try:
            response = await respond(turn.query)
            problems = [*_iter_response_problems(turn, response, defaults)]
        except ContextLengthError as error:
            response, problems = None, [str(error)]
        seconds, state = time.perf_counter() - start_time, _snapshot_state(app, deps)
        problems += _iter_row_problems("added", state - previous_state, turn.added)
        problems += _iter_row_problems("removed", previous_state - state, turn.removed)
        location = f"{case.location}, turn {number}"
        results.append(TurnResult(location, turn, response, problems, seconds))
    return results


def _call_app(function: Callable[..., Any] | None, *arguments: object) -> Any:
    try:
        return function(*arguments) if function else None
    except Exception as error:
        name = getattr(function, "__name__", "A function")
        raise UsageError(f"{name} of the tools file failed: {describe_error(error)}") from None


def _snapshot_state(app: App, deps: object) -> Counter[str]:
    """Return the rows as JSON, which a tool cannot change afterwards."""
    rows = [*map(to_jsonable, _call_app(app.get_state, deps) or ())]
    if not all(isinstance(row, dict) for row in rows):
        raise UsageError("get_state of the tools file must return a list of dicts.")
    return Counter(json.dumps(row, sort_keys=True, ensure_ascii=False) for row in rows)


def _iter_row_problems(verb: str, change: Counter[str], expected: Sequence[Row]) -> Iterator[str]:
    def has_fields(row: Row, fields: Row) -> bool:
        return all(matches_value(row.get(key, ABSENT), value) for key, value in fields.items())

    rows = [*map(json.loads, change.elements())]
    for row, is_expected in zip(rows, match_items(rows, expected, has_fields), strict=True):
        if not is_expected:
            yield f"Unexpectedly {verb}: {row}"
    matches = match_items(expected, rows, lambda fields, row: has_fields(row, fields))
    for fields, is_found in zip(expected, matches, strict=True):
        if not is_found:
            yield f"Not {verb}: {fields}"


def _iter_response_problems(
    turn: ExpectedTurn, response: Response, defaults: Mapping[str, Mapping[str, Any]]
) -> Iterator[str]:
    text = response["text"]
    if response["stop_reason"] != "done":
        yield f"The run stopped with stop_reason={response['stop_reason']!r}."
    elif not text.strip():
        yield "There is no answer."
    elif text.strip() == turn.query.strip():
        yield "The answer repeats the query."
    for pattern in turn.answer:
        if not pattern.search(text):
            yield f"The answer lacks {pattern.pattern!r}."
    for pattern in turn.answer_excludes:
        if pattern.search(text):
            yield f"The answer has {pattern.pattern!r}."
    if turn.calls is not None:
        calls = [call for call in response["calls"] if call["status"] == "ok"]
        case = Case(query=turn.query, calls=turn.calls)
        if not CaseResult(case, calls, defaults=defaults).is_correct:
            yield f"Expected the calls {[(call.name, call.arguments) for call in turn.calls]}"
