"""Selecting the few tools that a conversation needs, when there are too many for its model.

The selection depends only on that conversation's queries, never on other runs.
"""

import re
import weakref
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

lazy import numpy as np  # It would double the time of `import needle`.

from needle.agent.sessions.conversation import Conversation
from needle.channels import ThreadSafeSemaphore
from needle.messages import Embedding, ToolSpec
from needle.workers.inference.encoders.auxiliary_model import AuxiliaryModel

MAX_LISTED_TOOLS, MAX_LISTED_CHARACTERS = 40, 24_000  # Above either, retrieval is used.
DEFAULT_TOOL_COUNT = 8
_MAX_SENTENCES = 16  # Of a query, each of which may ask for another tool.
_MAX_CHARACTERS = 4000  # Of a query's start and end, and of a tool's description.
_MAX_CACHED_VECTORS = 20_000  # Vectors of tools.

type Specs = tuple[ToolSpec, ...]


def exceeds_tool_limit(specs: Specs) -> bool:
    sizes = (spec.character_count for spec in specs)
    return len(specs) > MAX_LISTED_TOOLS or (
        len(specs) > DEFAULT_TOOL_COUNT and sum(sizes) > MAX_LISTED_CHARACTERS
    )


class Retriever:
    def __init__(self, embedder: AuxiliaryModel[str, Embedding], count: int) -> None:
        self.embedder = embedder
        self._count = count
        self._vectors: dict[str, Any] = {}
        self._index: tuple[Specs, Any] = (), None
        self._index_lock = ThreadSafeSemaphore(1)
        # For each conversation: all specs, the number of queries seen, and the selected indexes.
        self._selections: weakref.WeakKeyDictionary[Conversation, tuple[Specs, int, list[int]]] = (
            weakref.WeakKeyDictionary()
        )

    async def select_tools(self, specs: Specs, conversation: Conversation) -> Specs:
        previous_specs, query_count, selected = self._selections.get(conversation, ((), 0, []))
        if previous_specs != specs:
            query_count, selected = 0, []
        for query, _ in conversation.queries[query_count:]:
            selected = self._update_selection(selected, await self._rank_tools(specs, query.text))
        self._selections[conversation] = specs, len(conversation.queries), selected
        return tuple(specs[index] for index in selected)

    def _update_selection(self, selected: list[int], ranked: list[int]) -> list[int]:
        """Keep a selection that has the best tools, since any change invalidates the KV cache.

        Otherwise append the new tools, and keep the most recent old ones for a follow-up.
        """
        if not selected:
            return sorted(ranked)  # In the declared order, so that similar queries share a prefix.
        best = ranked[: max(1, self._count // 2)]
        if set(best[: max(1, self._count // 4)]) <= set(selected):
            return selected
        removable = [index for index in selected if index not in best]
        dropped = removable[: len(removable) + len(best) - self._count]
        return [index for index in dict.fromkeys([*selected, *best]) if index not in dropped]

    async def _rank_tools(self, specs: Specs, query: str) -> list[int]:
        tool_vectors = await self.get_index(specs)
        sentences = re.split(r"(?<=[.?!;])\s+|(?<=[。？！])|\n", query[-_MAX_CHARACTERS:])  # noqa: RUF001
        parts = dict.fromkeys(
            [query[:_MAX_CHARACTERS], *filter(str.strip, sentences[-_MAX_SENTENCES:])]
        )
        vectors = [embedding.vector for embedding in await self.embedder.map([*parts])]
        scores = [tool_vectors @ vector / (vector @ vector) ** 0.5 for vector in vectors]
        query_ranking = (-scores[0]).argsort()
        sentence_scores = sorted(scores[1:], key=lambda part: -part.max())
        order = chain(
            query_ranking[: -(-self._count // 3)],
            (part.argmax() for part in sentence_scores),
            query_ranking,
        )
        return list(islice(dict.fromkeys(map(int, order)), self._count))

    async def get_index(self, specs: Specs) -> Any:
        """Return a matrix with a unit vector for each tool."""
        await self._index_lock.acquire()
        try:
            if self._index[0] != specs:
                texts = [_describe_tool(spec) for spec in specs]
                if len(self._vectors) > _MAX_CACHED_VECTORS:
                    self._vectors.clear()
                new_texts = [text for text in dict.fromkeys(texts) if text not in self._vectors]
                for text, embedding in zip(
                    new_texts, await self.embedder.map(new_texts), strict=True
                ):
                    self._vectors[text] = embedding.vector
                rows = np.stack([self._vectors[text] for text in texts])
                self._index = specs, rows / np.linalg.norm(rows, axis=1, keepdims=True)
            return self._index[1]
        finally:
            self._index_lock.release()


def _describe_tool(spec: ToolSpec) -> str:
    return ". ".join(
        [_split_identifier(spec.name), spec.description, *_describe_parameters(spec.parameters)]
    )[:_MAX_CHARACTERS]


def _describe_parameters(schema: Mapping[str, Any]) -> Iterator[str]:
    for name, property_schema in schema.get("properties", {}).items():
        has_schema = isinstance(property_schema, Mapping)
        description = property_schema.get("description", "") if has_schema else ""
        yield f"{_split_identifier(name)}: {description}"


def _split_identifier(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name)
