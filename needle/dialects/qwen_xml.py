"""Qwen3.5 and Qwen3-Coder: calls in XML. Values are unquoted, so the schema decides their types."""

import json
import re
from collections.abc import Sequence, Set
from contextlib import suppress

from needle.dialects.base import END, START, THINK, dump_json
from needle.dialects.grammar import TEXT
from needle.dialects.markers import Piece, split_markers
from needle.dialects.parser import Framing, parse_json_call
from needle.dialects.qwen import CALL_END, CALL_START, render_outcomes
from needle.dialects.templated import Templated
from needle.json_schema import (
    Schema,
    allows_type,
    expand_alternatives,
    get_allowed_types,
    get_property_schema,
    get_type_name,
)
from needle.messages import Call, Query, Results, ToolSpec, Turn

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>\s*(.*)</function>\s*", re.DOTALL)
# A closing tag ends a value only where another parameter, or the end of the call, follows.
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.S)
_OPENING_TAG = re.compile(r"<\s?(?:parameter|function)\s?=[^>\n]{0,200}>?", re.IGNORECASE)
# Such as <parameter name="x">, or <x> after a closing tag.
_MALFORMED_OPENING_TAG = re.compile(
    r"""<param(?:eter)?\b(?: name)?[\s=:"']+([\w.-]+)|</param\w*>\s*<([\w.-]+)[>=]"""
)
_JSON_CONSTANTS = {"None": "null", "True": "true", "False": "false"}


class QwenXML(Templated):
    name = "qwen-xml"
    needs = (START, END, CALL_START, CALL_END)

    def __init__(self, template: str, markers: Set[str]) -> None:
        super().__init__(template, markers)
        self._is_coder_template = "<name>" in template
        self.framing = Framing(
            calls=(CALL_START, CALL_END),
            brackets="",
            thinking=THINK if THINK[0].name in markers else None,
            starts_thinking=self.after_query.rstrip().endswith(str(THINK[0])),
        )

    @staticmethod
    def fits(template: str) -> bool:
        return "<function=example_function_name>" in template

    def turn(self, turn: Turn, after: Results | None = None) -> list[Piece]:
        pieces: list[Piece] = []
        if self.framing.starts_thinking:
            pieces += [f"{turn.reasoning}\n", THINK[1], "\n\n"]
        pieces.append(f"{turn.text}\n\n" if turn.text and turn.calls else turn.text)
        for index, call in enumerate(turn.calls):
            body = "".join(
                f"<parameter={key}>\n"
                f"{dump_json(value) if isinstance(value, list | dict) else value}\n"
                "</parameter>\n"
                for key, value in call.arguments.items()
            )
            function_block = f"\n<function={call.name}>\n{body}</function>\n"
            if index:
                pieces.append("\n")
            pieces += [CALL_START, function_block, CALL_END]
        return pieces

    def results(self, results: Results, query: Query) -> list[Piece]:
        content = render_outcomes(self, results)
        if self._is_coder_template:
            content.append("\n")
        return [*self.user, *content, *split_markers(self.after_query, self.markers)]

    def grammar(self) -> str:
        return (
            f"start: {self.thinking_rule()} TEXT ({CALL_START} CALL {CALL_END} TEXT)*\n"
            r"CALL: /\n<function=[^>\n]{1,200}>\n/ PARAMETERS? /<\/function>\n/"
            "\n"
            r"PARAMETERS: /<parameter=[^>\n]+>(?s:.*)<\/parameter>\n/" + TEXT
        )

    def read(self, text: str, tools: Sequence[ToolSpec]) -> Call:
        if not (function := _FUNCTION.fullmatch(text)):
            return Call("", {}, parse_error="The call has no whole <function=...> block.")
        name, body = function.groups()
        schema = next((tool.parameters for tool in tools if tool.name == name), {})
        alternatives = expand_alternatives(schema, schema)
        declared_names = {
            key for alternative in alternatives for key in alternative.get("properties", ())
        }
        pairs, offset = [], 0
        while match := _PARAMETER.match(body, offset):
            key, value = match.groups()
            if tag := _find_nested_opening_tag(value, declared_names):
                parse_error = (
                    f"The parameter {key!r} is not closed before {tag!r}. Add </parameter>."
                )
                return Call(name, {}, parse_error=parse_error)
            options = [get_property_schema(alternative, key) for alternative in alternatives]
            expanded = expand_alternatives({"anyOf": options}, schema)
            pairs.append(f"{dump_json(key)}: {_convert_to_json(value, expanded)}")
            offset = match.end()
        if offset < len(body):
            return Call(
                name, {}, parse_error=f"This is not a whole parameter: {body[offset:][:60]!r}."
            )
        return parse_json_call(f"{{{', '.join(pairs)}}}", name)


def _find_nested_opening_tag(value: str, declared_names: Set[str]) -> str | None:
    """Return a tag inside `value` that was meant to start another parameter or function."""
    if opening_tag := _OPENING_TAG.search(value):
        return opening_tag[0]
    malformed_tags = _MALFORMED_OPENING_TAG.finditer(value)
    return next((tag[0] for tag in malformed_tags if (tag[1] or tag[2]) in declared_names), None)


def _convert_to_json(text: str, alternatives: Sequence[Schema]) -> str:
    """Return `text` as a JSON string, unless it is a literal of another allowed type."""
    allowed_types = set().union(*map(get_allowed_types, alternatives))
    if text.strip() == "None" and "string" in allowed_types:
        return dump_json(text)  # It is a word too, and a parameter without a value can be omitted.
    literal = _JSON_CONSTANTS.get(text.strip(), text)
    with suppress(ValueError, RecursionError):
        type_name = get_type_name(json.loads(literal, strict=False, parse_constant=str))
        if type_name != "string" and (
            allows_type(allowed_types, type_name) or "string" not in allowed_types
        ):
            return literal
    return dump_json(text)
