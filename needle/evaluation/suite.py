"""Loading a suite of queries and conversations from JSON or JSON Lines."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, StringConstraints, ValidationError

from needle.errors import UsageError

MAX_BYTES = 64 << 20
_NON_WHITESPACE = re.compile(r"\S")
_REGEX_KEY = "$regex"


def _compile_patterns(value: Any) -> Any:
    """Replace each `{"$regex": pattern}` in a JSON value with the compiled pattern."""
    if isinstance(value, list):
        return [*map(_compile_patterns, value)]
    if not isinstance(value, dict):
        return value
    if _REGEX_KEY not in value:
        return {key: _compile_patterns(item) for key, item in value.items()}
    try:
        return re.compile(value[_REGEX_KEY], re.IGNORECASE)
    except (re.PatternError, TypeError) as error:
        raise ValueError(f"{value[_REGEX_KEY]!r} is not a regular expression ({error})") from None


type _Fields = Annotated[dict[str, Any], AfterValidator(_compile_patterns)]
type _Pattern = Annotated[Any, AfterValidator(lambda text: _compile_patterns({_REGEX_KEY: text}))]
type _QueryText = Annotated[str, StringConstraints(pattern=r"\S")]


class ExpectedCall(BaseModel):
    # A misspelt "arguments" would otherwise expect a call with none.
    model_config = ConfigDict(extra="forbid")

    name: str
    arguments: _Fields = {}


class Case(BaseModel):
    """A query and its expected calls, if any. `location` is its position, such as "line 3"."""

    query: _QueryText
    calls: list[ExpectedCall]
    category: str = ""
    location: str = ""


class ExpectedTurn(BaseModel):
    """One query of a conversation. docs/accuracy.md describes the fields."""

    model_config = ConfigDict(extra="forbid")

    query: _QueryText
    calls: list[ExpectedCall] | None = None
    added: list[_Fields] = []
    removed: list[_Fields] = []
    answer: list[_Pattern] = []
    answer_excludes: list[_Pattern] = []


class ConversationCase(BaseModel):
    """Queries that run in order, in one session and with the tools executed."""

    turns: list[ExpectedTurn]
    category: str = ""
    location: str = ""


class Suite(BaseModel):
    """`now` is the time of every query. A file lists `conversations` among its `cases`."""

    system: str | None = None
    now: datetime | None = None
    tools: list[dict[str, Any]] = []
    cases: list[Case] = []
    conversations: list[ConversationCase] = []


def load_suite(path: Path) -> Suite:
    """Load a file that has an object with `cases`, a list of cases, or one case per line.

    A line without a query may set `system`, `now` and `tools`. An invalid file raises `UsageError`.
    """
    suite = Suite()
    for line_number, value in _iter_json_values(path):
        if isinstance(value, list):
            value = {"cases": value}
        has_no_query = isinstance(value, dict) and "query" not in value
        if not (has_no_query and value.keys() & Suite.model_fields.keys()):
            _add_case(suite, value, path, f"line {line_number}")
            continue
        if not isinstance(cases := value.pop("cases", []), list):
            raise UsageError(f"{path}, line {line_number}: cases must be a list.")
        header = _validate_object(Suite, value, f"{path}, line {line_number}")
        suite.system = header.system or suite.system
        suite.tools += header.tools
        suite.now = header.now or suite.now
        for number, case in enumerate(cases, 1):
            _add_case(suite, case, path, f"case {number}")
    if not (suite.cases or suite.conversations):
        raise UsageError(f'{path} has no cases. A case is {{"query": "...", "calls": [...]}}.')
    return suite


def _iter_json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield the starting line number and the value of each top-level JSON value in the file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Split it.")
        text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
        decoder, line_number, start, end = json.JSONDecoder(), 1, 0, 0
        while match := _NON_WHITESPACE.search(text, end):
            line_number, start = line_number + text.count("\n", start, match.start()), match.start()
            value, end = decoder.raw_decode(text, start)
            yield line_number, value
    except json.JSONDecodeError as error:
        position = f"line {error.lineno}, column {error.colno}"
        raise UsageError(f"{path}, {position}: this is not JSON ({error.msg}).") from None
    except UnicodeError as error:
        raise UsageError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a suite.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _add_case(suite: Suite, value: object, path: Path, location: str) -> None:
    case: Case | ConversationCase
    if isinstance(value, dict) and "turns" in value:
        case = _validate_object(ConversationCase, value, f"{path}, {location}")
        suite.conversations.append(case)
    else:
        case = _validate_object(Case, value, f"{path}, {location}")
        suite.cases.append(case)
    case.location = location


def _validate_object[M: BaseModel](model_class: type[M], value: object, location: str) -> M:
    if not isinstance(value, dict):
        raise UsageError(f"{location}: a case must be an object with a query and its calls.")
    try:
        return model_class.model_validate(value)
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        is_blank = first_error["type"] == "string_pattern_mismatch"
        message = "It is blank" if is_blank else first_error["msg"]
        raise UsageError(f"{location}: {field_path}: {message}.") from None
