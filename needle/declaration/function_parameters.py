"""Deriving a tool's parameters from the signature of a Python callable."""

import functools
import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from types import GenericAlias
from typing import (
    Annotated,
    Any,
    NotRequired,
    ParamSpecArgs,
    ParamSpecKwargs,
    ReadOnly,
    Required,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, create_model
from pydantic.fields import FieldInfo

from needle.declaration.annotations import AnnotationScope, find_description
from needle.declaration.functions import read_signature, unwrap_callable
from needle.declaration.parameters import ModelParameters
from needle.declaration.schema_generation import add_descriptions

_OMITTED = sentinel("_OMITTED")  # The default of a `TypedDict` key that is not required.


class FunctionParameters(ModelParameters):
    """Parameters derived from the signature of `fn`.

    `Context` parameters and the arguments that a partial has bound are hidden from the model.
    `descriptions` applies to the parameters whose annotation has no description.
    """

    def __init__(self, fn: Callable[..., Any], descriptions: Mapping[str, str]) -> None:
        self._context_names: list[str] = []
        self._positional_names: list[str] = []
        self._variadic_name: str | None = None
        # The keys are generated, because Pydantic rejects field names like `schema` or `_private`.
        self._fields: dict[str, Parameter] = {}
        self._hidden_names = set(_list_bound_keywords(fn))
        extra_type = self._read_parameters(fn)
        fields: dict[str, Any] = {
            key: (
                Annotated[parameter.annotation, Field(alias=parameter.name)],
                ... if parameter.default is Parameter.empty else parameter.default,
            )
            for key, parameter in self._fields.items()
        }
        if extra_type not in (None, Any):
            fields["__pydantic_extra__"] = GenericAlias(dict, (str, extra_type)), Field(init=False)
        config = ConfigDict(extra="forbid" if extra_type is None else "allow")
        try:
            super().__init__(create_model("Arguments", __config__=config, **fields))
        except PydanticUserError:
            for parameter in self._fields.values():
                _require_json_schema(parameter.name, parameter.annotation)
            raise
        self._hidden_names.update(self._context_names)
        self.schema = {
            keyword: value for keyword, value in self.schema.items() if value is not False
        }
        annotated_descriptions = {
            parameter.name: find_description(parameter.annotation)
            for parameter in self._fields.values()
        }
        add_descriptions(self.schema, annotated_descriptions)
        add_descriptions(
            self.schema, {name.lstrip("*"): text for name, text in descriptions.items()}
        )

    def _read_parameters(self, fn: Callable[..., Any]) -> Any:
        """Populate the fields. Return the value type of `**kwargs`, or `None` if there is none."""
        scope, extra_type = AnnotationScope(unwrap_callable(fn)), None
        positional_or_keyword_names: list[str] = []
        for name, parameter in read_signature(fn).parameters.items():
            if name in self._hidden_names:
                continue
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                self._positional_names.append(name)
            elif parameter.kind is Parameter.POSITIONAL_OR_KEYWORD:
                positional_or_keyword_names.append(name)
            if scope.is_context(parameter.annotation):
                self._context_names.append(name)
                continue
            hint = scope.evaluate(parameter.annotation)
            if parameter.kind is Parameter.VAR_KEYWORD:
                extra_type = self._read_variadic_keywords(hint)
            elif parameter.kind is not Parameter.VAR_POSITIONAL:
                self._add_field(name, hint, parameter.default)
            elif not _is_untyped(hint):
                self._variadic_name = name
                self._positional_names += positional_or_keyword_names
                self._add_field(name, GenericAlias(list, hint), Field(default_factory=list))
        return extra_type

    def _read_variadic_keywords(self, hint: Any) -> Any:
        """Return the value type of `**kwargs: hint`.

        For `Unpack[SomeTypedDict]`, add a field for each key and return `None`.
        """
        if get_origin(hint) is not Unpack:
            return Any if _is_untyped(hint) else hint
        (typed_dict,) = get_args(hint)
        for name, item_hint in get_type_hints(typed_dict, include_extras=True).items():
            is_required = name in typed_dict.__required_keys__
            while (qualifier := get_origin(item_hint)) in (Required, NotRequired, ReadOnly):
                if qualifier is not ReadOnly:
                    is_required = qualifier is Required
                (item_hint,) = get_args(item_hint)
            if name not in self._hidden_names:
                self._add_field(name, item_hint, Parameter.empty if is_required else _OMITTED)
        return None

    def _add_field(self, name: str, hint: Any, default: object) -> None:
        parameter = Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=hint)
        self._fields[f"needle_field_{len(self._fields)}"] = parameter

    def validate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        parsed = self._parse(arguments)
        values = {
            name: value
            for name, value in (parsed.model_extra or {}).items()
            if name not in self._hidden_names
        }
        for key, parameter in self._fields.items():
            default = parameter.default
            if (
                key in parsed.model_fields_set
                or default is Parameter.empty
                or isinstance(default, FieldInfo)
            ):
                values[parameter.name] = getattr(parsed, key)
            elif default is not _OMITTED:
                # Pydantic copies a default, which would break a sentinel or a shared object.
                values[parameter.name] = default
        return values

    def build_call_arguments(
        self, values: Mapping[str, Any], context: object
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and keyword arguments of a call with validated `values`."""
        keywords = {**values, **dict.fromkeys(self._context_names, context)}
        positional = [keywords.pop(name) for name in self._positional_names]
        if self._variadic_name:
            positional += keywords.pop(self._variadic_name)
        return positional, keywords


def _is_untyped(hint: Any) -> bool:
    """Return whether `*args` or `**kwargs` has no specific type, as in a decorator's wrapper."""
    return (
        hint in (Any, object)
        or isinstance(hint, ParamSpecArgs | ParamSpecKwargs)
        or get_origin(hint) is Unpack
    )


def _list_bound_keywords(fn: Callable[..., Any]) -> list[str]:
    if not isinstance(fn, functools.partial):
        return _list_bound_keywords(fn.__wrapped__) if hasattr(fn, "__wrapped__") else []
    return [*fn.keywords, *_list_bound_keywords(fn.func)]


def _require_json_schema(name: str, hint: Any) -> None:
    """Raise a `TypeError` that names the parameter if `hint` has no JSON schema."""
    try:
        TypeAdapter(hint).json_schema()
    except PydanticUserError:
        raise TypeError(
            f"parameter {name!r} has the type {inspect.formatannotation(hint)}, which has no JSON "
            "schema. Use a JSON type or a Pydantic model, or pass the object through `deps`"
        ) from None
