"""Predicting a model's next tool call from the tools' schemas and the conversation.

A prediction is only a draft. The model verifies every token, so a wrong one only costs time.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from needle.dialects.base import dump_json
from needle.dialects.grammar import ARGUMENTS_HEAD, CALL_HEAD
from needle.messages import Call, GenerationRequest, Query, Results, ToolSpec, Turn
from needle.workers.inference.decoding.draft_spans import DraftKind, DraftSpans, remove_prefix

# The JSON text of an argument's value. If the kind is `None`, only its start is predictable.
type _PredictedValue = tuple[str, DraftKind | None]

_WORD = re.compile(r"[^\W_]+")
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?")
_REST_OF_PHRASE = re.compile(r'[^"\\\n,.?!]{0,60}')
_MAX_SEARCH_CHARACTERS = 4000  # Of the query, and of each result.
_STEM_LENGTH = 5  # Words are truncated to this, so that most inflections match.
_NAME_WEIGHT = 3  # Of a word in a tool's name, relative to one in its description or schema.


class ToolIndex:
    """Ranks tools by the words that they share with a text. Rarer words weigh more."""

    def __init__(self, tools: tuple[ToolSpec, ...]) -> None:
        self._tools = tools
        self._stem_weights = [
            dict.fromkeys(_extract_stems(tool.description + dump_json(tool.parameters)), 1)
            | dict.fromkeys(_extract_stems(tool.name), _NAME_WEIGHT)
            for tool in tools
        ]
        self._tool_counts = Counter(stem for weights in self._stem_weights for stem in weights)

    def rank_tools(self, text: str) -> list[ToolSpec]:
        """Return all tools, the most relevant to `text` first."""
        stems = _extract_stems(text)
        scores = [
            sum(weights[stem] / self._tool_counts[stem] for stem in stems & weights.keys())
            for weights in self._stem_weights
        ]
        indices = sorted(range(len(scores)), key=lambda index: -scores[index])
        return [self._tools[index] for index in indices]


class ToolCallProposer:
    """Predicts the calls of one turn. It prefers tools that the run has not called yet."""

    def __init__(self, request: GenerationRequest, tool_index: ToolIndex) -> None:
        query = next(entry.text for entry in reversed(request.history) if isinstance(entry, Query))
        self._query = query[-_MAX_SEARCH_CHARACTERS:]
        self._result_texts = [
            outcome.text[:_MAX_SEARCH_CHARACTERS]
            for entry in reversed(request.history)
            if isinstance(entry, Results)
            for outcome in entry.outcomes
        ]
        called_names = {
            call.name
            for entry in request.get_entries_since_query()
            if isinstance(entry, Turn)
            for call in entry.calls
        }
        ranked_tools = tool_index.rank_tools(self._query)
        self._tools = sorted(ranked_tools, key=lambda tool: tool.name in called_names)

    def complete_call(self, partial_call: str, earlier_calls: list[Call]) -> DraftSpans:
        """Return the text after `partial_call`, which ends in a brace if it completes the call."""
        arguments = _parse_partial_arguments(partial_call)
        used_values = [value for call in earlier_calls for value in call.arguments.values()]
        for tool in self._tools:
            head = CALL_HEAD + tool.name + ARGUMENTS_HEAD + "{"
            if head.startswith(partial_call) or partial_call.startswith(head):
                for argument_spans in self._iter_argument_spans(tool, arguments, used_values):
                    spans: DraftSpans = [
                        (CALL_HEAD, "syntax"),
                        (tool.name, "tool_name"),
                        (ARGUMENTS_HEAD + "{", "syntax"),
                        *argument_spans,
                    ]
                    if (remaining_spans := remove_prefix(spans, partial_call)) is not None:
                        return remaining_spans
        return []

    def _iter_argument_spans(
        self, tool: ToolSpec, arguments: dict[str, Any], used_values: list[Any]
    ) -> Iterator[DraftSpans]:
        """Yield candidate texts of all arguments, given the parsed ones, the most likely first."""
        schemas = {
            key: _resolve_schema(schema, tool.parameters)
            for key, schema in tool.parameters.get("properties", {}).items()
        }
        required_keys = tool.parameters.get("required", ())
        used_values = [*used_values, *arguments.values()]
        predictions = {
            key: self._predict_value(key, schema, used_values)
            for key, schema in schemas.items()
            if key not in arguments
        }
        likely_keys = [
            key
            for key, (_, kind) in predictions.items()
            if key in required_keys or kind == "value_from_query"
        ]
        parsed: dict[str, _PredictedValue] = {
            key: (dump_json(value), "syntax") for key, value in arguments.items()
        }
        beginnings = [parsed]
        last_key = next(reversed(arguments), "")
        if isinstance(partial_value := arguments.get(last_key), str):  # It may be unterminated.
            value, kind = self._complete_string(partial_value, schemas.get(last_key, {}))
            beginnings.insert(0, parsed | {last_key: (dump_json(value), kind)})
        # The model may have started any key, so each one is also tried as the next.
        other_orders = ([key, *likely_keys] for key in predictions)
        for keys in (likely_keys, *other_orders, []):
            for beginning in beginnings:
                values = beginning | {key: predictions[key] for key in keys}
                yield _render_arguments(values, required_keys)

    def _predict_value(
        self, key: str, schema: Mapping[str, Any], used_values: list[Any]
    ) -> _PredictedValue:
        """Prefer values that are not in `used_values`. A predicted number is appended to it."""
        for text in self._result_texts:
            if match := re.search(re.escape(dump_json(key)) + r': ("[^"\\]*"|[\d.-]+)', text):
                return match[1], "value_from_result"
        if options := schema.get("enum"):
            query_stems = _extract_stems(self._query)
            options_in_query = [
                option
                for option in options
                if (stems := _extract_stems(str(option))) and stems <= query_stems
            ]
            if not options_in_query:
                return dump_json(options[0]), "arbitrary"
            option = min(options_in_query, key=lambda option: option in used_values)
            return dump_json(option), "value_from_query"
        if schema.get("type") in ("integer", "number"):
            for literal in _NUMBER.findall(self._query):
                with suppress(ValueError):
                    if (number := json.loads(literal)) not in used_values:
                        used_values.append(number)
                        return literal, "value_from_query"
        return '"' if schema.get("type") == "string" else "", None

    def _complete_string(self, start: str, schema: Mapping[str, Any]) -> tuple[str, DraftKind]:
        """Return an enum option or a phrase of the conversation that begins with `start`."""
        for option in schema.get("enum", ()):
            if isinstance(option, str) and option.startswith(start):
                return option, "syntax"
        for text in self._query, *self._result_texts:
            offset = text.find(start)
            if offset >= 0 and (match := _REST_OF_PHRASE.match(text, offset + len(start))):
                return start + match[0], "copied_text"
        return start, "copied_text"


def _extract_stems(text: str) -> set[str]:
    return {word[:_STEM_LENGTH] for word in _WORD.findall(text.casefold())}


def _parse_partial_arguments(partial_call: str) -> dict[str, Any]:
    """Return the arguments so far, except a last one that may be only an opening quote."""
    try:
        call = from_json(partial_call or "{", allow_partial="trailing-strings")
    except ValueError:
        return {}
    arguments = call.get("arguments") if isinstance(call, dict) else None
    if not isinstance(arguments, dict):
        return {}
    if next(reversed(arguments.values()), None) == "":
        arguments.popitem()
    return arguments


def _render_arguments(
    values: dict[str, _PredictedValue], required_keys: Collection[str]
) -> DraftSpans:
    """Return the spans up to the end of the call, or up to the first unpredictable value."""
    spans: DraftSpans = []
    for key, (text, kind) in values.items():
        separator = ", " if spans else ""
        key_kind: DraftKind = "required_key" if key in required_keys else "optional_key"
        quote = '"' if text.startswith('"') else ""
        spans += [(f"{separator}{dump_json(key)}: ", key_kind), (quote, "syntax")]
        if kind is None:
            return spans
        spans.append((text.removeprefix(quote), kind))
    return [*spans, ("}}", "arguments_end")]


def _resolve_schema(schema: Any, root_schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Follow the first branch of `anyOf`, and then a `$ref`."""
    if not isinstance(schema, Mapping):
        return {}
    if schema.get("anyOf"):
        return _resolve_schema(schema["anyOf"][0], root_schema)
    definition_name = str(schema.get("$ref")).rpartition("/")[2]
    target = root_schema.get("$defs", {}).get(definition_name, schema)
    return target if isinstance(target, Mapping) else {}
