"""A background event loop, for callers that have no loop or cannot use their own.

There is one for each backend. Each runs in a daemon thread that is started on first use.
"""

import atexit
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Literal, Self, get_args

import anyio
from anyio.from_thread import BlockingPortal

from needle.channels import ThreadChannel, get_threadsafe_scheduler
from needle.errors import UsageError

type Backend = Literal["asyncio", "trio"]

SHUTDOWN_TIMEOUT = 10.0  # The time in seconds that a thread waits for a cancelled task to end.

_portals: dict[Backend, BlockingPortal] = {}
_thread_state = threading.local()  # Has `backend` and `task_group` in a portal's thread only.
_portals_lock = threading.Lock()


class PortalTask[T]:
    """An async function that runs on a background loop with the caller's context variables.

    `future` has the function's result. Unlike the future of anyio's portal, it completes
    after a cancellation only once the function has finished its cleanup.
    """

    def __init__(self, function: Callable[[], Awaitable[T]]) -> None:
        self.future: Future[T] = Future()
        self._function = function
        self._cancellation: Future[None] = Future()

    def start(self, backend: Backend = "asyncio") -> Self:
        """Schedule the function on the loop for `backend`. This is safe in any thread."""
        if getattr(_thread_state, "backend", None) == backend:
            # A portal rejects calls from its own thread.
            _thread_state.task_group.start_soon(self._run_function)
        else:
            _get_portal(backend).start_task_soon(self._run_function)
        return self

    async def _run_function(self) -> None:
        try:
            with anyio.CancelScope() as cancel_scope:
                schedule = get_threadsafe_scheduler()
                self._cancellation.add_done_callback(lambda _: schedule(cancel_scope.cancel))
                self.future.set_result(await self._function())
        except BaseException as error:
            self.future.set_exception(error)
        if self.future.cancel():  # This succeeds only if the function was cancelled.
            self.future.set_running_or_notify_cancel()

    def cancel(self) -> None:
        """Request cancellation without waiting for it. This is safe in any thread."""
        self._cancellation.cancel()

    async def wait_for_result(self) -> T:
        """Wait on any event loop for the function's result.

        If the caller is cancelled, this cancels the function and waits for it to end.
        """
        try:
            await wait_for_future(self.future)
        finally:
            await self.aclose()
        return self.future.result()

    async def aclose(self) -> None:
        """Cancel the function and wait for it to end, even if the caller is cancelled."""
        if not self.future.done():
            self.cancel()
            with anyio.CancelScope(shield=True):
                await wait_for_future(self.future)


async def wait_for_future[T](future: Future[T]) -> None:
    """Wait on any event loop until `future` is done. A cancellation does not cancel `future`."""
    with ThreadChannel[object]() as channel:
        future.add_done_callback(channel.post)
        await channel.receive()


def require_non_portal_thread(function_name: str) -> None:
    """Raise `UsageError` in a portal's thread, where a blocking call would deadlock."""
    if hasattr(_thread_state, "task_group"):
        raise UsageError(
            f"{function_name} would block the event loop that it needs. Await the async form."
        )


def _get_portal(backend: Backend) -> BlockingPortal:
    if backend not in get_args(Backend.__value__):
        raise UsageError(f'backend must be "asyncio" or "trio", not {backend!r}.')
    with _portals_lock:
        if backend not in _portals:
            portal_future: Future[BlockingPortal] = Future()
            run_loop = partial(anyio.run, _run_portal, portal_future, backend, backend=backend)
            thread = threading.Thread(target=run_loop, name="needle-portal", daemon=True)
            thread.start()
            _portals[backend] = portal_future.result()
            atexit.register(_shut_down_portal, backend, thread)
        return _portals[backend]


async def _run_portal(portal_future: Future[BlockingPortal], backend: Backend) -> None:
    _thread_state.backend = backend
    async with BlockingPortal() as portal, anyio.create_task_group() as _thread_state.task_group:
        portal_future.set_result(portal)
        await portal.sleep_until_stopped()


def _shut_down_portal(backend: Backend, thread: threading.Thread) -> None:
    """Stop the loop, so that it closes its connections before the interpreter is finalized."""

    async def stop_loop() -> None:
        await portal.stop(cancel_remaining=True)
        _thread_state.task_group.cancel_scope.cancel()

    if thread.is_alive():  # The thread does not exist in a forked child.
        portal = _portals.pop(backend)
        portal.start_task_soon(stop_loop)
        thread.join(SHUTDOWN_TIMEOUT)


def _reset_after_fork() -> None:
    global _portals_lock
    _portals_lock = threading.Lock()
    _portals.clear()
    vars(_thread_state).clear()


os.register_at_fork(after_in_child=_reset_after_fork)
