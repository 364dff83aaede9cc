"""The requests that each implementation receives, from the tuning or the report split."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.accuracy.data import BFCL_TYPES

LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WORK_DIRECTORY = Path(__file__).parent / ".work"
MAX_STEPS = 4
FIXED_TIME = datetime(2030, 1, 2, 12, tzinfo=UTC)  # So that every run has the same prompts.
JSON_TYPES = {**BFCL_TYPES, "any": "string"}


@dataclass(eq=False)
class AgentSpec:
    """A system prompt, tool schemas, and the function that computes the result of a call."""

    system: str | None
    tools: list[dict]
    run_tool: Callable[[str, dict], object] = lambda _, arguments: {"status": "ok", **arguments}


@dataclass
class Request:
    agent: AgentSpec
    query: str
    expected_calls: list[dict]
    expected_text: str = ""
    max_tokens: int = 160

    def is_correct(self, calls, text):
        """Return whether exactly the expected calls were made, followed by the expected text."""
        has_expected_calls = _normalize_calls(calls) == _normalize_calls(self.expected_calls)
        return has_expected_calls and bool(text.strip()) and self.expected_text in text


@dataclass
class Workload:
    """Requests that are timed as a unit.

    Attributes:
        is_warm: Whether each agent's prefix is cached before the timing starts.
        includes_llama: Whether it also runs on llama-server, which is the slowest on a CPU.
    """

    name: str
    requests: list[Request]
    is_concurrent: bool = False
    is_warm: bool = True
    includes_llama: bool = True


def _normalize_calls(calls):
    return sorted(json.dumps(call, sort_keys=True).lower() for call in calls)


def _load_action_requests(data_directory, name, split_offset):
    suite = json.loads((data_directory / "actions" / f"{name}.json").read_text())
    agent = AgentSpec(suite["system"], suite["tools"])
    cases = [case for case in suite["cases"] if len(case["calls"]) == 1][split_offset::2]
    return [Request(agent, case["query"], case["calls"]) for case in cases]


def _make_tool_schema(name, description, key):
    parameters = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    return {"name": name, "description": description, "parameters": parameters}


def _make_chain_request(split_offset):
    """Return a request for three dependent calls, each of which needs the previous result."""
    name = ["Maria", "Tomas"][split_offset]
    steps = [
        ("find_customer", "Find a customer by name.", "name", name, {"customer_id": "C-913"}),
        (
            "last_order",
            "Get a customer's last order.",
            "customer_id",
            "C-913",
            {"order_id": "R-77"},
        ),
        ("track_order", "Say where an order is.", "order_id", "R-77", {"city": "Lisbon"}),
    ]
    results = {(tool, value): result for tool, _, _, value, result in steps}
    agent = AgentSpec(
        None,
        [_make_tool_schema(*step[:3]) for step in steps],
        lambda tool, arguments: results.get(
            (tool, *map(str, arguments.values())), {"error": "not found"}
        ),
    )
    calls = [{"name": tool, "arguments": {key: value}} for tool, _, key, value, _ in steps]
    query = f"Find the customer {name}, get their last order, and track that order."
    return Request(agent, query, calls, expected_text="Lisbon")


def _load_bfcl_cases(data_directory, category, split_offset):
    lines = (data_directory / "bfcl" / f"BFCL_v4_{category}.json").read_text().splitlines()
    return [json.loads(line, object_hook=_convert_type) for line in lines[split_offset::2]]


def _convert_type(schema):
    if str(schema.get("type")) in JSON_TYPES:
        return schema | {"type": JSON_TYPES[schema["type"]]}
    return schema


def _make_long_result_request(cases):
    """Return a request whose tool result is about 2,000 tokens of filler around one fact."""
    text = " ".join(case["question"][0][0]["content"] for case in cases)[:8200]
    text = f"{text[:4000]} The door code is 4719. {text[4000:]}"
    agent = AgentSpec(
        None, [_make_tool_schema("read_file", "Read a text file.", "path")], lambda *_: text
    )
    calls = [{"name": "read_file", "arguments": {"path": "notes.txt"}}]
    return Request(agent, "Read notes.txt and tell me the door code.", calls, expected_text="4719")


def _add_distractor_tools(request, cases):
    """Return `request` with the 35 shortest tools of `cases` added, with only parameter types."""
    tools_by_name = {}
    for tool in (tool for case in cases for tool in case["function"]):
        types = {name: {"type": p["type"]} for name, p in tool["parameters"]["properties"].items()}
        tools_by_name[tool["name"]] = tool | {
            "parameters": tool["parameters"] | {"properties": types}
        }
    distractors = sorted(tools_by_name.values(), key=lambda tool: len(json.dumps(tool)))[:35]
    return replace(
        request, agent=replace(request.agent, tools=[*distractors, *request.agent.tools])
    )


def _join_requests(requests):
    *leading, last = (request.query for request in requests)
    calls = [call for request in requests for call in request.expected_calls]
    return Request(requests[0].agent, f"{', '.join(leading)} and {last}", calls)


def build_groups(data_directory: Path, *, tuning: bool) -> dict[str, list[Workload]]:
    """Return the workloads by group. Each group has a new process, so its first one is cold."""
    split_offset = 0 if tuning else 1
    smart_home = _load_action_requests(data_directory, "smart_home", split_offset)
    productivity = _load_action_requests(data_directory, "productivity", split_offset)
    simple_cases = _load_bfcl_cases(data_directory, "simple_python", split_offset)
    bfcl_cases = [
        *simple_cases,
        *_load_bfcl_cases(data_directory, "multiple", split_offset),
        *_load_bfcl_cases(data_directory, "irrelevance", split_offset),
    ]
    chat_agent = AgentSpec(None, [])
    chat_requests = [
        Request(chat_agent, case["question"][0][0]["content"], [], max_tokens=48)
        for case in bfcl_cases[-2:]
    ]
    # Every query is unique, since a repeated one would find its entire prompt cached.
    templates = "{}", "please {}", "{} now", "could you {}"
    variants = [
        replace(r, query=template.format(r.query)) for template in templates for r in smart_home
    ]
    suffixed_variants = [replace(request, query=f"{request.query}, thanks") for request in variants]
    return {
        "single": [
            Workload("one call, cold", smart_home[:1], is_warm=False),
            Workload("one call", smart_home[1::3]),
            Workload("three parallel calls", [_join_requests(smart_home[0:7:3])]),
            Workload("three-step chain", [_make_chain_request(split_offset)]),
            Workload("2,000-token result", [_make_long_result_request(bfcl_cases)]),
            Workload("40 tools", [_add_distractor_tools(smart_home[2], simple_cases)]),
            Workload("plain chat", chat_requests, includes_llama=False),
        ],
        "batch": [
            Workload("8 runs, cold", smart_home[:8], is_concurrent=True, is_warm=False),
            Workload("8 runs, warm", variants[10:18], is_concurrent=True),
            Workload(
                "8 runs, two agents",
                [*suffixed_variants[0:8:2], *productivity[0:8:2]],
                is_concurrent=True,
                includes_llama=False,
            ),
        ],
        "crowd": [
            Workload(
                "32 runs, cold",
                [replace(r, max_tokens=64) for r in variants[:32]],
                is_concurrent=True,
                is_warm=False,
            ),
            Workload(
                "32 runs, warm",
                [replace(r, max_tokens=64) for r in suffixed_variants[:32]],
                is_concurrent=True,
            ),
        ],
    }
