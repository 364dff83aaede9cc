"""An incremental parser that splits a turn into text, reasoning and calls."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from typing import Any, Literal

from needle.dialects.markers import CONTROL, Piece
from needle.messages import Call, Part, Reasoning, RoundedFloat, Text

_STRUCTURE = {"{}": re.compile(r'[{}"\\]'), "()": re.compile(r"""[()"'\\]""")}
# Blank lines, and the one space that some tokenizers put before a first word.
_LEADING_WHITESPACE = re.compile(r"^\n*( (?=\S))?")
_PUNCTUATION = " \t\r\n{}[],:"


@dataclass(frozen=True, slots=True)
class Framing:
    """The delimiters in a family's turns.

    Attributes:
        calls: The opener and the closer of the calls.
        brackets: "{}" if a call is a JSON object, "()" if it is a name with parentheses, and "" if
            it extends to the closer.
        bare: A turn that starts with one of these strings is calls, without an opener.
        thinking: The opener and the closer of the reasoning.
        starts_thinking: Whether the prompt ends with the opener of the reasoning.
        others: Any further markers that a turn may contain.
        around_json: If calls are `{"name", "arguments"}` objects, the text before and after them.
            It is used for draft tokens.
    """

    calls: tuple[Piece, Piece]
    brackets: Literal["{}", "()", ""] = "{}"
    bare: tuple[str, ...] = ()
    thinking: tuple[Piece, Piece] | None = None
    starts_thinking: bool = False
    others: tuple[Piece, ...] = ()
    around_json: tuple[str, str] | None = None


class Parser:
    """The parser of one turn, which may be fed in arbitrary chunks. No marker is output as text.

    Text in the state "header" is not output either. Only subclasses enter that state.
    """

    def __init__(
        self,
        framing: Framing | None = None,
        parse_call: Callable[[str], Call] | None = None,
        *,
        accepts_calls: bool = False,
    ) -> None:
        self.state: Literal["header", "text", "thinking", "calls"] = "text"
        self.partial_call = ""  # The text of the call that is being generated.
        self.accepts_calls = accepts_calls
        self.expects_overrides = False  # Whether the grammar is meant to change the model's choice.
        self.closer = "\n"  # The marker that ends the current state.
        self._framing = framing = framing or Framing(("", ""))
        self._parse_call = parse_call or parse_json_call
        self._openers: dict[str, tuple[Literal["thinking", "calls"], str]] = {}
        if accepts_calls:
            self._openers[str(framing.calls[0])] = "calls", str(framing.calls[1])
        if framing.thinking:
            self._openers[str(framing.thinking[0])] = "thinking", str(framing.thinking[1])
        self.markers = {*map(str, (*framing.calls, *(framing.thinking or ()), *framing.others))}
        if framing.thinking and framing.starts_thinking:
            self.state, self.closer = "thinking", str(framing.thinking[1])
        # The strings that have a meaning only at the start of a turn.
        self._turn_prefixes = framing.bare if accepts_calls else ()
        self._buffer = self._header = self._call_name = self._open_quote = ""
        self._pending_whitespace = ""  # Buffered, since whitespace around a marker is no answer.
        self._started_states: set[str] = set()
        self._recipient: str | None = None  # The tool's name, if a header has it.
        self._bracket_depth = 0
        self._is_escaped = False
        self._parse_error: str | None = None

    def feed(self, text: str) -> list[Part]:
        """Consume `text`, and return the parts that it completes."""
        self._buffer += text
        parts: list[Part] = []
        if self._buffer.startswith(self._turn_prefixes):
            self._handle_turn_prefix()
        elif any(prefix.startswith(self._buffer) for prefix in self._turn_prefixes):
            return parts
        self._turn_prefixes = ()
        while self._buffer:
            if self.partial_call and self._framing.brackets:
                self._read_call(parts)
            elif not self._read_to_marker(parts):
                break
        return parts

    def finish(self) -> list[Part]:
        """Flush text that was buffered as a possible marker. A partial call is discarded."""
        parts: list[Part] = []
        self._emit(self._buffer, parts)
        self._buffer = ""
        return parts

    def opens_thinking(self, text: str) -> bool:
        """Return whether `text` would start or continue the opener of the reasoning."""
        thinking = self._framing.thinking
        return bool(thinking and text and str(thinking[0]).startswith(self._buffer + text))

    def record_grammar_override(self, unconstrained: str, constrained: str) -> None:
        """Give the current call a `parse_error` if the grammar has changed its meaning."""
        intended = unconstrained.strip(_PUNCTUATION).replace("'", '"').casefold()
        if self.partial_call:
            is_changed = intended not in ("", constrained.strip(_PUNCTUATION).casefold())
        else:
            is_changed = any(map(str.isalnum, intended))
        if (
            self.state == "calls"
            and (self._open_quote or is_changed)
            and not self.expects_overrides
        ):
            context = self.partial_call[-30:].replace(CONTROL, "")
            self._parse_error = self._parse_error or (
                f"The call is not well formed at {context + unconstrained!r}. "
                "Write plain values, and escape each quote and backslash in a string."
            )

    # Hooks for a family whose turns may start with a preamble.

    @property
    def is_deliberating(self) -> bool:
        """Whether the current tokens precede the model's choice between calls and an answer."""
        return self.state == "thinking"

    def get_eos_replacement(self) -> str | None:
        """Return the text that replaces an EOS token, if the turn must not end in this state."""
        return None

    def predict_preamble(self) -> str | None:
        """Return the most likely text of the preamble, while one is being generated."""
        return None

    def strip_preamble(self, text: str) -> str | None:
        """Return the turn's `text` after its preamble, or `None` if that rules out a call."""
        return text

    def _handle_turn_prefix(self) -> None:
        self._handle_marker(str(self._framing.calls[0]))

    def _get_expected_markers(self) -> list[str]:
        """Return the markers that end the current state."""
        if self.state == "calls":
            return [self.closer, *self._framing.brackets[:1]]
        openers = [] if self.state == "thinking" else [*self._openers]
        return openers if self.state == "text" else [self.closer, *openers]

    def _read_to_marker(self, parts: list[Part]) -> bool:
        """Consume the buffer up to the next marker or call, and return whether there was one."""
        buffer, markers = self._buffer, self._get_expected_markers()
        matches = [(offset, marker) for marker in markers if (offset := buffer.find(marker)) >= 0]
        if not matches:
            end = len(buffer) - max((count_overlap(buffer, m) for m in markers), default=0)
            self._emit(buffer[:end], parts)
            self._buffer = buffer[end:]
            return False
        offset, marker = min(matches)
        self._emit(buffer[:offset], parts)
        self._buffer = buffer[offset + len(marker) :]
        if self.partial_call:
            self._close_call(parts)
        self._handle_marker(marker)
        return True

    def _handle_marker(self, marker: str) -> None:
        if marker in self._openers:
            self.state, self.closer = self._openers[marker]
        elif marker == self.closer:
            if self.state == "thinking":
                self._pending_whitespace = ""
            self.state = "text"
        else:
            self._open_call(marker)

    def _open_call(self, bracket: str) -> None:
        name = self._call_name.strip(_PUNCTUATION) if bracket == "(" else ""
        self._call_name, self._bracket_depth, self.partial_call = "", 1, name + bracket

    def _read_call(self, parts: list[Part]) -> None:
        """Consume the buffer up to the call's closing bracket, ignoring brackets in strings."""
        text, brackets = self._buffer, self._framing.brackets
        offset = 1 if self._is_escaped else 0
        while self._bracket_depth and (match := _STRUCTURE[brackets].search(text, offset)):
            character, offset = match[0], match.end()
            if character == "\\":
                offset += 1
            elif self._open_quote:
                if character == self._open_quote:
                    self._open_quote = ""
            elif character in brackets:
                self._bracket_depth += 1 if character == brackets[0] else -1
            else:
                self._open_quote = character
        self._is_escaped = offset > len(text)
        end = len(text) if self._bracket_depth else offset
        self.partial_call += text[:end]
        self._buffer = text[end:]
        if not self._bracket_depth:
            self._close_call(parts)

    def _close_call(self, parts: list[Part]) -> None:
        text, name = self.partial_call, self._recipient
        call = parse_json_call(text, name) if name else self._parse_call(text)
        parts.append(replace(call, parse_error=self._parse_error or call.parse_error))
        self.partial_call, self._parse_error = "", None
        self._started_states.add("calls")

    def _emit(self, text: str, parts: list[Part]) -> None:
        if self.state == "header":
            self._header += text
        elif self.state != "calls":
            self._emit_text(text, parts)
        elif self._framing.brackets:
            self._call_name += text
        else:
            self.partial_call += text

    def _emit_text(self, text: str, parts: list[Part]) -> None:
        if CONTROL in text:
            for marker in self.markers:
                if marker.startswith(CONTROL):
                    text = text.replace(marker, "")
        text = self._pending_whitespace + text
        if self.state not in self._started_states:
            text = _LEADING_WHITESPACE.sub("", text)
        stripped = text.rstrip()
        self._pending_whitespace = text[len(stripped) :]
        if stripped:
            self._started_states.add(self.state)
            parts.append(Text(stripped) if self.state == "text" else Reasoning(stripped))


def count_overlap(text: str, marker: str) -> int:
    """Return the length of the longest suffix of `text` that is a proper prefix of `marker`."""
    return next((n for n in range(len(marker) - 1, 0, -1) if text.endswith(marker[:n])), 0)


def parse_json_call(text: str, name: str | None = None, *, key: str = "arguments") -> Call:
    """Parse a JSON call whose arguments are under `key`, or only its arguments if `name` is set."""
    parse_error = None

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal parse_error
        fields: dict[str, Any] = {}
        for field_name, value in pairs:
            if fields.setdefault(field_name, value) != value:
                parse_error = (
                    parse_error
                    or f"The call gives {field_name!r} two values. Make one call for each."
                )
        return fields

    try:
        value = json.loads(
            text,
            strict=False,
            object_pairs_hook=build_object,
            parse_float=_parse_float,
            parse_constant=_parse_float,
        )
        if name:
            return Call(name, value, parse_error=parse_error)
        if unknown_keys := value.keys() - {"name", key, "id", "type"}:
            parse_error = parse_error or f"The call has {min(unknown_keys)!r} outside its {key}."
        return Call(value["name"], value[key], parse_error=parse_error)
    except (ValueError, KeyError, RecursionError) as error:
        return Call(name or "", {}, parse_error=f"The call cannot be read: {error}.")


def _parse_float(literal: str) -> float:
    """Keep an integer exact, and mark any other number that a float rounds."""
    number = float(literal)
    if not math.isfinite(number):
        raise ValueError(f"{literal:.40} is not a finite number")
    try:
        exact = Decimal(literal)
    except InvalidOperation:
        raise ValueError(f"the exponent of {literal:.40} is out of range") from None
    if Decimal(repr(number)) == exact:
        return number
    return int(exact) if exact == exact.to_integral_value() else RoundedFloat(number)
