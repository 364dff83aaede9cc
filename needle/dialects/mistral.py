"""Mistral's formats with a JSON list after [TOOL_CALLS], as in Nemo, Ministral 8B and 7B v0.3."""

import json
from collections.abc import Sequence
from dataclasses import replace

from needle.dialects.base import dump_json, format_call, format_outcome
from needle.dialects.grammar import JSON
from needle.dialects.markers import Marker, Piece
from needle.dialects.parser import Framing, parse_json_call
from needle.dialects.templated import Templated
from needle.messages import Call, Query, Results, ToolSpec, Turn

_CALLS_START, _INSTRUCTION_START, _EOS = Marker("[TOOL_CALLS]"), Marker("[INST]"), Marker("</s>")
_RESULT_START, _RESULT_END = Marker("[TOOL_RESULTS]"), Marker("[/TOOL_RESULTS]")
_CALL_ID_LENGTH = 9  # A result refers to its call by an ID of this many characters.

_CALLS_GRAMMAR = r"""
calls: / ?\[/ call (", " call)* "]"
call: "{\"name\": \"" NAME "\", \"arguments\": " object (/, "id": "[a-zA-Z0-9]{1,40}"/)? "}"
"""


class Mistral(Templated):
    """Keeps the tool schemas at the first query, so that the prefix stays cached.

    The model's own chat template moves them to the latest query.
    """

    name = "mistral"
    needs = (_CALLS_START, _INSTRUCTION_START, _EOS, _RESULT_START, _RESULT_END)
    bos = "<s>"
    # The first [INST] is in the prefix, before the system prompt. `end_of_turn` adds the others.
    user = ()
    framing = Framing(calls=(_CALLS_START, _EOS), around_json=("[TOOL_CALLS][", ""))

    @staticmethod
    def fits(template: str) -> bool:
        return "[TOOL_CALLS]" in template and "[ARGS]" not in template

    def turn(self, turn: Turn, after: Results | None = None) -> list[Piece]:
        calls = [f'{format_call(call)[:-1]}, "id": {_format_id(call)}}}' for call in turn.calls]
        return [turn.text, _CALLS_START, f"[{', '.join(calls)}]"] if calls else [turn.text]

    def end_of_turn(self, turn: Turn) -> list[Piece]:
        return [_EOS] if turn.calls else [_EOS, _INSTRUCTION_START]

    def results(self, results: Results, query: Query) -> list[Piece]:
        pieces: list[Piece] = []
        for outcome in results.outcomes:
            content = (
                f'{{"content": {format_outcome(outcome)}, "call_id": {_format_id(outcome.call)}}}'
            )
            pieces += [_RESULT_START, content, _RESULT_END]
        return pieces

    def grammar(self) -> str:
        return f"start: TEXT ({_CALLS_START} calls)?{_CALLS_GRAMMAR}{JSON}"

    def read(self, text: str, tools: Sequence[ToolSpec]) -> Call:
        if (call := parse_json_call(text)).parse_error:
            return call
        # The model often repeats an ID, so it is appended to the unique ID that the parser made.
        return replace(call, id=call.id + json.loads(text, strict=False).get("id", ""))


def _format_id(call: Call) -> str:
    return dump_json(call.id[-_CALL_ID_LENGTH:])
