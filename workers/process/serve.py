"""The main loop of a worker process."""

import inspect
import os
import pickle
import socket
import sys
import threading
import traceback
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

import anyio

from needle.errors import describe_error
from needle.workers.process import protocol, serialization

_parent_socket: socket.socket
_send_lock = threading.Lock()


def send_progress(call_id: str, message: str) -> None:
    """Send a progress message to the parent. This is the callback of a worker's `Context`."""
    _send_bytes(protocol.encode_message(protocol.Progress(call_id, message)))


def main() -> None:
    """Answer the parent's requests until it closes the socket, whose descriptor is `argv[1]`."""
    global _parent_socket
    _parent_socket = socket.socket(fileno=int(sys.argv[1]))
    # The parent detects a crash when this socket closes, so no child may inherit it.
    _parent_socket.set_inheritable(False)
    os.register_at_fork(after_in_child=_close_parent_socket)
    os.dup2(2, 1)  # Redirect stdout to stderr, because the parent's stdout may be parsed.
    reader, function, worker_pid = _parent_socket.makefile("rb"), None, os.getpid()
    while header := reader.read(protocol.LENGTH_HEADER.size):
        request = pickle.loads(reader.read(*protocol.LENGTH_HEADER.unpack(header)))
        reply: protocol.Reply
        try:
            if isinstance(request, serialization.SerializedCall):
                function, reply = serialization.deserialize_call(request), protocol.Success()
            else:
                assert function
                value, function = function(), None
                if inspect.isawaitable(value):
                    value = anyio.run(_await_result, value)
                reply = protocol.Success(value)
        except BaseException as error:
            reply = protocol.Failure(describe_error(error), traceback.format_exc())
        for stream in sys.stdout, sys.stderr:
            with suppress(Exception):
                stream.flush()
        if os.getpid() != worker_pid:  # A tool has forked, and this is its child.
            os._exit(0)
        try:
            data = protocol.encode_message(reply)
        except Exception as error:
            data = protocol.encode_message(protocol.UnserializableResult(describe_error(error)))
        _send_bytes(data)


def _close_parent_socket() -> None:
    if (descriptor := _parent_socket.detach()) >= 0:
        os.close(descriptor)


async def _await_result(value: Awaitable[Any]) -> Any:
    return await value


def _send_bytes(data: bytes) -> None:
    with _send_lock:
        _parent_socket.sendall(data)
