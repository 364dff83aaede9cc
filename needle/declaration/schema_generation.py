"""Generating the JSON schema that a model is shown from a Pydantic type."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from needle.declaration.annotations import read_field_descriptions


class _SchemaGenerator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title only repeats the field's name, and uses prompt tokens.

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return _add_field_descriptions(super().model_schema(schema), schema["cls"])

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _add_field_descriptions(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _add_field_descriptions(super().typed_dict_schema(schema), schema.get("cls"))

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        """Sort `type` first in each schema, as in the schemas that models are trained on."""
        if isinstance(value, list):
            return [self.sort(item) for item in value]
        if not isinstance(value, dict) or parent_key == "default":
            return value
        keys = list(value) if parent_key == "properties" else sorted(value, key="type".__ne__)
        return {key: self.sort(value[key], key) for key in keys}


def add_descriptions(schema: Mapping[str, Any], descriptions: Mapping[str, str | None]) -> None:
    """Set the description of each property of `schema` that has none, in place."""
    for name, property_schema in schema.get("properties", {}).items():
        if description := descriptions.get(name):
            property_schema.setdefault("description", description)


def _add_field_descriptions(schema: dict[str, Any], cls: Any) -> dict[str, Any]:
    """Add the descriptions that Pydantic does not read, such as `Annotated[int, "Text."]`."""
    if cls is not None:
        add_descriptions(schema, read_field_descriptions(cls))
    return schema


def generate_schema(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    """Return the JSON schema of `adapter`'s type, with field descriptions and no field titles."""
    schema = adapter.json_schema(schema_generator=_SchemaGenerator)
    if "$ref" in schema:  # A recursive model's root is only a reference.
        schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    return schema
