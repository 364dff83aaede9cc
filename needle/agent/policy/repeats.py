"""Finding the calls that would repeat a side effect."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from needle.messages import Call, Results

_NO_EFFECT_STATUSES = ("error", "refused", "not_run", "withheld")
UNCERTAIN_STATUSES = ("unknown", "timeout", "interrupted")


def iter_unrepeatable_calls(steps: Sequence[Results]) -> Iterator[tuple[Call, int]]:
    """Yield the calls that ran in the last step, and those of any step that may have run.

    Each has the age of its step, which is 0 for the last.
    """
    for age, step in enumerate(reversed(steps)):
        for outcome in step.outcomes:
            ran_last = age == 0 and outcome.status not in _NO_EFFECT_STATUSES
            if ran_last or outcome.status in UNCERTAIN_STATUSES:
                yield outcome.call, age


class RepeatIndex:
    """Calls by their arguments, both as generated and as validated.

    The validated form matches a call that only spells out a default.
    """

    def __init__(self) -> None:
        self._entries: defaultdict[Hashable, list[tuple[object, int]]] = defaultdict(list)

    def add(self, call: Call, values: Mapping[str, Any] | None, age: int) -> None:
        for arguments in call.arguments, values:
            if arguments is not None:
                self._entries[call.name, _hash_arguments(arguments)].append((arguments, age))

    def find_age(self, call: Call, values: Mapping[str, Any]) -> int | None:
        """Return the age of the call that `call` repeats, or `None` if it is new."""
        for arguments in (call.arguments, values) if self._entries else ():
            for earlier, age in self._entries.get((call.name, _hash_arguments(arguments)), ()):
                with suppress(Exception):  # Some types, such as arrays, cannot be compared.
                    if earlier == arguments:
                        return age
        return None


def _hash_arguments(arguments: Mapping[str, Any]) -> int:
    with suppress(Exception):  # A type may claim to be hashable, and have a mutable field.
        return _hash_value(arguments)
    return 0


def _hash_value(value: Any) -> int:
    """Return a hash that is the same for equal values, mutable ones included."""
    if isinstance(value, Mapping):
        return hash(frozenset((key, _hash_value(item)) for key, item in value.items()))
    if isinstance(value, list | tuple):
        return hash(tuple(map(_hash_value, value)))
    if isinstance(value, Set):
        return hash(frozenset(value))
    if isinstance(value, BaseModel):
        return _hash_value(dict(value))
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return _hash_value([getattr(value, field.name) for field in fields if field.compare])
    return hash(value) if isinstance(value, Hashable) else 0
