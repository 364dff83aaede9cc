"""LFM2 and LFM2.5: a list of calls in Python's syntax."""

import codecs
import json
import re
from collections.abc import Sequence, Set

from needle.dialects.base import END, START, THINK, dump_json, format_outcome
from needle.dialects.grammar import SCALARS
from needle.dialects.markers import Marker, Piece
from needle.dialects.parser import Framing, parse_json_call
from needle.dialects.templated import Templated
from needle.messages import Call, Query, Results, ToolSpec, Turn

_CALLS_START, _CALLS_END = Marker("<|tool_call_start|>"), Marker("<|tool_call_end|>")
_RESULT_MARKERS = Marker("<|tool_response_start|>"), Marker("<|tool_response_end|>")

_CALL_GRAMMAR = r"""
call: /[\w.:\/-]{1,200}\(/ (KEY value (COMMA KEY value)*)? ")"
value: STRING | NUMBER | CONSTANT | "[" (value (COMMA value)*)? "]" | "{" (pair (COMMA pair)*)? "}"
pair: STRING COLON value
KEY: /[^\s=,()'"\[\]{}][^=,()'"\[\]{}]*=/
STRING: /'([^'\\]|\\(?s:.))*'/ | /"([^"\\]|\\(?s:.))*"/
CONSTANT: /[Tt]rue|[Ff]alse|None|null/
"""
_TOKEN = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    r"""|(?P<key>[^\s=,'"\[\]{}][^=,'"\[\]{}]*)=|True|False|None|[\w.+-]+""",
    re.DOTALL,
)
_ESCAPE = re.compile(
    r"\\(?:[\\'\"abfnrtv]|x@{2}|u@{4}|U00(?:0@|10)@{4})".replace("@", "[0-9a-fA-F]")
)
_JSON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class LFM2(Templated):
    name = "lfm2"
    needs = (START, END, _CALLS_START, _CALLS_END)
    bos = "<|startoftext|>"

    def __init__(self, template: str, markers: Set[str]) -> None:
        super().__init__(template, markers)
        thinking = THINK if THINK[0].name in markers else None
        self.framing = Framing(calls=(_CALLS_START, _CALLS_END), brackets="()", thinking=thinking)

    @staticmethod
    def fits(template: str) -> bool:
        return "List of tools: " in template

    def turn(self, turn: Turn, after: Results | None = None) -> list[Piece]:
        pieces: list[Piece] = [turn.text]
        if turn.reasoning and self.framing.thinking:
            pieces[:0] = [THINK[0], turn.reasoning, THINK[1]]
        calls = ", ".join(map(_render_call, turn.calls))
        return [*pieces, _CALLS_START, f"[{calls}]", _CALLS_END] if calls else pieces

    def results(self, results: Results, query: Query) -> list[Piece]:
        start, end = _RESULT_MARKERS if _RESULT_MARKERS[0].name in self.template else ("", "")
        pieces: list[Piece] = []
        for outcome in results.outcomes:
            pieces += [START, "tool\n", start, format_outcome(outcome), end, END, "\n"]
        return [*pieces, START, "assistant\n"]

    def grammar(self) -> str:
        calls = f'{_CALLS_START} "[" call (", " call)* "]" {_CALLS_END}'
        return f"start: {self.thinking_rule()} TEXT ({calls} TEXT)*{_CALL_GRAMMAR}{SCALARS}"

    def read(self, text: str, tools: Sequence[ToolSpec]) -> Call:
        name, _, arguments = text[:-1].partition("(")
        return parse_json_call(f"{{{_TOKEN.sub(_convert_token_to_json, arguments)}}}", name)


def _render_call(call: Call) -> str:
    pairs = (
        f"{name}={dump_json(value) if isinstance(value, dict) else repr(value)}"
        for name, value in call.arguments.items()
    )
    return f"{call.name}({', '.join(pairs)})"


def _convert_token_to_json(token: re.Match[str]) -> str:
    if token["string"]:
        return json.dumps(_ESCAPE.sub(_decode_escape, token["string"][1:-1]))
    if token["key"]:
        return f"{dump_json(token['key'].strip())}:"
    return _JSON_CONSTANTS.get(token[0], token[0])


def _decode_escape(escape: re.Match[str]) -> str:
    return codecs.decode(escape[0], "unicode_escape")
