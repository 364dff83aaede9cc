"""Tool schemas for chat templates that render only part of JSON Schema.

The template gets an outline that it can render. Whatever the outline leaves out is appended to the
parameter's description as JSON, so the model still sees the complete schema.
"""

from collections.abc import Mapping, Set
from typing import Any

from needle.dialects.base import dump_json
from needle.json_schema import Schema, expand_alternatives, get_allowed_types, resolve_reference
from needle.messages import ToolSpec

_MAX_INLINED_REFERENCES = 64  # For each tool. Shared definitions can multiply exponentially.
_DEFINITION_KEYS = "$defs", "definitions"
_ANNOTATION_KEYS = frozenset({"title", "description", "$schema", "$id", "$comment"})
_SCALAR_ITEMS = [{"type": name} for name in ("string", "integer", "number", "boolean")]


def simplify_tool(tool: ToolSpec, *, renders_default: bool) -> ToolSpec:
    """Return `tool` with outlined parameters, and the rest of their schemas in descriptions."""
    schema = _ReferenceInliner(tool.parameters).inline_root()
    outline = _build_outline({**schema, "type": "object"})
    for name, property_schema in schema.get("properties", {}).items():
        if isinstance(property_schema, Mapping) and name in outline["properties"]:
            property_outline = outline["properties"][name]
            rendered_keys = _get_rendered_keys(property_schema, renders_default)
            if note := _describe_omitted(property_schema, rendered_keys):
                property_outline["description"] = (
                    f"{property_outline.get('description', '')} {note}".lstrip()
                )
    rendered_keys = {"type", "properties", "required"}
    if schema.get("additionalProperties") is False:
        rendered_keys.add("additionalProperties")
    note = _describe_omitted(schema, rendered_keys)
    return ToolSpec(tool.name, f"{tool.description} {note}".strip(), outline)


def _get_rendered_keys(schema: Schema, renders_default: bool) -> set[str]:
    """Return the keywords of a parameter's `schema` that the template renders completely."""
    keys = {"default"} if renders_default or schema.get("default") is None else set()
    if isinstance(schema.get("type"), str):
        keys.add("type")
    if schema.get("type") == "string":
        keys.add("enum")
    if schema.get("items") in _SCALAR_ITEMS:
        keys.add("items")
    if schema.get("anyOf") == [{"type": "string"}, {"type": "null"}]:
        keys.add("anyOf")
    return keys


def _describe_omitted(schema: Schema, rendered_keys: Set[str]) -> str:
    """Return a sentence with the keywords that are not rendered, or "" if there are none."""
    skipped = rendered_keys | _ANNOTATION_KEYS
    omitted = {key: value for key, value in schema.items() if key not in skipped}
    return f"JSON schema: {dump_json(omitted)}" if omitted else ""


def _build_outline(schema: object) -> dict[str, Any]:
    """Reduce `schema` to one type and the keywords that every template supports."""
    alternatives = expand_alternatives(schema, {})
    non_null = [subschema for subschema in alternatives if get_allowed_types(subschema) != {"null"}]
    source = non_null[0] if len(non_null) == 1 else schema if isinstance(schema, Mapping) else {}
    outline = {
        key: source[key] for key in ("description", "default", "enum", "required") if key in source
    }
    types = set().union(*map(get_allowed_types, alternatives))
    if "null" in types:
        outline["nullable"] = True
    if len(types := types - {"null"}) == 1:
        outline["type"] = types.pop()
    if outline.get("type") == "object":
        # Without `properties`, Gemma's template lists an object's keywords as its fields.
        properties = source.get("properties", {})
        outline["properties"] = {
            name: _build_outline(subschema) for name, subschema in properties.items()
        }
    if "items" in source:
        outline["items"] = _build_outline(source["items"])
    return outline


class _ReferenceInliner:
    """Replaces each `$ref` with its target. If one is recursive, it and the definitions remain."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._inlined_count = 0
        self._needs_definitions = False

    def inline_root(self) -> dict[str, Any]:
        body = {key: value for key, value in self._root.items() if key not in _DEFINITION_KEYS}
        schema: dict[str, Any] = self._inline(body, ("#",))
        if self._needs_definitions:
            schema |= {key: self._root[key] for key in _DEFINITION_KEYS if key in self._root}
        return schema

    def _inline(self, node: Any, references: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [self._inline(item, references) for item in node]
        if not isinstance(node, Mapping):
            return node
        inlined = {key: self._inline(value, references) for key, value in node.items()}
        if not isinstance(target := resolve_reference(node.get("$ref"), self._root), Mapping):
            return inlined
        if node["$ref"] in references or self._inlined_count >= _MAX_INLINED_REFERENCES:
            self._needs_definitions = True
            return inlined
        self._inlined_count += 1
        return self._inline(target, (*references, inlined.pop("$ref"))) | inlined
