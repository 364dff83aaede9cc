"""Synchronization across threads and event loops. anyio's primitives each belong to one loop."""

import contextvars
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine
from typing import Any, Self
lazy import asyncio

import anyio
import sniffio
lazy import trio

_detached_tasks: set[object] = set()  # asyncio references its tasks only weakly.
_fork_count = 0


def get_threadsafe_scheduler() -> Callable[..., object]:
    """Return a function by which any thread can schedule a callback on the current event loop.

    `anyio.from_thread` would block the calling thread until the callback has run.
    """
    if sniffio.current_async_library() == "trio":
        return trio.lowlevel.current_trio_token().run_sync_soon
    return asyncio.get_running_loop().call_soon_threadsafe


def spawn_detached(function: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Start a task outside any task group, with the caller's context. It must not raise."""
    if sniffio.current_async_library() == "trio":
        trio.lowlevel.spawn_system_task(function, context=contextvars.copy_context())
    else:
        _detached_tasks.add(task := asyncio.create_task(function()))
        task.add_done_callback(_detached_tasks.discard)


class ChannelFullError(RuntimeError):
    """A sender exceeded a channel's capacity, which is a bug in the sender."""


class ThreadChannel[T]:
    """A bounded channel from one thread to the task that created it.

    An actor never waits for a caller, so the receiver sets `capacity` to the most messages that its
    request can produce. Leaving the `with` block closes the channel, which cancels that request.
    """

    __slots__ = (
        "_arrived",
        "_messages",
        "_posted_count",
        "_received_count",
        "_schedule",
        "capacity",
        "closed",
    )

    def __init__(self, capacity: int = 1) -> None:
        self.capacity = capacity
        self.closed = False
        self._messages: deque[T] = deque()
        self._arrived: anyio.Event | None = None
        self._posted_count = self._received_count = 0  # Each has one writer, so needs no lock.
        self._schedule = get_threadsafe_scheduler()

    def post(self, message: T) -> None:
        """Send without blocking. A closed channel discards `message`, and a full one raises."""
        if self.closed:
            return
        if self._posted_count - self._received_count >= self.capacity:
            raise ChannelFullError(f"The channel already has {self.capacity} unread messages.")
        self._posted_count += 1
        try:
            self._schedule(self._deliver, message)
        except RuntimeError:  # The receiver's event loop has ended.
            self.closed = True

    def offer(self, message: T) -> None:
        """Post a message that may be lost, such as progress, unless the channel is half full."""
        if self._posted_count - self._received_count < self.capacity // 2:
            self.post(message)

    async def receive(self) -> T:
        """Return the next message. Cancellation loses no message."""
        while not self._messages:
            self._arrived = anyio.Event()
            await self._arrived.wait()
        self._received_count += 1
        return self._messages.popleft()

    def _deliver(self, message: T) -> None:
        self._messages.append(message)
        if self._arrived is not None:
            self._arrived.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.closed = True


class ThreadSafeSemaphore:
    """A FIFO semaphore that any number of threads and event loops can share."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._reset()

    def _reset(self) -> None:
        self._fork_count = _fork_count
        self._free = self.count
        self._mutex = threading.Lock()
        self._waiters: OrderedDict[ThreadChannel[None], None] = OrderedDict()

    @property
    def _lock(self) -> threading.Lock:
        if self._fork_count != _fork_count:  # The holders and waiters stayed in the parent process.
            self._reset()
        return self._mutex

    @property
    def acquired_count(self) -> int:
        return self.count - self._free

    def try_acquire(self) -> bool:
        with self._lock:
            if not self._free:
                return False
            self._free -= 1
            return True

    async def acquire(self) -> None:
        """Wait for a slot. If this is cancelled, no slot is acquired."""
        with self._lock:
            if self._free:
                self._free -= 1
                return
            waiter: ThreadChannel[None] = ThreadChannel()
            self._waiters[waiter] = None
        try:
            await waiter.receive()
        except BaseException:
            with self._lock:
                granted = waiter not in self._waiters and not waiter.closed
                self._waiters.pop(waiter, None)
            if granted:
                self.release()
            raise

    def release(self) -> None:
        with self._lock:
            while self._waiters:
                waiter, _ = self._waiters.popitem(last=False)
                waiter.post(None)
                if not waiter.closed:
                    return
            self._free = min(self._free + 1, self.count)


def _count_fork() -> None:
    global _fork_count
    _fork_count += 1


os.register_at_fork(after_in_child=_count_fork)
