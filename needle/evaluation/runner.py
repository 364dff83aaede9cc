"""Collecting an agent's first turn for each case of a suite. No tool is executed."""

import time
from collections.abc import Mapping
from typing import Any

from needle import Needle
from needle.errors import ContextLengthError
from needle.evaluation.score import CaseResult
from needle.evaluation.suite import Case


async def run_case(agent: Needle, case: Case, max_new_tokens: int) -> CaseResult:
    """Return the calls of the agent's first turn. A query that is too long is a failed case."""
    start_time = time.perf_counter()
    try:
        response = await agent.complete(case.query, max_new_tokens=max_new_tokens)
    except ContextLengthError as error:
        return CaseResult(case, [], error=str(error))
    calls = response["function_calls"]
    schemas = {call["name"]: agent.tools[call["name"]].spec.parameters for call in calls}
    truncation_error = None
    if case.calls and response["stop_reason"] == "length":
        truncation_error = f"The turn was truncated (max_new_tokens={max_new_tokens})."
    return CaseResult(
        case,
        calls,
        withheld_calls=response["withheld_calls"],
        seconds=time.perf_counter() - start_time,
        error=truncation_error,
        defaults=get_parameter_defaults(schemas),
    )


def get_parameter_defaults(schemas: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return each tool's default arguments, given its parameter schema by tool name."""
    return {
        name: {
            key: property_schema["default"]
            for key, property_schema in schema.get("properties", {}).items()
            if isinstance(property_schema, Mapping) and "default" in property_schema
        }
        for name, schema in schemas.items()
    }
