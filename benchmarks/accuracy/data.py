"""Load the action suites and BFCL for Needle's scorer, as a tuning and a held-out split."""

import json
import re
from pathlib import Path

from needle.evaluation.score import ABSENT, matches_value
from needle.evaluation.suite import Case, ExpectedCall, Suite, load_suite

TUNED_SUITE = "smart_home"
CATEGORIES = ("simple_python", "multiple", "parallel", "parallel_multiple", "irrelevance")
BFCL_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def list_action_suites(data_directory, *, tuned):
    """Return one split's suites. The tuning split includes this package's own cases."""
    own_suites = [_load_named_suite(Path(__file__).with_name("tuning_cases.jsonl"))]
    return [*iter_action_suites(data_directory, tuned=tuned), *(own_suites if tuned else ())]


def _load_named_suite(path):
    """Load a suite, and prefix each case's location with the name of the file."""
    suite = load_suite(path)
    for case in suite.cases:
        case.location = f"{path.stem} {case.location}"
    return suite


def iter_action_suites(data_directory, *, tuned):
    for path in sorted((data_directory / "actions").glob("*.json")):
        if (path.stem == TUNED_SUITE) == tuned:
            yield _load_named_suite(path)


def iter_bfcl_suites(data_directory, *, tuned):
    """Yield one suite per case, since each has its own tools. Even lines are the tuning split."""
    for category in CATEGORIES:
        name = f"BFCL_v4_{category}.json"
        answers_path = data_directory / "bfcl" / "possible_answer" / name
        ground_truths = (
            {a["id"]: a["ground_truth"] for a in _read_json_lines(answers_path)}
            if answers_path.exists()
            else {}
        )
        for entry in _read_json_lines(data_directory / "bfcl" / name)[0 if tuned else 1 :: 2]:
            content_by_role = {
                message["role"]: message["content"] for message in entry["question"][0]
            }
            calls = [
                ExpectedCall(name=tool, arguments=_build_predicates(arguments))
                for call in ground_truths.get(entry["id"], ())
                for tool, arguments in call.items()
            ]
            case = Case(
                query=content_by_role["user"], calls=calls, category=category, location=entry["id"]
            )
            tools = [
                {**f, "parameters": _convert_schema(f["parameters"])} for f in entry["function"]
            ]
            yield Suite(system=content_by_role.get("system"), tools=tools, cases=[case])


def _read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def _convert_schema(schema):
    converted = {**schema, "type": BFCL_TYPES.get(schema.get("type"), schema.get("type"))}
    if converted["type"] in ("any", None):
        del converted["type"]
    if "items" in schema:
        converted["items"] = _convert_schema(schema["items"])
    if "properties" in schema:
        converted["properties"] = {
            key: _convert_schema(s) for key, s in schema["properties"].items()
        }
    return converted


def _build_predicates(arguments):
    """Return a predicate per argument. BFCL lists allowed values, where "" means optional."""

    def match_any(options):
        return lambda value: (
            "" in options
            if value is ABSENT
            else any(matches_value(value, _build_matcher(o)) for o in options)
        )

    return {key: match_any(o if isinstance(o, list) else [o]) for key, o in arguments.items()}


def _build_matcher(option):
    """Return an expected value whose strings ignore case, spaces and some punctuation."""
    if isinstance(option, str):
        return lambda value: (
            isinstance(value, str) and _normalize_text(value) == _normalize_text(option)
        )
    if isinstance(option, list):
        return [_build_matcher(item) for item in option]
    return _build_predicates(option) if isinstance(option, dict) else option


def _normalize_text(text):
    return re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"')


def load_large_toolset(data_directory, tool_count=300):
    """Return `tool_count` BFCL tools, and the held-out cases that call only those tools."""
    suites = [
        suite for suite in iter_bfcl_suites(data_directory, tuned=False) if suite.cases[0].calls
    ]
    tools = {}
    for suite in *suites, *iter_bfcl_suites(data_directory, tuned=True):
        for tool in suite.tools:
            tools.setdefault(tool["name"], tool)
    tools = dict(list(tools.items())[:tool_count])
    cases = [suite.cases[0] for suite in suites]
    return [*tools.values()], [c for c in cases if all(call.name in tools for call in c.calls)]
