"""The messages between the parent and a worker process. Each is a pickle after its length.

The parent sends a `SerializedCall`, and after the reply it sends `StartCall`. The worker answers
each with one `Reply`, which any number of `Progress` messages may precede.
"""

import pickle
import struct
from dataclasses import dataclass
from typing import Any

LENGTH_HEADER = struct.Struct("!Q")


@dataclass(frozen=True, slots=True)
class StartCall:
    """Tells the worker to run the call that it has loaded."""


@dataclass(frozen=True, slots=True)
class Progress:
    call_id: str
    message: str


@dataclass(frozen=True, slots=True)
class Success:
    value: Any = None


@dataclass(frozen=True, slots=True)
class Failure:
    """Loading or running the call raised an exception."""

    message: str
    traceback: str


@dataclass(frozen=True, slots=True)
class UnserializableResult:
    """The call ran, but its result could not be pickled or unpickled."""

    cause: str


type Reply = Success | Failure | UnserializableResult


def encode_message(message: object) -> bytes:
    data = pickle.dumps(message)
    return LENGTH_HEADER.pack(len(data)) + data
