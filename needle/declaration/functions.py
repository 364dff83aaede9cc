"""Introspection of callables: functions, methods, partials and objects with `__call__`."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any


def unwrap_callable(fn: Callable[..., Any]) -> Any:
    """Return the function or class whose source has the annotations and the docstring of `fn`."""
    fn = inspect.unwrap(fn)
    if isinstance(fn, functools.partial):
        return unwrap_callable(fn.func)
    return fn if inspect.isroutine(fn) or inspect.isclass(fn) else type(fn).__call__


def is_async(fn: Callable[..., Any]) -> bool:
    """Return whether `fn` or its `__call__` method is a coroutine function."""
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def read_signature(fn: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, with a `ForwardRef` for each name that is not defined at run time."""
    return inspect.signature(fn, annotation_format=Format.FORWARDREF)
