"""gpt-oss: a turn is several messages, and each one's header says what it is."""

import re
from collections.abc import Sequence
from typing import Any

from needle.dialects import schemas
from needle.dialects.base import dump_json, format_outcome, serialize_tool
from needle.dialects.grammar import JSON, TEXT
from needle.dialects.markers import Marker, Piece
from needle.dialects.parser import Framing, Parser
from needle.dialects.templated import Templated
from needle.messages import Query, Results, ToolSpec, Turn

_START, _END, _MESSAGE = Marker("<|start|>"), Marker("<|end|>"), Marker("<|message|>")
_CHANNEL, _CONSTRAIN = Marker("<|channel|>"), Marker("<|constrain|>")
_CALL, _RETURN = Marker("<|call|>"), Marker("<|return|>")
_NEXT: list[Piece] = [_END, _START, "assistant"]

_MESSAGE_RULES = rf"""
analysis: {_CHANNEL} "analysis" message next
final: {_CHANNEL} "final" message
message: {_MESSAGE} TEXT
next: {_END} {_START} "assistant"
"""
_GRAMMAR = rf"""
start: analysis? (preamble? call | final){_MESSAGE_RULES}
preamble: {_CHANNEL} "commentary" message next
call: (TO {_CHANNEL} KIND | {_CHANNEL} KIND TO) (" "? {_CONSTRAIN} "json" | " json")? body
body: {_MESSAGE} object
TO: / to=functions\.[\w.:\/-]{{1,200}}/
KIND: "commentary"
"""


class _MessageParser(Parser):
    def _get_expected_markers(self) -> list[str]:
        if self.state == "header":
            return [str(_MESSAGE)]
        return [str(_END), "{"] if self.state == "calls" else [str(_END)]

    def _handle_marker(self, marker: str) -> None:
        header, self._header = self._header, ""
        if marker == "{":
            self._open_call("{")
        elif marker == str(_END):
            self.state = "header"
        elif self.accepts_calls and (match := re.search(r"to=(?:functions\.)?([\w.:/-]+)", header)):
            self.state, self._recipient = "calls", match[1]
        else:
            self._pending_whitespace = "\n\n" if "text" in self._started_states else ""
            self.state, self.closer = "thinking" if "analysis" in header else "text", str(_END)


class GptOss(Templated):
    name = "gpt-oss"
    needs = (_START, _END, _MESSAGE, _CHANNEL, _CONSTRAIN, _CALL, _RETURN)
    stops = (_CALL, _RETURN)
    user = (_START, "user", _MESSAGE)
    framing = Framing(calls=(_MESSAGE, _END), others=needs)

    @staticmethod
    def fits(template: str) -> bool:
        return "<|channel|>commentary" in template

    def shown(self, tool: ToolSpec) -> dict[str, Any]:
        tool = schemas.simplify_tool(tool, renders_default=True)
        for schema in tool.parameters.get("properties", {}).values():
            # Beside an enum, the template accepts a default only as a string.
            if "enum" in schema and not isinstance(schema.get("default", ""), str):
                schema["default"] = dump_json(schema["default"])
        return serialize_tool(tool)

    def turn(self, turn: Turn, after: Results | None = None) -> list[Piece]:
        pieces = [*_render_message("analysis", turn.reasoning), *_NEXT] if turn.reasoning else []
        if not turn.calls:
            return [*pieces, *_render_message("final", turn.text)]
        if turn.text:
            pieces += [*_render_message("commentary", turn.text), *_NEXT]
        for index, call in enumerate(turn.calls):
            if index:  # Only another model generates several calls in a turn.
                pieces += [_CALL, _START, "assistant"]
            body = _render_message("commentary json", dump_json(dict(call.arguments)))
            pieces += [f" to=functions.{call.name}", *body]
        return pieces

    def end_of_turn(self, turn: Turn) -> list[Piece]:
        return [_CALL if turn.calls else _END]

    def results(self, results: Results, query: Query) -> list[Piece]:
        pieces: list[Piece] = []
        for outcome in results.outcomes:
            body = _render_message("commentary", dump_json(format_outcome(outcome)))
            pieces += [_START, f"functions.{outcome.call.name} to=assistant", *body, _END]
        return [*pieces, _START, "assistant"]

    def grammar(self) -> str:
        return _GRAMMAR + JSON

    def prose_grammar(self, forced_text: str) -> str:
        return f"start: analysis? final{_MESSAGE_RULES}{TEXT}"

    def parser(self, tools: Sequence[ToolSpec]) -> Parser:
        parser = _MessageParser(
            self.framing, lambda text: self.read(text, tools), accepts_calls=bool(tools)
        )
        parser.state = "header"
        return parser


def _render_message(channel: str, text: str) -> list[Piece]:
    return [_CHANNEL, channel, _MESSAGE, text]
