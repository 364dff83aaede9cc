"""A call in words, for people and for probes."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from needle.agent.policy.clauses import compute_overlap
from needle.agent.policy.grounding import iter_source_texts
from needle.agent.policy.grounding_rules import iter_ids
from needle.agent.policy.probes import MAX_TEXT_CHARACTERS
from needle.messages import Call, Entry, ToolSpec

_FLAT_OBJECT = re.compile(r"\{[^{}]*\}")
_WORD_BOUNDARY = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_MAX_LABEL_CHARACTERS = 60
_MAX_SEARCHED_RESULTS = 20
_MAX_RECORDS = 200


def split_name(name: str) -> str:
    """Return an identifier as lower-case words."""
    return _WORD_BOUNDARY.sub(" ", name).strip().lower()


def has_tool_identifier(text: str, specs: Sequence[ToolSpec]) -> bool:
    """Return whether `text` has a tool's name, other than one that is also an ordinary word."""
    return any(spec.name in text and split_name(spec.name) != spec.name.lower() for spec in specs)


def summarize_tool(spec: ToolSpec) -> str:
    """Return the first sentence of a tool's description, or else its name."""
    description = spec.description.strip()[:300] or split_name(spec.name)
    return re.split(r"(?<=\.)\s|\n", description)[0]


def find_labels(call: Call, spec: ToolSpec, history: Sequence[Entry]) -> dict[str, str]:
    """Return, for each ID argument, the first text in the record that a result has for it."""
    labels = {}
    for name, value in iter_ids(call.arguments, spec.parameters):
        if call.arguments.get(name) == value and (label := _find_label(value, history)):
            labels[name] = label
    return labels


def describe_call(call: Call, spec: ToolSpec | None, history: Sequence[Entry]) -> str:
    """Return a verb phrase with every argument, such as "cancel booking (booking id: 7, Singh)"."""
    labels = find_labels(call, spec, history) if spec else {}
    arguments = "; ".join(
        f"{split_name(name)}: {_format_value(value)}"
        + (f", {labels[name]}" if name in labels else "")
        for name, value in call.arguments.items()
    )
    return f"{split_name(call.name)} ({arguments})" if arguments else split_name(call.name)


def _format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def names_other_record(query: str, call: Call, history: Sequence[Entry]) -> bool:
    """Return whether `query` has most of a record's label, in words that `call` lacks."""
    texts = islice(iter_source_texts(history, include_queries=False), _MAX_SEARCHED_RESULTS)
    labels = islice((label for text in texts for _, label in _iter_records(text)), _MAX_RECORDS)
    query, ignored = query[:MAX_TEXT_CHARACTERS], f"{split_name(call.name)} {call.arguments}"
    return any(compute_overlap(label, query, ignored=ignored) > 0.5 for label in labels)


def _find_label(identifier: object, history: Sequence[Entry]) -> str | None:
    for text in iter_source_texts(history, include_queries=False):
        for ids, label in _iter_records(text) if str(identifier) in text else ():
            if str(identifier) in ids:
                return label
    return None


def _iter_records(text: str) -> Iterator[tuple[list[str], str]]:
    """Yield the IDs and the first other text of each flat JSON object that has both."""
    for match in _FLAT_OBJECT.finditer(text):
        try:
            record = json.loads(match[0])
        except ValueError, RecursionError:
            continue
        ids = {name: str(value) for name, value in iter_ids(record, {})}
        texts = [
            value for key, value in record.items() if isinstance(value, str) and key not in ids
        ]
        if ids and texts:
            yield [*ids.values()], " ".join(texts[0][:_MAX_LABEL_CHARACTERS].split())
