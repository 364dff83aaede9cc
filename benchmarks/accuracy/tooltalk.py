"""ToolTalk: each assistant turn is generated after the true history, with the true results."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime

from needle import Needle, Tool
from needle.evaluation.score import ABSENT
from needle.messages import Call, GenerationResult, Query, Text
from needle.model import Model

MAX_STEPS = 3
MAX_NEW_TOKENS = 200
_MIN_SHARED_WORDS = 0.5  # Of the true words, in an argument that is free text.


@dataclass
class Case:
    """`turns` alternate, and end with the assistant's turn that is to be generated."""

    location: str
    tools: list[dict]
    facts: dict
    turns: list[dict]

    @property
    def expected_calls(self):
        return self.turns[-1].get("calls", [])

    @property
    def now(self):
        return datetime.fromisoformat(self.facts["timestamp"]).replace(tzinfo=UTC)

    @property
    def system(self):
        facts = (f"The user's {k} is {v}." for k, v in self.facts.items() if k != "timestamp")
        return " ".join(["You are a helpful assistant.", *facts])


def load_conversations(data_directory, *, tuned):
    """Return the cases of each conversation. Every third conversation is held out."""
    data = json.loads((data_directory / "tooltalk" / "tooltalk.json").read_text())
    conversations = []
    for index, conversation in enumerate(data["conversations"]):
        if (index % 3 == 2) != tuned:
            tools = [t for name in sorted(conversation["suites"]) for t in data["suites"][name]]
            turns = _merge_turns(conversation["turns"])
            conversations.append(
                [
                    Case(f"{conversation['name']} {end}", tools, conversation["facts"], turns[:end])
                    for end in range(2, len(turns) + 1, 2)
                ]
            )
    return conversations


def _merge_turns(turns):
    """Return turns that start with the user's and alternate."""
    merged = []
    for turn in turns:
        if merged and merged[-1]["role"] == turn["role"]:
            merged[-1] = turn | {
                "text": f"{merged[-1]['text']} {turn['text']}",
                "calls": merged[-1].get("calls", []) + turn.get("calls", []),
            }
        elif merged or turn["role"] == "user":
            merged.append(turn)
    return merged


def matches_call(call, expected):
    """Compare the true arguments only. Text of several words need only share half of them."""
    return call["name"] == expected["name"] and all(
        _matches_argument(call["arguments"].get(name, ABSENT), value)
        for name, value in expected["arguments"].items()
    )


def _matches_argument(value, expected):
    if isinstance(value, list) and isinstance(expected, list):
        return sorted(map(str, value)) == sorted(map(str, expected))
    if not (isinstance(value, str) and isinstance(expected, str)):
        return value == expected
    words, expected_words = (set(re.findall(r"\w+", each.casefold())) for each in (value, expected))
    if " " in expected and re.search(r"[^\W\d]", expected):
        return len(words & expected_words) >= _MIN_SHARED_WORDS * len(expected_words)
    return value.casefold() == expected.casefold()


class _HistoryModel(Model):
    """Plays the true turns before the last, and leaves that one to `model`."""

    needs_grounding = property(lambda self: self.is_live)
    supports_scoring = property(lambda self: self.is_live)

    def __init__(self, model, case):
        self.is_live = False
        self._model, self._case = model, case

    async def generate(self, request, send):
        if self.is_live:
            return await self._model.generate(request, send)
        turn = self._case.turns[2 * sum(isinstance(e, Query) for e in request.history) - 1]
        calls = turn.get("calls", [])[len(request.get_entries_since_query()) // 2 :]
        await send(Call(calls[0]["name"], calls[0]["arguments"]) if calls else Text(turn["text"]))
        return GenerationResult()

    async def score(self, request):
        return await self._model.score(request)


async def predict_turn(model, case):
    """Return the last turn's response. A call that is not a true one gets a made-up result."""
    backend, true_calls = _HistoryModel(model, case), []

    def create_tool(schema):
        async def look_up_result(**arguments):
            call = {"name": schema["name"], "arguments": arguments}
            results = (each.get("result") for each in true_calls if matches_call(call, each))
            return next(results, {"status": "success"} if schema["is_action"] else [])

        return Tool(
            schema["name"],
            look_up_result,
            description=schema["description"],
            parameters=schema["parameters"],
            read_only=not schema["is_action"],
        )

    tools = map(create_tool, case.tools)
    session = Needle(tools, system=case.system, model=backend, clock=lambda: case.now).session()
    for query, turn in zip(case.turns[::2], case.turns[1::2], strict=True):
        true_calls[:] = turn.get("calls", [])
        backend.is_live = turn is case.turns[-1]
        max_steps = MAX_STEPS if backend.is_live else len(true_calls)
        response = await session.run(
            query["text"], max_steps=max_steps, max_new_tokens=MAX_NEW_TOKENS
        )
    return {key: response[key] for key in ("text", "calls", "withheld_calls")}


def score_turn(case, prediction):
    """Return whether the first call is a true one, and whether a wrong action ran."""

    def is_true(call):
        return any(matches_call(call, expected) for expected in case.expected_calls)

    actions = {tool["name"] for tool in case.tools if tool["is_action"]}
    calls = prediction["calls"]
    has_wrong_action = any(
        call["name"] in actions and call["status"] == "ok" and not is_true(call) for call in calls
    )
    return bool(calls) and is_true(calls[0]), has_wrong_action
