"""The engine of a stateless model that maps items to outputs. Jobs share batches, round-robin."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from needle.errors import ModelError, describe_error
from needle.messages import ModelStatistics
from needle.workers.inference.jobs import Job
from needle.workers.inference.scheduling.waiting_queue import WaitingQueue


class BatchModel(Protocol):
    batch_size: int  # A batch is full when the sizes of its items add up to this.

    def get_item_size(self, item: Any, /) -> int: ...

    def __call__(self, items: list[Any], /) -> Sequence[Any]:
        """Return one output for each item."""


class _ActiveJob(NamedTuple):
    job: Job[Sequence[Any]]
    outputs: list[Any]  # Of the items that have been computed.


class BatchEngine:
    def __init__(self, name: str, model: BatchModel) -> None:
        self._name = name
        self._model = model
        self._active_jobs: deque[_ActiveJob] = deque()
        self._current_jobs: list[Job[Any]] = []  # Those with items in the running batch.

    @property
    def is_busy(self) -> bool:
        return bool(self._active_jobs)

    def list_jobs(self) -> list[Job[Any]]:
        return [job for job, _ in self._active_jobs]

    def step(self, waiting: WaitingQueue) -> None:
        # New jobs go before the last one, which the previous step may have just served.
        last_jobs = [self._active_jobs.pop()] if self._active_jobs else []
        self._active_jobs += [*(_ActiveJob(job, []) for job in waiting.drain()), *last_jobs]
        items, job_slices = self._take_batch()
        self._current_jobs = [active.job for active, _ in job_slices]
        outputs = self._model(items) if items else []
        for active, item_slice in job_slices:
            active.outputs.extend(outputs[item_slice])
            if len(active.outputs) == len(active.job.request):
                active.job.replies.post(active.outputs)
            else:
                self._active_jobs.append(active)
        self._current_jobs = []

    def recover(self, error: BaseException) -> bool:
        """Fail the jobs of the failed batch. The model has no state to restore."""
        while self._current_jobs:
            failure = ModelError(f"{self._name} failed: {describe_error(error)}")
            self._current_jobs.pop().replies.post(failure)
        return True

    def get_statistics(self, queued_count: int) -> ModelStatistics:
        running_count = len(self._active_jobs)
        return ModelStatistics(loaded=True, queued_rows=queued_count, running_rows=running_count)

    def _take_batch(self) -> tuple[list[Any], list[tuple[_ActiveJob, slice]]]:
        """Dequeue jobs until the batch is full. Return its items, and each job's slice of them."""
        items: list[Any] = []
        job_slices, size = [], 0
        while self._active_jobs and size < self._model.batch_size:
            job, outputs = active = self._active_jobs.popleft()
            if job.replies.closed:
                continue
            start = len(items)
            for index in range(len(outputs), len(job.request)):
                if size >= self._model.batch_size:
                    break
                items.append(job.request[index])
                size += self._model.get_item_size(items[-1])
            job_slices.append((active, slice(start, len(items))))
        return items, job_slices
