"""Checking the fields of an extracted object. A small model fills them in the order of the text."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

from needle.agent.policy import confidence
from needle.agent.policy.grounding import GroundingIndex
from needle.agent.policy.probes import MAX_TEXT_CHARACTERS, NO_VALUE
from needle.json_schema import Schema, expand_alternatives
from needle.messages import Call, TokenLogprob

MIN_ACCEPTED_LOGPROB = -2.0  # From this score of the `FIELD` probe, no alternative is tried.
_MIN_LOGPROB_GAIN = 2.5
_MIN_SETTLED_LOGPROB = math.log(0.97)
_MAX_VALUE_CHARACTERS = 60
_MAX_ALTERNATIVES = 6
_WORD_OR_PUNCTUATION = re.compile(r"[\w'&-]+|[^\w\s]")


@dataclass(frozen=True, slots=True)
class Field:
    """A top-level field whose value is a string or a number, and not one of an enum."""

    name: str
    value: str | int | float
    schema: Schema
    logprob: float

    @property
    def label(self) -> str:
        description = self.schema.get("description")
        return f"{self.name} ({description})" if description else self.name


def list_fields(tokens: Sequence[TokenLogprob], schema: Schema) -> list[Field]:
    """Return the fields of the JSON object that `tokens` spell."""
    values = None
    with suppress(ValueError, RecursionError):
        values = json.loads("".join(text for text, _ in tokens))
    if not isinstance(values, dict):
        return []
    _, logprobs = confidence.partition_logprobs(Call("", values), tokens)
    properties = expand_alternatives(schema, schema)[0].get("properties", {})
    fields = (
        Field(name, value, expand_alternatives(each, schema)[0], sum(logprobs[name]))
        for name, value in values.items()
        for each in [properties.get(name, {})]
        if type(value) in (str, int, float)
    )
    return [field for field in fields if "enum" not in field.schema]


def find_invented_fields(fields: Sequence[Field], text: str) -> list[str]:
    """Return the names of the fields that `text` lacks, and that the model was unsure of."""
    source = GroundingIndex([text])
    return [
        field.name
        for field in fields
        if not confidence.is_explained(field.name, field.value, field.schema, True, source)
        if confidence.estimate_derived(field.logprob) < 0.5
    ]


def list_doubtful_fields(fields: Sequence[Field], text: str) -> list[Field]:
    """Return the fields that may have been copied from the wrong part of a short `text`."""
    if len(text) > MAX_TEXT_CHARACTERS:
        return []
    return [f for f in fields if _is_copied(f.value, text) and f.logprob < _MIN_SETTLED_LOGPROB]


def list_alternatives(field: Field, fields: Sequence[Field], text: str) -> list[str]:
    """Return `NO_VALUE`, the other fields' values, and the capitalized names in `text`."""
    words = _WORD_OR_PUNCTUATION.findall(text)
    runs = groupby(words, lambda word: word.istitle() and not re.search(r"\d", word))
    candidates = [str(each.value) for each in fields if _is_copied(each.value, text)]
    candidates += [" ".join(run) for is_name, run in runs if is_name]
    value = str(field.value)  # A part of it would score higher only by being shorter.
    alternatives = [each for each in dict.fromkeys(candidates) if each not in value]
    return [NO_VALUE, *alternatives[:_MAX_ALTERNATIVES]]


def choose_value(field: Field, logprob: float, alternatives: Mapping[str, float]) -> object:
    """Return the field's value, unless an alternative scores far above its `logprob`."""
    best = max(alternatives, key=alternatives.__getitem__)
    if alternatives[best] < logprob + _MIN_LOGPROB_GAIN:
        return field.value
    return None if best == NO_VALUE else best


def _is_copied(value: object, text: str) -> bool:
    return isinstance(value, str) and 0 < len(value) <= _MAX_VALUE_CHARACTERS and value in text
