"""Llama 3.1 to 3.3: a turn that starts like a JSON call is a call, with or without a marker."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from needle.dialects.base import dump_json, format_outcome
from needle.dialects.grammar import JSON
from needle.dialects.markers import Marker, Piece
from needle.dialects.parser import Framing, parse_json_call
from needle.dialects.templated import Templated
from needle.messages import Call, Query, Results, ToolSpec, Turn

_HEADER_START, _HEADER_END = Marker("<|start_header_id|>"), Marker("<|end_header_id|>")
_TURN_END, _MESSAGE_END, _PYTHON_TAG = (
    Marker("<|eot_id|>"),
    Marker("<|eom_id|>"),
    Marker("<|python_tag|>"),
)

_CALLS_GRAMMAR = r"""
calls: call (/(;|\n+) ?/ call)*
call: ("{\"name\": \"" | "{\"type\": \"function\", \"name\": \"") NAME KEY object "}"
KEY: "\", \"parameters\": "
PROSE: /(?s:.+)/ & ~/\{"(name": "|type": "function")(?s:.*)/
"""


class Llama3(Templated):
    name = "llama3"
    needs = (_HEADER_START, _HEADER_END, _TURN_END, _MESSAGE_END, _PYTHON_TAG)
    stops = (_TURN_END, _MESSAGE_END)
    bos = "<|begin_of_text|>"
    user = (_HEADER_START, "user", _HEADER_END, "\n\n")
    # In the system message, the tool schemas are part of the cached prefix.
    settings: ClassVar[Mapping[str, Any]] = {"tools_in_user_message": False}
    framing = Framing(calls=(_PYTHON_TAG, _MESSAGE_END), bare=('{"name": "', '{"type": "function"'))

    @staticmethod
    def fits(template: str) -> bool:
        return "Environment: ipython" in template

    def turn(self, turn: Turn, after: Results | None = None) -> list[Piece]:
        calls = [
            dump_json({"name": call.name, "parameters": dict(call.arguments)})
            for call in turn.calls
        ]
        return [turn.text, _PYTHON_TAG if turn.text and calls else "", "; ".join(calls)]

    def end_of_turn(self, turn: Turn) -> list[Piece]:
        return [_TURN_END]

    def results(self, results: Results, query: Query) -> list[Piece]:
        pieces: list[Piece] = []
        for outcome in results.outcomes:
            pieces += [
                _HEADER_START,
                "ipython",
                _HEADER_END,
                f"\n\n{dump_json(format_outcome(outcome))}",
                _TURN_END,
            ]
        return [*pieces, _HEADER_START, "assistant", _HEADER_END, "\n\n"]

    def grammar(self) -> str:
        return f"start: calls | PROSE? ({_PYTHON_TAG} calls)?{_CALLS_GRAMMAR}{JSON}"

    def read(self, text: str, tools: Sequence[ToolSpec]) -> Call:
        return parse_json_call(text, key="parameters")
