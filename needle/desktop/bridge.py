"""`Desktop` starts work on the portal's event loop, and posts its callbacks to the UI thread."""

import atexit
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, Self

from needle.agent.agent import Needle
from needle.agent.session import Session
from needle.channels import get_threadsafe_scheduler
from needle.errors import UsageError
from needle.events import Event
from needle.portal import SHUTDOWN_TIMEOUT, Backend, PortalTask, wait_for_future
from needle.response import FunctionCall, Response
from needle.workers import threads

logger = logging.getLogger("needle.desktop")


class Approval:
    """A request for the user to approve `call`. The run waits until it is answered or cancelled."""

    def __init__(self, call: FunctionCall) -> None:
        self.call = call
        self._decision: Future[object] = Future()

    def answer(self, answer: bool | str) -> None:
        """Approve the call with `True`, or refuse it with `False` or a reason.

        Only the first answer has an effect.
        """
        if not self._decision.done():
            self._decision.set_result(answer)


class Task:
    """A handle on work that a `Desktop` has started."""

    def __init__(self) -> None:
        self.done = False  # Set in the UI thread, just before `on_done` or `on_error`.
        self._cancellation: Future[None] = Future()

    def cancel(self) -> None:
        """Cancel the work. A run then ends with a response whose `stop_reason` is "cancelled"."""
        self._cancellation.cancel()

    def _add_cancel_callback(self, callback: Callable[[], object]) -> None:
        self._cancellation.add_done_callback(lambda _: callback())


class Desktop:
    """Runs agents in a background thread, and calls their callbacks in the UI thread.

    `cocoa()`, `qt()` and `tk(root)` create one for their toolkit.

    Args:
        post: Schedules a function to be called in the UI thread. It must be thread-safe.
        backend: The event loop that async tools run on.
    """

    def __init__(self, post: threads.Dispatcher, *, backend: Backend = "asyncio") -> None:
        self.closed = False
        self._post = post
        self._backend = backend
        self._portal_tasks: set[PortalTask[Any]] = set()
        atexit.register(self.close)

    def submit(
        self,
        to: Needle | Session,
        query: str | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        on_approval: Callable[[Approval], object] | None = None,
        on_done: Callable[[Response], object] | None = None,
        on_error: Callable[[BaseException], object] | None = None,
        **options: Any,
    ) -> Task:
        """Start a run of the agent or session `to`, and return immediately.

        `on_event` receives each event, and then `on_done` the response or `on_error` the exception.
        `options` are passed to `stream`.
        """

        async def request_approval(call: FunctionCall) -> object:
            approval = Approval(call)
            self._post_callback(notify_ui, approval)
            await wait_for_future(approval._decision)
            return approval._decision.result()

        def notify_ui(approval: Approval) -> None:
            assert on_approval
            try:
                if not task._cancellation.done():
                    on_approval(approval)
            except Exception:
                approval.answer("Asking for approval failed.")
                raise

        async def forward_events() -> Response:
            async with stream as events:
                task._add_cancel_callback(partial(get_threadsafe_scheduler(), events.stop))
                async for event in events:
                    self._post_callback(on_event, event)
            assert events.response
            return events.response

        stream = to.stream(query, approve=request_approval if on_approval else None, **options)
        task = Task()
        self._start_task(task, forward_events, on_done, on_error)
        return task

    def start[T](
        self,
        function: Callable[[], Awaitable[T]],
        *,
        on_done: Callable[[T], object] | None = None,
        on_error: Callable[[BaseException], object] | None = None,
    ) -> Task:
        """Start an async function such as `agent.load`, and return immediately.

        If the task is cancelled, neither `on_done` nor `on_error` is called.
        """
        task = Task()
        task._add_cancel_callback(self._start_task(task, function, on_done, on_error).cancel)
        return task

    def in_ui[T](self, function: Callable[[T], object]) -> Callable[[T], None]:
        """Return a thread-safe wrapper that calls `function` in the UI thread."""
        return partial(self._post_callback, function)

    def close(self) -> None:
        """Cancel all tasks, and wait up to `SHUTDOWN_TIMEOUT` seconds for them to end.

        This does not need the UI's event loop to run. No callback is called afterwards, and calling
        it again does nothing.
        """
        self.closed = True
        atexit.unregister(self.close)
        portal_tasks = self._portal_tasks.copy()
        for portal_task in portal_tasks:
            portal_task.cancel()
        wait([portal_task.future for portal_task in portal_tasks], SHUTDOWN_TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _start_task[T](
        self,
        task: Task,
        function: Callable[[], Awaitable[T]],
        on_done: Callable[[T], object] | None,
        on_error: Callable[[BaseException], object] | None,
    ) -> PortalTask[T]:
        async def run_function() -> T:
            threads.main_thread_dispatcher.set(self._post)
            return await function()

        def handle_completion(future: Future[T]) -> None:
            self._portal_tasks.discard(portal_task)
            self._post_callback(report_result, future)

        def report_result(future: Future[T]) -> None:
            task.done = True
            if future.cancelled():
                return
            if (error := future.exception()) is None:
                if on_done:
                    on_done(future.result())
            elif on_error:
                on_error(error)
            else:
                logger.error("A task failed", exc_info=error)

        if self.closed:
            raise UsageError("The desktop is closed.")
        portal_task = PortalTask(run_function).start(self._backend)
        self._portal_tasks.add(portal_task)
        portal_task.future.add_done_callback(handle_completion)
        return portal_task

    def _post_callback[T](self, callback: Callable[[T], object] | None, value: T) -> None:
        """Schedule `callback(value)` in the UI thread, unless the desktop is closed by then."""

        def invoke_callback() -> None:
            try:
                if callback and not self.closed:
                    callback(value)
            except Exception:  # Some toolkits abort the process on an unhandled exception.
                logger.exception("A callback failed")

        if callback and not self.closed:
            with suppress(RuntimeError):  # The toolkit has shut down.
                self._post(invoke_callback)
