"""Detecting arguments that a validator would accept but silently drop or change."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, cast

from needle.json_schema import (
    JsonPath,
    Schema,
    allows_type,
    expand_alternatives,
    get_allowed_types,
    get_property_schema,
    get_type_name,
)
from needle.messages import RoundedFloat

type Problem = tuple[JsonPath, str]

_EXACT_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_TEMPORAL_FORMATS = ("date", "date-time", "time", "duration")
# With one of these keywords, an object may have properties that `properties` does not list.
_EXTRA_PROPERTY_KEYWORDS = frozenset(
    {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"}
    | {"if", "dependentSchemas", "dependencies", "$dynamicRef"}
)


@dataclass(frozen=True, slots=True)
class ExactnessCheck:
    """Compares arguments with the schema that the model was shown."""

    root: Schema
    reject_unlisted_keys: bool

    def apply(self, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
        """Return a copy of `arguments` in which each integer is an `int`, and the problems."""
        problems: list[Problem] = []
        return self._visit(arguments, self.root, (), problems), problems

    def _visit(self, value: Any, schema: object, path: JsonPath, problems: list[Problem]) -> Any:
        has_no_format = type(schema) is dict and "format" not in schema
        if has_no_format and cast(Schema, schema).get("type") == _EXACT_TYPES.get(type(value), ""):
            return value  # The fast path: a scalar that has the declared type.
        alternatives = expand_alternatives(schema, self.root)
        if not isinstance(value, (dict, list, Mapping)):
            return _check_scalar(value, alternatives, path, problems)
        type_name = get_type_name(value)
        candidates = [
            alternative
            for alternative in alternatives
            if type_name in (get_allowed_types(alternative) or {type_name})
        ]
        # The comparison is shallow, because a recursive union would take exponential time.
        if len(candidates) > 1:
            candidates.sort(key=lambda candidate: self._count_mismatches(value, candidate))
        best_candidate: Schema = candidates[0] if candidates else {}
        if isinstance(value, list):
            return [
                self._visit(item, _get_item_schema(best_candidate, index), (*path, index), problems)
                for index, item in enumerate(value)
            ]
        if self.reject_unlisted_keys:
            expected_names = ", ".join(best_candidate.get("properties", ())) or "none"
            message = f"No such parameter. The parameters are: {expected_names}"
            problems += [
                ((*path, name), message)
                for name in _iter_unlisted_keys(value, best_candidate, path)
            ]
        return {
            name: self._visit(
                item, get_property_schema(best_candidate, name), (*path, name), problems
            )
            for name, item in value.items()
        }

    def _count_mismatches(self, value: Any, candidate: Schema) -> int:
        """Count the top-level differences between `value` and one member of a union."""
        if isinstance(value, list):
            return sum(not self._may_match(item, candidate.get("items")) for item in value[:1])
        return (
            sum(name not in value for name in candidate.get("required", ()))
            + sum(1 for _ in _iter_unlisted_keys(value, candidate, ()))
            + sum(
                not self._may_match(item, get_property_schema(candidate, name))
                for name, item in value.items()
            )
        )

    def _may_match(self, value: object, schema: object) -> bool:
        type_name = get_type_name(value)
        return any(
            allows_type(get_allowed_types(alternative) or {type_name}, type_name)
            and alternative.get("const", value) == value
            and value in alternative.get("enum", [value])
            for alternative in expand_alternatives(schema, self.root)
        )


def _iter_unlisted_keys(value: Mapping[str, Any], schema: Schema, path: JsonPath) -> Iterator[str]:
    properties = schema.get("properties")
    # A nested object that lists no properties is a free-form dict.
    is_closed = properties is not None and (properties or not path)
    if is_closed and schema.keys().isdisjoint(_EXTRA_PROPERTY_KEYWORDS):
        listed_names = {*schema["properties"], *schema.get("required", ())}
        yield from (name for name in value if name not in listed_names)


def _get_item_schema(schema: Schema, index: int) -> object:
    items = schema.get("items")
    prefix = items if isinstance(items, list) else schema.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else items


def _check_scalar(
    value: Any, alternatives: list[Schema], path: JsonPath, problems: list[Problem]
) -> Any:
    """Return `value`, as an `int` if the schema requires one. Add any error to `problems`."""
    type_sets = list(map(get_allowed_types, alternatives))
    if value is None or not all(type_sets):
        return value
    types = set().union(*type_sets)
    if problem := _find_lossy_conversion(value, types, alternatives):
        problems.append((path, problem))
        return value
    needs_integer = "integer" in types and "number" not in types
    if needs_integer and isinstance(value, float) and value.is_integer():
        return int(Decimal(repr(value)))
    return value


def _find_lossy_conversion(value: Any, types: set[str], alternatives: list[Schema]) -> str | None:
    """Return an error message if converting `value` to one of `types` would change it."""
    if isinstance(value, bool):
        if "boolean" not in types:
            return f"Expected {' or '.join(sorted(types))}, got the boolean {value}"
    elif types.isdisjoint({"integer", "number"}):
        # Pydantic reads a number as a Unix time, so 20270108 would be a day in 1970.
        formats = [
            alternative.get("format")
            for alternative in alternatives
            if "string" in get_allowed_types(alternative)
        ]
        if formats and all(name in _TEMPORAL_FORMATS for name in formats) and _is_numeric(value):
            return f"Expected an ISO 8601 {formats[0]}, got {value!r}"
    elif isinstance(value, RoundedFloat) and ("string" in types or "number" not in types):
        return "The number would be rounded. Write it as a string"
    elif (
        isinstance(value, int)
        and types.isdisjoint({"integer", "string"})
        and not _fits_float(value)
    ):
        return f"A float cannot hold {value} exactly"
    return None


def _is_numeric(value: Any) -> bool:
    with suppress(ValueError, OverflowError):
        return math.isfinite(float(value))
    return False


def _fits_float(value: int) -> bool:
    return _is_numeric(value) and value in (float(value), Decimal(repr(float(value))))
