"""Building a `jsonschema` validator whose patterns are ECMAScript's, as the standard requires."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import regress
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from jsonschema.protocols import Validator
from referencing import Registry

from needle.json_schema import Schema


def build_validator(schema: Schema) -> Validator:
    """Return a validator for `schema`, or raise `ValueError` if it is not a valid JSON schema."""
    validator_class, format_checker = _extend_draft(
        validators.validator_for(schema, Draft202012Validator)
    )
    try:
        validator_class.check_schema(dict(schema), format_checker=format_checker)
    except SchemaError as error:
        raise ValueError(f"at {error.json_path}, {error.message:.300}") from None
    # With `$schema`, a reference to the root would switch back to the unextended class.
    root = {key: value for key, value in schema.items() if key != "$schema"}
    # The default registry would fetch a remote $ref.
    validator: Validator = validator_class(root, registry=Registry(), format_checker=format_checker)
    return validator


@functools.lru_cache(maxsize=512)
def _compile_pattern(pattern: str) -> Callable[[str], object]:
    """Return a search function for an ECMAScript pattern, or else for a Python pattern."""
    with suppress(regress.RegressError):
        find = regress.Regex(pattern, "u").find
        return lambda text: find(text.encode(errors="replace").decode())
    with suppress(re.error):
        return re.compile(pattern).search
    return regress.Regex(pattern).find


def _is_valid_pattern(instance: object) -> bool:
    return not isinstance(instance, str) or bool(_compile_pattern(instance))


@functools.cache
def _extend_draft(draft: Any) -> tuple[Any, FormatChecker]:
    """Return a subclass of the validator `draft`, and its format checker, that use `regress`."""

    def check_additional_properties(
        validator: Any, additional: object, instance: object, schema: Schema
    ) -> Iterator[ValidationError]:
        if isinstance(instance, Mapping) and (patterns := schema.get("patternProperties")):
            matched_properties = {
                name: True
                for name in instance
                for pattern in patterns
                if _matches_pattern(pattern, name)
            }
            schema = {"properties": matched_properties | schema.get("properties", {})}
        yield from draft.VALIDATORS["additionalProperties"](validator, additional, instance, schema)

    format_checker = FormatChecker(())
    format_checker.checkers = dict(draft.FORMAT_CHECKER.checkers)
    format_checker.checks("regex", raises=regress.RegressError)(_is_valid_pattern)
    keywords = {
        "pattern": _check_pattern,
        "patternProperties": _check_pattern_properties,
        "additionalProperties": check_additional_properties,
    }
    return validators.extend(draft, keywords), format_checker  # type: ignore[no-untyped-call]


def _matches_pattern(pattern: str, text: str) -> bool:
    return _compile_pattern(pattern)(text) is not None


def _check_pattern(
    validator: Any, pattern: str, instance: object, schema: Schema
) -> Iterator[ValidationError]:
    if isinstance(instance, str) and not _matches_pattern(pattern, instance):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def _check_pattern_properties(
    validator: Any, patterns: Schema, instance: object, schema: Schema
) -> Iterator[ValidationError]:
    for name, value in instance.items() if isinstance(instance, Mapping) else ():
        for pattern, subschema in patterns.items():
            if _matches_pattern(pattern, name):
                yield from validator.descend(value, subschema, path=name, schema_path=pattern)
