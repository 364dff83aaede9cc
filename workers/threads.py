"""Threads for blocking functions: a pool for synchronous tools, and a serial executor.

anyio's pool is limited to 40 threads for the whole application, and `ThreadPoolExecutor` blocks
interpreter exit until a hung tool returns. These threads are daemons, created on demand and reused.
"""

import atexit
import contextvars
import os
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, cast

import sniffio

from needle.channels import ThreadChannel

IDLE_TIMEOUT = 10.0  # Seconds until an idle thread exits.

type Dispatcher = Callable[[Callable[[], None]], object]  # Schedules a job on some thread.
# The dispatcher for the main thread. `needle.desktop` and `run_sync` set it.
main_thread_dispatcher: contextvars.ContextVar[Dispatcher | None] = contextvars.ContextVar(
    "main_thread_dispatcher", default=None
)

type _JobQueue = queue.SimpleQueue[Callable[[], None]]
_idle_queues: dict[_JobQueue, None] = {}  # An ordered set, so that the newest thread is reused.
_lock = threading.Lock()
_serial_executors: weakref.WeakSet[SerialExecutor] = weakref.WeakSet()


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def get_main_thread_dispatcher() -> Dispatcher:
    """Return a dispatcher for the main thread, or raise `RuntimeError` if there is none."""
    if is_main_thread():
        return lambda job: job()
    if dispatch := main_thread_dispatcher.get():
        return dispatch
    raise RuntimeError(
        "This tool runs on the main thread, which the run cannot reach. Start the run from that "
        "thread, or through needle.desktop."
    )


def _dispatch_to_pool(job: Callable[[], None]) -> None:
    _acquire_thread().put(job)


async def run_in_thread[T](
    function: Callable[[], T],
    on_end: Callable[[], None] = lambda: None,
    dispatch: Dispatcher = _dispatch_to_pool,
) -> T:
    """Run `function` in a thread with the caller's context variables, and return its result.

    If the caller is cancelled, a function that has started keeps running, and one that has not
    started never runs.

    Args:
        on_end: Called exactly once, when `function` has ended or is certain not to start.
        dispatch: Schedules the job on a thread. The default uses the pool.
    """
    context = contextvars.copy_context()
    context.run(sniffio.current_async_library_cvar.set, None)
    # Acquired once: by the job when it starts, or by the caller if it is cancelled first.
    start_lock = threading.Lock()

    def run_job() -> None:
        if not start_lock.acquire(blocking=False):
            return
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = context.run(function), None
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and is_main_thread():
                raise  # The main thread's own loop must handle Ctrl-C.
            outcome = None, error
        finally:
            on_end()
        outcomes.post(outcome)
        del outcome

    with ThreadChannel[tuple[Any, BaseException | None]]() as outcomes:
        try:
            dispatch(run_job)
            value, error = await outcomes.receive()
        finally:
            if start_lock.acquire(blocking=False):
                on_end()
    try:
        if error is not None:
            raise error
        return cast(T, value)
    finally:
        del error  # Its traceback refers to this frame. The cycle would keep the arguments alive.


def _acquire_thread() -> _JobQueue:
    """Return the queue of an idle or new thread, for exactly one job that must not raise."""
    with _lock:
        job_queue = _idle_queues.popitem()[0] if _idle_queues else None
    if job_queue is None:
        job_queue = queue.SimpleQueue()
        threading.Thread(
            target=_run_worker, args=(job_queue,), name="needle-tool", daemon=True
        ).start()
    return job_queue


def _run_worker(job_queue: _JobQueue) -> None:
    while True:
        try:
            job = job_queue.get(timeout=IDLE_TIMEOUT)
        except queue.Empty:
            with _lock:
                if job_queue in _idle_queues:
                    del _idle_queues[job_queue]
                    return
            continue  # The thread was acquired during the timeout, so a job is about to arrive.
        job()
        del job
        with _lock:
            _idle_queues[job_queue] = None


class SerialExecutor:
    """Runs jobs in order on one daemon thread, which exits when the executor is collected.

    `ThreadPoolExecutor` is unsuitable: it rejects jobs once the main thread has ended, even though
    other threads may still be running agents.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=_run_jobs, args=(self._jobs,), name=name, daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False
        _serial_executors.add(self)

    def submit[T](self, function: Callable[[], T]) -> Future[T]:
        """Queue `function`, and return a future for its result."""
        future: Future[T] = Future()

        def run_job() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        self._jobs.put(run_job)
        return future


def _run_jobs(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()
        del job


def _drain_serial_executors() -> None:
    for executor in list(_serial_executors):
        executor.submit(lambda: None).result()


def _reset_after_fork() -> None:
    """Discard the pool's state, because a forked child has none of its threads."""
    global _lock
    _lock = threading.Lock()
    _idle_queues.clear()
    _serial_executors.clear()


# Exit hooks run in reverse order. This one is registered by `import needle`, so it runs after the
# portal's, whose cancelled runs may still submit jobs.
atexit.register(_drain_serial_executors)
os.register_at_fork(after_in_child=_reset_after_fork)
