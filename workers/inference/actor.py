"""The thread that owns a model. It belongs to no event loop, and never waits for a caller."""

import atexit
import copy
import gc
import logging
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Protocol

import anyio.lowlevel

from needle.channels import ThreadChannel
from needle.errors import ModelError, ModelLoadError, NeedleError, QueueFullError, describe_error
from needle.messages import ModelStatistics, Progress
from needle.workers.inference.jobs import Job, UnloadRequest, WorkCancelled
from needle.workers.inference.scheduling.waiting_queue import WaitingQueue

logger = logging.getLogger("needle.inference")

EXIT_TIMEOUT = 10.0  # Seconds to wait for each actor's thread when the interpreter exits.
MAX_QUEUED_JOBS = 1_000_000  # The capacity of the inbox and the waiting queue together.
_MAX_IDLE_TIMEOUT = 365 * 86400  # `SimpleQueue.get` rejects an infinite timeout.
_DEVICE_MODULE = "needle.workers.inference.device"  # It is imported once Needle has used MLX.


class Engine(Protocol):
    """A loaded model. Only `get_statistics` is called from outside its actor's thread."""

    @property
    def is_busy(self) -> bool:
        """Whether any admitted job is unfinished."""

    def step(self, waiting: WaitingQueue) -> None:
        """Admit the waiting jobs that there is capacity for, and compute one batch."""

    def recover(self, error: BaseException) -> bool:
        """Restore a usable state after `step` raised, or return `False`."""

    def list_jobs(self) -> list[Job[Any]]:
        """Return the admitted jobs that are unfinished."""

    def get_statistics(self, queued_count: int) -> ModelStatistics: ...


# Loads a model. Its arguments are `report`, which receives progress, and `checkpoint`. Both raise
# `WorkCancelled` when the work should stop.
type EngineFactory = Callable[[Callable[[Progress], None], Callable[[], None]], Engine]


class Actor:
    """Its thread starts with the first message, and ends when the model is unloaded.

    Attributes:
        users: The objects for which the model stays loaded until they are released.
        engine: The loaded model, if there is one.
    """

    _instances: ClassVar[dict[Hashable, Actor]] = {}
    _was_forked_in_use: ClassVar = False

    @classmethod
    def get_shared(
        cls,
        name: str,
        settings: Hashable,
        create_engine: EngineFactory,
        idle_timeout: float | None = None,
    ) -> Actor:
        """Return the process's one actor for `name` and `settings`, which is created on demand."""
        key, instances = (name, settings), cls._instances
        return instances.get(key) or instances.setdefault(
            key, cls(name, create_engine, idle_timeout)
        )

    def __init__(self, name: str, create_engine: EngineFactory, idle_timeout: float | None) -> None:
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self.engine: Engine | None = None
        self._name = name
        self._create_engine = create_engine
        self._idle_timeout = None if idle_timeout is None else min(idle_timeout, _MAX_IDLE_TIMEOUT)
        # `None` only wakes the thread.
        self._inbox: queue.SimpleQueue[Job[Any] | UnloadRequest | None] = queue.SimpleQueue()
        self._waiting = WaitingQueue()
        self._unload_requests: list[UnloadRequest] = []
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._is_exiting = False

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    def get_statistics(self) -> ModelStatistics:
        queued_count, engine = self._count_queued(), self.engine
        if engine is None:
            return ModelStatistics(queued_rows=queued_count)
        return engine.get_statistics(queued_count)

    def post(self, message: Job[Any] | UnloadRequest) -> None:
        """Enqueue `message` without blocking, or raise `QueueFullError`. Any thread may call it."""
        if Actor._was_forked_in_use:
            raise ModelError(
                f"Cannot run {self._name}: this process was forked after a model was loaded, and "
                'MLX does not survive a fork. Start processes with "spawn", or fork earlier.'
            )
        with self._lock:
            needs_slot = isinstance(message, Job) and not message.skips_queue
            if needs_slot and self._count_queued() >= MAX_QUEUED_JOBS:
                raise QueueFullError(
                    f"{self._name} already has {MAX_QUEUED_JOBS:,} queued requests. Try again."
                )
            self._inbox.put(message)
            if self._thread is None:
                self._start_thread()

    async def remove_user(self, user: object) -> None:
        """Remove `user`. If it was the last, wait until the jobs end and the model is unloaded."""
        self.users.discard(user)
        if not self.users and self.is_running:
            with ThreadChannel[None]() as replies:
                self.post(UnloadRequest(replies))
                await replies.receive()
        await anyio.lowlevel.checkpoint()

    def _count_queued(self) -> int:
        return len(self._waiting) + self._inbox.qsize()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._run_thread, name="needle-inference", daemon=True)
        thread.start()
        self._thread = thread

    def _run_thread(self) -> None:
        while not self._is_exiting:
            try:
                self._run_iteration()
            except WorkCancelled:
                pass
            except BaseException as error:  # A Rust panic is not an `Exception`.
                self._handle_failure(error)
            if self.engine is None:
                self._free_memory()
                with self._lock:
                    self._thread = None
                    self._acknowledge_unloads()
                    if not self._is_exiting and self._count_queued():
                        self._start_thread()  # This thread has released its MLX streams.
                return
        self._free_memory()

    def _run_iteration(self) -> None:
        """Receive messages, then load the engine, run one step of it, or unload it."""
        is_busy = self._waiting or (self.engine and self.engine.is_busy)
        is_idle = not is_busy and self.engine is not None and not self._unload_requests
        self._receive_messages(block=is_idle)
        if self._waiting and self.engine is None:
            self.engine = self._create_engine(self._report_load_progress, self._raise_if_exiting)
        if self.engine and (self._waiting or self.engine.is_busy):
            self.engine.step(self._waiting)
        elif self._unload_requests and not self.users:
            self.engine = None
        else:
            self._acknowledge_unloads()

    def _receive_messages(self, *, block: bool) -> None:
        """Empty the inbox. With `block`, wait for a message, and unload at the idle timeout."""
        try:
            while True:
                message = self._inbox.get(block, self._idle_timeout)
                block = False
                if isinstance(message, Job):
                    self._waiting.add(message)
                elif message:
                    self._unload_requests.append(message)
        except queue.Empty:
            if block:
                self.engine = None

    def _report_load_progress(self, progress: Progress) -> None:
        """Forward `progress`, or cancel the load if every waiting job has been cancelled."""
        self._raise_if_exiting()
        self._receive_messages(block=False)
        if all(job.replies.closed for job in self._waiting):
            self._waiting.drain()
            raise WorkCancelled
        for job in self._waiting:
            if job.reports_progress:
                job.replies.offer(progress)

    def _raise_if_exiting(self) -> None:
        if self._is_exiting:
            raise WorkCancelled

    def _handle_failure(self, error: BaseException) -> None:
        """Recover the engine, or else unload it and fail every job. The next job reloads it."""
        logger.debug("The inference actor of %s failed", self._name, exc_info=error)
        if self.engine and self.engine.recover(error):
            return
        self._receive_messages(block=False)
        jobs = self._waiting.drain()
        failure: NeedleError = ModelLoadError(f"Cannot load {self._name}: {describe_error(error)}")
        if self.engine:
            jobs += self.engine.list_jobs()
            failure = ModelError(
                f"{self._name} keeps failing, and was unloaded: {describe_error(error)}"
            )
            self.engine = None
        for job in jobs:
            # Each job gets a copy, because each run attaches its own response to the error.
            job.replies.post(copy.copy(error if isinstance(error, NeedleError) else failure))

    def _free_memory(self) -> None:
        self.engine = None
        if device := sys.modules.get(_DEVICE_MODULE):
            gc.collect()
            device.release_thread_resources()

    def _acknowledge_unloads(self) -> None:
        while self._unload_requests:
            self._unload_requests.pop().replies.post(None)

    @classmethod
    def _disable_after_fork(cls) -> None:
        """A forked child has neither the actors' threads nor MLX's own."""
        actors = cls._instances.values()
        if _DEVICE_MODULE in sys.modules or any(actor.is_running for actor in actors):
            cls._was_forked_in_use = True
        for actor in actors:
            actor._thread = None

    @classmethod
    def _stop_all_threads(cls) -> None:
        """A daemon thread that is inside MLX when the interpreter exits can crash the process."""
        for actor in list(cls._instances.values()):
            actor._is_exiting = True
            actor._inbox.put(None)
        for actor in list(cls._instances.values()):
            if thread := actor._thread:
                thread.join(EXIT_TIMEOUT)


atexit.register(Actor._stop_all_threads)
os.register_at_fork(after_in_child=Actor._disable_after_fork)
