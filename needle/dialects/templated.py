"""The base class of dialects that use the model's own chat template."""

import json
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any, ClassVar

lazy from transformers import PreTrainedTokenizerBase

from needle.dialects.base import START, Dialect, dump_json, prepend_timestamp, serialize_tool
from needle.dialects.markers import Marker, Piece, join_pieces, replace_surrogates, split_markers
from needle.messages import Query, ToolSpec

# Lone surrogates, which `replace_surrogates` removes from all of the template's inputs.
_QUERY_PLACEHOLDER, _DATE_PLACEHOLDER = "\ud801", "\ud802"
_DATE_LINE = re.compile(f"[^\n>]*{_DATE_PLACEHOLDER}\n")
_DATE_MACRO = "{% macro strftime_now(format) %}" + _DATE_PLACEHOLDER + "{% endmacro %}"


class Templated(Dialect):
    """A dialect whose system prompt and tool schemas are rendered by the model's chat template.

    Only the prefix and the text around a query come from the template. Templates rewrite earlier
    turns, which would invalidate the KV cache, so a subclass renders turns and results itself.
    """

    user: ClassVar[tuple[Piece, ...]] = (START, "user\n")  # The pieces that precede a query.
    bos: ClassVar[str] = ""  # The name of the beginning-of-sequence token, if there is one.
    settings: ClassVar[Mapping[str, Any]] = {}  # Additional variables for the template.

    def __init__(self, template: str, markers: Set[str]) -> None:
        super().__init__(template, markers)
        # Control tokens are marked before rendering, so user text cannot be mistaken for one.
        self._marked_template = _DATE_MACRO + join_pieces(
            split_markers(template, markers, prefix="")
        )
        self.after_query = self._render_around_query(None, ())[1]

    def shown(self, tool: ToolSpec) -> dict[str, Any]:
        """Return the dict that the template receives for `tool`."""
        return serialize_tool(tool)

    def prefix(self, system: str | None, tools: Sequence[ToolSpec]) -> list[Piece]:
        # Each query has a timestamp. A date in the prefix would invalidate the cache at midnight.
        before_query = _DATE_LINE.sub("", self._render_around_query(system, tools)[0])
        return split_markers(before_query.removesuffix(join_pieces(self.user)), self.markers)

    def query(self, query: Query) -> list[Piece]:
        return [
            *self.user,
            prepend_timestamp(query),
            *split_markers(self.after_query, self.markers),
        ]

    def _render_around_query(self, system: str | None, tools: Sequence[ToolSpec]) -> list[str]:
        """Render a conversation of one query, and return the text before and after that query."""
        messages = [{"role": "system", "content": replace_surrogates(system)}] if system else []
        tools_json = replace_surrogates(dump_json([self.shown(tool) for tool in tools]))
        # Rendering to text needs no vocabulary, so the base class is sufficient.
        rendered = PreTrainedTokenizerBase().apply_chat_template(
            [*messages, {"role": "user", "content": _QUERY_PLACEHOLDER}],
            tools=json.loads(tools_json) or None,
            tokenize=False,
            chat_template=self._marked_template,
            add_generation_prompt=True,
            bos_token=str(Marker(self.bos)) if self.bos else "",
            date_string=_DATE_PLACEHOLDER,
            **self.settings,
        )
        return str(rendered).split(_QUERY_PLACEHOLDER)
