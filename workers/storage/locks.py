"""Interprocess byte-range locks on a store's lock file.

They are open file description locks. Unlike POSIX record locks, they survive when other code in
the process opens and closes the same file. The kernel drops them when the process dies.
"""

import errno
import fcntl
import os
import struct
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

_POLL_INTERVAL = 0.002  # Seconds.
# The constant is 90 on every macOS, but only a Python built with a recent SDK exports it.
_F_OFD_SETLK = 90 if sys.platform == "darwin" else fcntl.F_OFD_SETLK

_open_files: weakref.WeakSet[FileIO] = weakref.WeakSet()


class LockFile:
    """A file in which each byte offset is an independent exclusive lock."""

    def __init__(self, path: Path) -> None:
        self._file = FileIO(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600))
        _open_files.add(self._file)

    def try_lock(self, offset: int) -> bool:
        """Lock the byte at `offset` without waiting. Return `False` if it is held elsewhere."""
        try:
            self._set_lock(fcntl.F_WRLCK, offset)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise
        return True

    def unlock(self, offset: int) -> None:
        self._set_lock(fcntl.F_UNLCK, offset)

    @contextmanager
    def hold(self, offset: int, timeout: float) -> Iterator[None]:
        """Lock the byte at `offset` during the block. Raise `TimeoutError` after `timeout`."""
        deadline = time.monotonic() + timeout
        while not self.try_lock(offset):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process has kept it locked for {timeout:g} s")
            time.sleep(_POLL_INTERVAL)
        try:
            yield
        finally:
            self.unlock(offset)

    def close(self) -> None:
        self._file.close()

    def _set_lock(self, lock_type: int, offset: int) -> None:
        # `struct flock`, whose fields each system orders differently. The process ID must be 0.
        if sys.platform == "darwin":
            request = struct.pack("qqihh", offset, 1, 0, lock_type, os.SEEK_SET)
        else:
            request = struct.pack("hhqqi4x", lock_type, os.SEEK_SET, offset, 1, 0)
        fcntl.fcntl(self._file, _F_OFD_SETLK, request)


def _close_inherited_files() -> None:
    """Close the lock files in a forked child, which would otherwise keep its parent's locks."""
    for file in list(_open_files):
        file.close()


os.register_at_fork(after_in_child=_close_inherited_files)
