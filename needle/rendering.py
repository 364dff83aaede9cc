"""Converting a tool's result to bounded text for a model, or to JSON for the store and server."""

import dataclasses
import json
import math
import re
import sys
from collections import UserString
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from datetime import timedelta
from enum import Enum
from itertools import chain, count, islice, repeat
from types import SimpleNamespace
from typing import Any, Self

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from needle.errors import describe_error

RESULT_LIMIT = 16_000  # Characters.
_MAX_BUFFERED_ITEMS = RESULT_LIMIT // 2  # More items than a rendered result can contain.
_UNSUPPORTED = sentinel("_UNSUPPORTED")
_MAX_DEPTH = 100
_MAX_INTEGER_BITS = 14_000  # Python refuses to convert more than 4,300 digits.
_TRUNCATION_NOTICE = "\n[cut here: the rest, after {} characters, is not shown]"
_TRAILING_NOTICE = re.compile(re.escape(_TRUNCATION_NOTICE).replace(r"\{\}", r"\d+") + "$")


class BufferedIterator:
    """An iterator whose first items were read ahead, so that rendering does not consume it."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.head = list(islice(source, _MAX_BUFFERED_ITEMS))
        self.is_complete = len(self.head) < _MAX_BUFFERED_ITEMS
        self._items = chain(self.head, () if self.is_complete else source)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._items)


class DictWithText(dict[str, Any]):
    """Structured data with an accompanying `text`. Both are rendered."""

    text = ""


def buffer_iterator(value: object) -> object:
    """Wrap an iterator in a `BufferedIterator`, and return any other value unchanged.

    Call this in the thread that produced `value`, because a database cursor may be bound to it.
    """
    # The `repr` of `count` and `repeat` already describes all of their items.
    if isinstance(value, Iterator) and not isinstance(value, count | repeat):
        return BufferedIterator(value)
    return value


def truncate_text(text: str, limit: int) -> str:
    """Return at most `limit` characters of `text`, followed by a notice if it was truncated.

    A notice from an earlier truncation is replaced.
    """
    if len(text) <= limit:
        return text
    prefix = _TRAILING_NOTICE.sub("", text[: limit + len(_TRUNCATION_NOTICE) + 8])[:limit]
    return prefix + _TRUNCATION_NOTICE.format(len(prefix))


def render_result(value: object, limit: int = RESULT_LIMIT) -> str:
    """Return a string unchanged and any other value as JSON, truncated to `limit` characters.

    The conversion stops soon after `limit`, so its cost does not grow with the size of `value`.
    """
    if not isinstance(value, str):
        value = json.dumps(_JsonConverter(limit).convert(value), ensure_ascii=False)
    return truncate_text(value, limit)


def to_jsonable(value: object) -> Any:
    """Convert all of `value` to types that `json.dumps` accepts."""
    return _JsonConverter(sys.maxsize).convert(value)


class _JsonConverter:
    """Converts a value to JSON types, and stops once the JSON must exceed `character_limit`."""

    def __init__(self, character_limit: int) -> None:
        self._remaining_characters = character_limit
        self._ancestor_ids: set[int] = set()

    def convert(self, value: Any) -> Any:
        self._remaining_characters -= 1
        cls = type(value)
        if cls is str:
            value = value[: max(0, self._remaining_characters) + 1]
            self._remaining_characters -= len(value)
            return value
        if value is None or cls is bool or (cls is int and value.bit_length() < _MAX_INTEGER_BITS):
            return value
        if cls is float:
            return value if math.isfinite(value) else json.dumps(value)
        if id(value) in self._ancestor_ids:
            return "[a circular reference]"
        if len(self._ancestor_ids) >= _MAX_DEPTH:
            return f"[cut here: nested more than {_MAX_DEPTH} deep]"
        self._ancestor_ids.add(id(value))
        try:
            return self._convert_container(value)
        except Exception as error:
            return f"[a {cls.__name__} that cannot be shown: {describe_error(error):.200}]"
        finally:
            self._ancestor_ids.remove(id(value))

    def _convert_container(self, value: Any) -> Any:
        if type(value) is dict:
            converted = {}
            for key, item in self._iter_within_limit(value.items()):
                name = self._convert_key(key)
                while name in converted:  # Such as 1 and "1".
                    name += f" ({type(key).__name__})"
                converted[name] = self.convert(item)
            return converted
        if type(value) in (list, tuple):
            return [self.convert(item) for item in self._iter_within_limit(value)]
        self._remaining_characters += 1  # `convert` counts the simplified value instead.
        max_items = min(max(0, self._remaining_characters), sys.maxsize - 1) + 1
        return self.convert(_simplify_value(value, max_items))

    def _convert_key(self, key: object) -> str:
        converted = self.convert(key)
        return (
            converted if isinstance(converted, str) else json.dumps(converted, ensure_ascii=False)
        )

    def _iter_within_limit(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            if self._remaining_characters < 0:
                return
            yield item


def _simplify_value(value: Any, max_items: int) -> object:
    """Return a value of a simpler type with the same content. `str` would often abbreviate it."""
    match value:
        case UserString() | timedelta():  # In ISO 8601, 400 days would be a year and 35 days.
            return str(value)
        case SimpleNamespace():
            return vars(value)
        case Enum():
            return value.value
        case str():
            return str.__str__(value)
        case float():
            return float(value)
        case int():
            bit_count = value.bit_length()
            is_convertible = bit_count < _MAX_INTEGER_BITS
            return int(value) if is_convertible else f"[cut here: an int of {bit_count:,} bits]"
        case bytes() | bytearray() | memoryview():
            return bytes(value[: 4 * max_items]).decode(errors="backslashreplace")
        case BaseModel():
            return value.model_dump()
        case DictWithText():
            return {"text": value.text, "data": dict(value)}
        case Mapping():
            return dict(islice(value.items(), max_items))
        case BufferedIterator():
            return (
                value.head if value.is_complete else [*value.head, "[cut here: more items follow]"]
            )
        case BaseException():
            return describe_error(value)
        case range() | type() | Iterator():
            return repr(value)  # Iterating would consume the caller's result.
    if (record := _simplify_record(value)) is not _UNSUPPORTED:
        return record
    if (table := _simplify_table(value, max_items)) is not _UNSUPPORTED:
        return table
    with suppress(ValueError, TypeError):  # Dates, decimals, paths, UUIDs and the like.
        return to_jsonable_python(value)
    return _simplify_unknown(value)


def _simplify_record(value: Any) -> object:
    """Convert a dataclass, a database row or a similar record. Otherwise return `_UNSUPPORTED`."""
    cls = type(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if attributes := getattr(cls, "__attrs_attrs__", None):
        return {attribute.name: getattr(value, attribute.name) for attribute in attributes}
    if hasattr(cls, "_asdict"):  # A named tuple, or a row of SQLAlchemy.
        return value._asdict()
    if cls.__module__ == "sqlite3" and hasattr(cls, "keys"):
        return _zip_columns(value.keys(), value)
    if cls.__module__ == "xml.etree.ElementTree" and hasattr(value, "tag"):
        return sys.modules[cls.__module__].tostring(value, encoding="unicode")
    return _UNSUPPORTED


def _simplify_table(value: Any, max_items: int) -> object:
    """Convert an array, a data frame or a sized iterable. Otherwise return `_UNSUPPORTED`.

    NumPy, pandas, Polars and Arrow are detected by their attributes, to avoid importing them.
    """
    cls = type(value)
    if hasattr(cls, "itertuples"):
        head = value.iloc[:max_items]
        has_labels = any(head.index.names) or list(head.index) != list(range(len(head)))
        head = head.reset_index(allow_duplicates=True) if has_labels else head
        return [_zip_columns(head.columns, row) for row in head.itertuples(index=False, name=None)]
    if hasattr(cls, "iloc"):
        head = value.iloc[:max_items]
        return _zip_columns(head.index, head)
    for method in "to_dicts", "to_pylist":
        if hasattr(cls, method):
            return getattr(value[: min(max_items, len(value))], method)()
    if hasattr(cls, "as_py"):
        return value.as_py()
    if hasattr(cls, "getA"):  # Each row of a NumPy matrix is a matrix again.
        return value.getA()
    dtype = getattr(value, "dtype", None)
    if getattr(dtype, "kind", None) in ("m", "M") and hasattr(cls, "astype"):
        return (value[:max_items] if value.ndim else value).astype(str).tolist()
    if hasattr(cls, "tolist") and getattr(value, "ndim", 1) == 0:
        names = getattr(dtype, "names", None)
        return {name: value[name] for name in names} if names else value.tolist()
    if isinstance(value, Sized) and isinstance(value, Iterable) and not hasattr(cls, "as_string"):
        return list(islice(value, max_items))
    return _UNSUPPORTED


def _simplify_unknown(value: Any) -> object:
    """Return `str(value)`, or its public attributes if it has only the default `repr`."""
    cls: Any = type(value)
    if cls.__str__ is object.__str__ and cls.__repr__ is object.__repr__:
        attributes = getattr(value, "__dict__", {})
        if public_attributes := {
            name: item for name, item in attributes.items() if not name.startswith("_")
        }:
            return public_attributes
    return str(value)


def _zip_columns(names: Iterable[Any], values: Iterable[Any]) -> dict[Any, Any]:
    """Return a row as a dict. Duplicate column names, as from a join, get a numeric suffix."""
    row: dict[Any, Any] = {}
    counts: dict[Any, int] = {}
    for name, value in zip(names, values, strict=True):
        counts[name] = counts.get(name, 0) + 1
        row[name if counts[name] == 1 else f"{name} ({counts[name]})"] = value
    return row
