"""The `_sync` methods: the same run, in the portal's event loop, while the caller waits."""

import queue
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from typing import Concatenate

from needle.portal import SHUTDOWN_TIMEOUT, PortalTask, require_non_portal_thread
from needle.workers import threads


def make_blocking[S, **P, T](
    method: Callable[Concatenate[S, P], Awaitable[T]],
) -> Callable[Concatenate[S, P], T]:
    name = f"{method.__name__}_sync"

    def call_blocking(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        require_non_portal_thread(name)
        jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # While it waits, the main thread runs the tools that need it.
        dispatch = jobs.put if threads.is_main_thread() else threads.main_thread_dispatcher.get()

        async def run() -> T:
            threads.main_thread_dispatcher.set(dispatch)
            return await method(self, *args, **kwargs)

        task = PortalTask(run)
        try:
            task.start().future.add_done_callback(lambda _: jobs.put(None))
            while job := jobs.get():
                job()
        finally:
            task.cancel()  # After Ctrl-C.
            wait([task.future], SHUTDOWN_TIMEOUT)
        return task.future.result()

    call_blocking.__name__ = name
    call_blocking.__doc__ = f"`{method.__name__}`, for code that is not async. Ctrl-C cancels it."
    return call_blocking
