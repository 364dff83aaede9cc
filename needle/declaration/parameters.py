"""A tool's parameters: their JSON schema, and the validation of a call's arguments."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import to_json

from needle.declaration.exactness import ExactnessCheck, Problem
from needle.declaration.schema_generation import generate_schema

# jsonschema would double the time of `import needle`.
lazy from needle.declaration.validators import build_validator

_MAX_REPORTED_PROBLEMS = 10
# Prefixes of the error codes for a value that has the correct type but violates a constraint.
_PYDANTIC_CONSTRAINT_PREFIXES = (
    *("enum", "literal_error", "union_tag_invalid", "greater_than", "less_than", "multiple_of"),
    *("too_long", "too_short", "string_too_", "string_pattern_mismatch"),
)
_SCHEMA_CONSTRAINT_PREFIXES = ("enum", "const", "min", "max", "exclusiveM", "multipleOf", "pattern")


class InvalidArgumentsError(Exception):
    """A call's arguments do not conform to the tool's schema.

    `out_of_bounds` names the top-level arguments that violate an enum, a range or a pattern.
    `locations` has the JSON path of each problem.
    """

    def __init__(
        self,
        problems: list[str],
        *,
        out_of_bounds: list[str],
        locations: Sequence[tuple[str | int, ...]] = (),
    ) -> None:
        super().__init__("; ".join(problems[:_MAX_REPORTED_PROBLEMS]))
        self.out_of_bounds = out_of_bounds
        self.locations = locations


class Parameters(Protocol):
    """The JSON schema of a tool's parameters, with a validator for its arguments."""

    schema: Mapping[str, Any]

    def validate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return a new dict of typed values by parameter name, or raise `InvalidArgumentsError`."""


def convert_validation_error(error: ValidationError) -> InvalidArgumentsError:
    """Return the `InvalidArgumentsError` that describes Pydantic's `error` to the model."""
    details = error.errors(include_url=False)
    return InvalidArgumentsError(
        [
            _format_problem(detail["loc"], detail["msg"])
            + ("" if detail["type"] == "missing" else f", got {repr(detail['input'])[:80]}")
            for detail in details
        ],
        out_of_bounds=[
            _get_argument_name(detail["loc"])
            for detail in details
            if detail["type"].startswith(_PYDANTIC_CONSTRAINT_PREFIXES)
        ],
        locations=[detail["loc"] for detail in details if detail["type"] != "missing"],
    )


class ModelParameters:
    """Parameters that are the fields of a Pydantic model."""

    def __init__(self, model: type[BaseModel]) -> None:
        self._model = model
        model.model_rebuild()
        schema = generate_schema(TypeAdapter(model))
        self.schema: Mapping[str, Any] = {
            key: value for key, value in schema.items() if key not in ("title", "description")
        }
        # Pydantic drops unknown keys by default. `extra="forbid"` would also override nested models
        # that allow extra fields, so in that case `ExactnessCheck` rejects the unknown keys.
        allows_extra_fields = _allows_extra_fields(schema)
        self._extra: Literal["forbid"] | None = None if allows_extra_fields else "forbid"
        self._exactness_check = ExactnessCheck(schema, reject_unlisted_keys=allows_extra_fields)

    def validate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return dict(self._parse(arguments))

    def _parse(self, arguments: Mapping[str, Any]) -> BaseModel:
        normalized_arguments, problems = self._exactness_check.apply(arguments)
        try:
            # In JSON mode, a strict model accepts a string for a date or an enum.
            parsed = self._model.model_validate_json(
                to_json(normalized_arguments), extra=self._extra
            )
        except ValidationError as error:
            raise convert_validation_error(error) from None
        _raise_problems(problems)
        return parsed


class SchemaParameters:
    """Parameters defined by a JSON schema.

    With `reject_unlisted_keys`, a key that is not in `properties` is an error unless the schema
    explicitly allows additional properties.
    """

    def __init__(self, schema: Mapping[str, Any], *, reject_unlisted_keys: bool = False) -> None:
        self.schema: Mapping[str, Any] = copy.deepcopy(dict(schema))
        to_json(self.schema)  # Raises an error if the schema is not serializable.
        self._validator = build_validator(self.schema)
        if self.schema.get("type", "object") != "object":
            raise ValueError('the schema of the parameters must have "type": "object"')
        self._exactness_check = ExactnessCheck(self.schema, reject_unlisted_keys)

    def validate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        values, problems = self._exactness_check.apply(arguments)
        if errors := list(self._validator.iter_errors(values)):
            causes = [cause for error in errors for cause in error.context or [error]]
            raise InvalidArgumentsError(
                [_format_problem(cause.absolute_path, cause.message[:300]) for cause in causes],
                out_of_bounds=[
                    _get_argument_name(cause.absolute_path)
                    for cause in causes
                    if str(cause.validator).startswith(_SCHEMA_CONSTRAINT_PREFIXES)
                ],
                locations=[
                    tuple(cause.absolute_path) for cause in causes if cause.validator != "required"
                ],
            )
        _raise_problems(problems)
        return values


def _allows_extra_fields(schema: Mapping[str, Any]) -> bool:
    """Return whether any Pydantic model in `schema` allows fields that it does not declare."""
    models = [schema, *schema.get("$defs", {}).values()]
    return any(
        "properties" in model and model.get("additionalProperties", False) is not False
        for model in models
    )


def _raise_problems(problems: list[Problem]) -> None:
    if problems:
        raise InvalidArgumentsError(
            [_format_problem(*problem) for problem in problems], out_of_bounds=[]
        )


def _format_problem(path: Iterable[object], message: str) -> str:
    return f"{'.'.join(map(str, path)) or 'arguments'}: {message}"


def _get_argument_name(path: Iterable[object]) -> str:
    return str(next(iter(path), ""))
