"""Reading the structure of a JSON schema: references, combinators and types. No I/O."""

from collections.abc import Mapping
from itertools import islice, product
from typing import Any
from urllib.parse import unquote

type Schema = Mapping[str, Any]
type JsonPath = tuple[str | int, ...]

MAX_ALTERNATIVES = 256
_COMBINATORS = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
_STRING_KEYWORDS = frozenset({"pattern", "minLength", "maxLength"})
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def get_type_name(value: object) -> str:
    """Return the JSON type of a decoded value."""
    if value is None:
        return "null"
    return next((name for cls, name in _TYPE_NAMES.items() if isinstance(value, cls)), "object")


def get_allowed_types(alternative: Schema) -> set[str]:
    """Return the JSON types that an expanded schema names. An empty set allows any type."""
    if declared_types := alternative.get("type"):
        return {declared_types} if isinstance(declared_types, str) else set(declared_types)
    if "const" in alternative:
        return {get_type_name(alternative["const"])}
    if "enum" in alternative:
        return set(map(get_type_name, alternative["enum"]))
    return {"string"} if alternative.keys() & _STRING_KEYWORDS else set()


def allows_type(allowed_types: set[str], type_name: str) -> bool:
    """Return whether `type_name` is in `allowed_types`. An integer is also a number."""
    return type_name in allowed_types or (type_name == "integer" and "number" in allowed_types)


def resolve_reference(reference: object, root: Schema) -> Any:
    """Return the target of a JSON pointer into `root`, or `None` for any other reference."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: Any = root
    try:
        for token in unquote(reference).split("/")[1:]:
            key = token.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except LookupError, TypeError, ValueError:
        return None
    return target


def expand_alternatives(schema: object, root: Schema) -> list[Schema]:
    """Return the alternatives that `schema` allows, each without `$ref` or a combinator.

    Nested schemas are not expanded. A schema that is unresolvable, or that takes more than
    `MAX_ALTERNATIVES` steps to expand, yields the empty schema, which allows any value.
    """
    if type(schema) is dict and schema.keys().isdisjoint(_COMBINATORS):
        return [schema]  # The fast path, which every call's validation takes.
    remaining_steps = MAX_ALTERNATIVES

    def expand(node: object, references: tuple[object, ...]) -> list[Schema]:
        nonlocal remaining_steps
        remaining_steps -= 1
        if not isinstance(node, Mapping) or remaining_steps < 0:
            return [{}]
        if node.keys().isdisjoint(_COMBINATORS):
            return [node]
        factors = [expand(part, references) for part in node.get("allOf", ())]
        if (reference := node.get("$ref")) and reference not in references:
            factors.append(expand(resolve_reference(reference, root), (*references, reference)))
        factors += [
            [alternative for option in node[key] for alternative in expand(option, references)]
            for key in ("anyOf", "oneOf")
            if key in node
        ]
        siblings = {key: value for key, value in node.items() if key not in _COMBINATORS}
        combinations = list(islice(product(*factors, [siblings]), MAX_ALTERNATIVES + 1))
        return (
            list(map(_merge_schemas, combinations))
            if 0 < len(combinations) <= MAX_ALTERNATIVES
            else [{}]
        )

    return expand(schema, ())


def get_property_schema(alternative: Schema, name: str) -> object:
    """Return the schema of one property. A pattern property gets the union of all patterns."""
    if name in alternative.get("properties", ()):
        return alternative["properties"][name]
    options = [*alternative.get("patternProperties", {}).values()]
    if isinstance(additional := alternative.get("additionalProperties"), Mapping):
        options.append(additional)
    return {"anyOf": options} if options else {}


def _merge_schemas(schemas: tuple[Schema, ...]) -> Schema:
    """Combine the members of an `allOf`. Only `properties` and `type` are intersected."""
    merged: dict[str, Any] = {}
    for schema in schemas:
        for key, value in schema.items():
            if key == "properties" and key in merged:
                shared_names = merged[key].keys() & value.keys()
                intersections = {
                    name: {"allOf": [merged[key][name], value[name]]} for name in shared_names
                }
                value = {**merged[key], **value, **intersections}
            elif key == "type" and key in merged:
                value = sorted(get_allowed_types(merged) & get_allowed_types(schema)) or value
            merged[key] = value
    return merged


def omit_null_properties(value: Any, schema: object, root: Schema) -> Any:
    """Return `value` without each null whose property is optional, and does not allow null."""
    if not isinstance(value, dict | list):
        return value
    alternatives = expand_alternatives(schema, root)
    if isinstance(value, list):
        items = {"anyOf": [each["items"] for each in alternatives if "items" in each] or [{}]}
        return [omit_null_properties(item, items, root) for item in value]
    result = {}
    for name, item in value.items():
        if item is not None and not isinstance(item, dict | list):
            result[name] = item
            continue
        owners = [each for each in alternatives if name in each.get("properties", ())]
        options = {"anyOf": [each["properties"][name] for each in owners] or [{}]}
        if item is not None:
            result[name] = omit_null_properties(item, options, root)
        elif any(name in each.get("required", ()) for each in owners) or any(
            "null" in (get_allowed_types(each) or {"null"})
            for each in expand_alternatives(options, root)
        ):
            result[name] = None
    return result
