"""Gemma 4: JSON-like calls whose quote is a control token, so strings need no escaping."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from needle.dialects import schemas
from needle.dialects.base import dump_json, format_outcome, serialize_tool
from needle.dialects.grammar import SCALARS
from needle.dialects.markers import Marker, Piece
from needle.dialects.parser import Framing, parse_json_call
from needle.dialects.templated import Templated
from needle.messages import Call, Query, Results, ToolSpec, Turn

_TURN_START, _TURN_END, _QUOTE = Marker("<|turn>"), Marker("<turn|>"), Marker('<|"|>')
_CALL_START, _CALL_END = Marker("<|tool_call>"), Marker("<tool_call|>")
_RESULT_START, _RESULT_END = Marker("<|tool_response>"), Marker("<tool_response|>")
_CHANNEL_START, _CHANNEL_END = Marker("<|channel>"), Marker("<channel|>")

_UNQUOTED_KEY = r"[^\s:,{}\[\]\x22][^:,{}\[\]\x22]*"
_CALL_GRAMMAR = rf"""
call: "call:" /[\w.:\/-]{{1,200}}/ object
object: "{{" (pair (COMMA pair)*)? "}}"
pair: (/{_UNQUOTED_KEY}/ | string) COLON value
value: string | NUMBER | /true|false|null|None/ | object | "[" (value (COMMA value)*)? "]"
string: {_QUOTE} TEXT {_QUOTE}
"""
_UNQUOTED_TOKEN = re.compile(f"({_UNQUOTED_KEY})(:)?")


class Gemma4(Templated):
    name = "gemma4"
    needs = (
        _TURN_START,
        _TURN_END,
        _QUOTE,
        _CALL_START,
        _CALL_END,
        _RESULT_START,
        _RESULT_END,
        _CHANNEL_START,
        _CHANNEL_END,
    )
    stops = (_TURN_END, _RESULT_START)
    bos = "<bos>"
    user = (_TURN_START, "user\n")
    framing = Framing(
        calls=(_CALL_START, _CALL_END),
        brackets="",
        thinking=(f"{_CHANNEL_START}thought", _CHANNEL_END),
        others=(_QUOTE, _CHANNEL_START),
    )

    @staticmethod
    def fits(template: str) -> bool:
        return "<|tool_call>call:" in template

    def shown(self, tool: ToolSpec) -> dict[str, Any]:
        return serialize_tool(schemas.simplify_tool(tool, renders_default=False))

    def turn(self, turn: Turn, after: Results | None = None) -> list[Piece]:
        pieces: list[Piece] = [turn.text]
        if turn.reasoning:
            pieces[:0] = [_CHANNEL_START, f"thought\n{turn.reasoning}\n", _CHANNEL_END]
        for call in turn.calls:
            pieces += [_CALL_START, f"call:{call.name}", *_render_value(call.arguments), _CALL_END]
        return pieces

    def end_of_turn(self, turn: Turn) -> list[Piece]:
        """Leave a turn with calls open, because the results are part of the model's turn."""
        return [] if turn.calls else [_TURN_END, "\n"]

    def results(self, results: Results, query: Query) -> list[Piece]:
        pieces: list[Piece] = []
        for outcome in results.outcomes:
            value = _render_value({"value": format_outcome(outcome)})
            pieces += [_RESULT_START, f"response:{outcome.call.name}", *value, _RESULT_END]
        return pieces

    def thinking_rule(self) -> str:
        return f'({_CHANNEL_START} "thought" TEXT {_CHANNEL_END})?'

    def grammar(self) -> str:
        calls = f"({_CALL_START} call {_CALL_END} TEXT)*"
        return f"start: {self.thinking_rule()} TEXT {calls}{_CALL_GRAMMAR}{SCALARS}"

    def read(self, text: str, tools: Sequence[ToolSpec]) -> Call:
        name, brace, rest = text.removeprefix("call:").partition("{")
        parts = (brace + rest).split(str(_QUOTE))
        # The parts with an odd index are the contents of strings.
        json_parts = (
            dump_json(part) if index % 2 else _UNQUOTED_TOKEN.sub(_convert_token_to_json, part)
            for index, part in enumerate(parts)
        )
        return parse_json_call("".join(json_parts), name)


def _convert_token_to_json(match: re.Match[str]) -> str:
    return f"{dump_json(match[1])}:" if match[2] else match[1].replace("None", "null")


def _render_value(value: object) -> list[Piece]:
    if isinstance(value, str):
        return [_QUOTE, value, _QUOTE]
    pieces: list[Piece] = []
    if isinstance(value, Mapping):
        for key, item in value.items():
            name = [key] if re.fullmatch(_UNQUOTED_KEY, key) else _render_value(key)
            if pieces:
                pieces.append(",")
            pieces += [*name, ":", *_render_value(item)]
        return ["{", *pieces, "}"]
    if isinstance(value, list):
        for item in value:
            if pieces:
                pieces.append(",")
            pieces += _render_value(item)
        return ["[", *pieces, "]"]
    return [dump_json(value)]
