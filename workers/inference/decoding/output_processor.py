"""From a turn's text to the parts that its caller receives, each call with its logprobs."""

import re
from collections.abc import Callable
from dataclasses import replace

from needle.dialects.base import TIMESTAMP_START
from needle.dialects.parser import Parser
from needle.dialects.stops import StopStringMatcher
from needle.messages import Call, CallLogprobs, Part, RequestConstraints, Text, TokenLogprob

_RESULT_START = re.compile(r"\s*(?:[\[{]|<tool_response>)")
_COPIED_TIMESTAMP = f"\n\n{TIMESTAMP_START}"  # A model may end its answer as queries start.


class OutputProcessor:
    """`is_stopped` becomes true when the turn has to end before the model ends it."""

    def __init__(
        self, parser: Parser, constraints: RequestConstraints, send: Callable[[Part], None]
    ) -> None:
        self.calls: list[Call] = []
        self.is_stopped = False
        self._parser = parser
        self._parallel_tool_calls = constraints.parallel_tool_calls
        self._stop_matcher = StopStringMatcher((*constraints.stop, _COPIED_TIMESTAMP))
        self._send = send
        self._follows_call = False
        self._call_start_logprob: float | None = None
        self._recent_tokens: list[TokenLogprob] = []  # Since the last part.

    def feed(self, text: str, logprob: float) -> None:
        """Process the text of one token."""
        was_deliberating = self._parser.is_deliberating
        self._recent_tokens.append((text, logprob))
        self._send_parts(self._parser.feed(text))
        if self._parser.state != "calls":
            if was_deliberating:
                self._recent_tokens = []
        elif self._call_start_logprob is None:
            self._call_start_logprob = sum(logprob for _, logprob in self._recent_tokens)
            self._recent_tokens = [(text, 0.0)]

    def finish(self) -> None:
        """Send any text that is still buffered."""
        self._send_parts(self._parser.finish())
        self._send_text(self._stop_matcher.finish())

    def _send_parts(self, parts: list[Part]) -> None:
        for part in parts:
            if self.is_stopped:
                break
            if isinstance(part, Call):
                logprobs = CallLogprobs(self._call_start_logprob or 0.0, tuple(self._recent_tokens))
                self.calls.append(part)
                self._send(replace(part, logprobs=logprobs))
                self.is_stopped = not self._parallel_tool_calls
            elif isinstance(part, Text) and self._follows_call and _RESULT_START.match(part.text):
                self.is_stopped = True  # The model is about to invent the call's result.
            elif isinstance(part, Text):
                self._send_text(self._stop_matcher.feed(part.text))
                self.is_stopped = self._stop_matcher.is_matched
            else:
                self._send(part)
            self._follows_call = isinstance(part, Call)
        if parts:  # One token may both end the text and open the calls.
            opens_calls = self._parser.state == "calls" and not self.calls
            self._recent_tokens = self._recent_tokens[-1:] if opens_calls else []

    def _send_text(self, text: str) -> None:
        if text:
            self._send(Text(text))
