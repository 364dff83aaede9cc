"""Evaluating type annotations, and reading the descriptions in them."""

import ast
import importlib.util
import inspect
import sys
import textwrap
from annotationlib import Format, ForwardRef, call_evaluate_function
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, reduce
from itertools import pairwise
from types import ModuleType, SimpleNamespace
from typing import Annotated, Any, TypeAliasType, Union, get_args, get_origin, get_type_hints

from pydantic.fields import FieldInfo

from needle.declaration.context import Context


class AnnotationScope:
    """The names that the annotations of one function or class may refer to."""

    def __init__(self, owner: Any) -> None:
        self._module = sys.modules.get(getattr(owner, "__module__", ""))
        self._globals = getattr(owner, "__globals__", vars(self._module) if self._module else {})
        self._locals = _get_defining_locals(owner)
        # A method may use the type parameters and the nested classes of its class.
        *class_path, _ = getattr(owner, "__qualname__", "").split(".")
        cls = reduce(lambda outer, name: getattr(outer, name, None), class_path, self._module)
        if isinstance(cls, type):
            self._locals |= {
                name: value
                for name, value in vars(cls).items()
                if isinstance(value, type | TypeAliasType)
            }
        for generic in cls, owner:
            self._locals |= {
                parameter.__name__: parameter
                for parameter in getattr(generic, "__type_params__", ())
            }

    def evaluate(self, annotation: Any) -> Any:
        """Return the type that `annotation` denotes, or raise `NameError`."""
        if annotation is inspect.Parameter.empty:
            return Any
        annotated_object = SimpleNamespace(__annotations__={"hint": annotation})
        hints = get_type_hints(annotated_object, self._globals, self._locals, include_extras=True)
        return _unwrap_alias(hints["hint"])

    def is_context(self, annotation: Any, visited_aliases: tuple[object, ...] = ()) -> bool:
        """Return whether `annotation` refers to `Context`, even if it cannot be evaluated."""
        if isinstance(annotation, str | ForwardRef):
            annotation = self._evaluate_partially(annotation)
        origin = get_origin(annotation) or annotation
        if isinstance(origin, TypeAliasType) and origin not in visited_aliases:
            value = call_evaluate_function(origin.evaluate_value, Format.FORWARDREF)
            scope = self if origin.__module__ not in sys.modules else AnnotationScope(origin)
            return scope.is_context(value, (*visited_aliases, origin))
        if origin in (Annotated, Union):
            members = get_args(annotation)[: 1 if origin is Annotated else None]
            return any(self.is_context(member, visited_aliases) for member in members)
        return origin is Context

    def _evaluate_partially(self, annotation: str | ForwardRef) -> Any:
        """Evaluate `annotation`, leaving a `ForwardRef` for each name that is undefined."""
        with suppress(NameError, AttributeError):
            return self.evaluate(annotation)
        if isinstance(annotation, str):
            annotation = ForwardRef(annotation.strip("'\""))
        names = self._type_checking_names | self._locals
        return annotation.evaluate(globals=self._globals, locals=names, format=Format.FORWARDREF)

    @cached_property
    def _type_checking_names(self) -> dict[str, Any]:
        """The module's globals, plus the names that it defines under `if TYPE_CHECKING:`.

        An import statement is skipped unless its module is already in `sys.modules`.
        """
        names = {"Context": Context, **self._globals}  # For code whose source is unavailable.
        for statement in _iter_type_checking_statements(self._module):
            if isinstance(statement, ast.ImportFrom | ast.Import):
                for alias in statement.names:
                    names.pop(alias.asname or alias.name, None)
                if not _is_imported(statement, self._module):
                    continue
            with suppress(Exception):
                exec(compile(ast.Module([statement], []), "<annotations>", "exec"), names)
        return names


def find_description(hint: Any) -> str | None:
    """Return the description in `Annotated` metadata: a string, a `Doc` or a `Field`."""
    hint = _unwrap_alias(hint)
    if get_origin(hint) is Annotated:
        return _read_metadata_description(hint.__metadata__) or find_description(hint.__origin__)
    members = [member for member in get_args(hint) if member is not type(None)]
    # `X | None`, `NotRequired[X]` and the like, but not `list[X]`, whose X describes an item.
    is_wrapper = len(members) == 1 and (
        get_origin(hint) is Union or not isinstance(get_origin(hint), type)
    )
    return find_description(members[0]) if is_wrapper else None


def read_field_descriptions(cls: type) -> dict[str, str | None]:
    """Return the descriptions of a class's fields, from `Annotated` and attribute docstrings."""
    descriptions: dict[str, str | None] = dict(_iter_attribute_docstrings(cls))
    hints: dict[str, Any] = {}
    with suppress(NameError):
        hints = get_type_hints(cls, include_extras=True)
    for name, hint in hints.items():
        descriptions[name] = find_description(hint) or descriptions.get(name)
    fields = getattr(cls, "__pydantic_fields__", {})
    return {
        (name in fields and fields[name].alias) or name: text for name, text in descriptions.items()
    }


def _iter_attribute_docstrings(cls: type) -> Iterator[tuple[str, str]]:
    with suppress(OSError, TypeError, SyntaxError):
        definition = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
        for statements in pairwise(getattr(definition, "body", ())):
            match statements:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    yield name, inspect.cleandoc(text)


def _read_metadata_description(metadata: Any) -> str | None:
    for item in reversed(metadata):
        text = item.description if isinstance(item, FieldInfo) else item
        if isinstance(text := getattr(text, "documentation", text), str):
            return inspect.cleandoc(text)
    return None


def _unwrap_alias(hint: Any) -> Any:
    """Replace an outermost `type` alias, which Pydantic would turn into a reference."""
    while isinstance(hint, TypeAliasType):
        try:
            hint = hint.__value__
        except NameError:  # Pydantic reports the error later, unless this is an alias of `Context`.
            break
    return hint


def _get_defining_locals(owner: Any) -> dict[str, Any]:
    """Return the locals of the active frame that defines the function `owner`, if there is one.

    A string annotation may refer to one of them, and the function has no closure cell for it.
    """
    code = getattr(owner, "__code__", None)
    frame = inspect.currentframe()
    while frame and not (code and code in frame.f_code.co_consts):
        frame = frame.f_back
    return dict(frame.f_locals) if frame and frame.f_locals is not frame.f_globals else {}


def _iter_type_checking_statements(module: ModuleType | None) -> Iterator[ast.stmt]:
    """Yield the imports and type aliases in the `if TYPE_CHECKING:` blocks of `module`."""
    with suppress(OSError, TypeError, SyntaxError):
        for node in ast.parse(inspect.getsource(module) if module else "").body:
            if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
                yield from (
                    statement
                    for statement in node.body
                    if isinstance(statement, ast.Import | ast.ImportFrom | ast.TypeAlias)
                    or (
                        isinstance(statement, ast.Assign | ast.AnnAssign)
                        and isinstance(statement.value, ast.Subscript)
                    )
                )


def _is_imported(statement: ast.Import | ast.ImportFrom, module: ModuleType | None) -> bool:
    """Return whether every module that `statement` imports is already in `sys.modules`."""
    if isinstance(statement, ast.Import):
        return all(alias.name in sys.modules for alias in statement.names)
    relative_name = "." * statement.level + (statement.module or "")
    with suppress(ImportError):
        return (
            importlib.util.resolve_name(relative_name, getattr(module, "__package__", None))
            in sys.modules
        )
    return False
