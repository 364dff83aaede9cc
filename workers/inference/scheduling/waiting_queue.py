"""The jobs that wait for a batch slot."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from itertools import chain
from typing import Any

from needle.messages import PRIORITIES, Priority
from needle.workers.inference.jobs import Job


class WaitingQueue:
    """Round-robin over the fairness keys of each priority, and FIFO within a key."""

    def __init__(self) -> None:
        self._queues: dict[Priority, OrderedDict[Hashable, deque[Job[Any]]]] = {
            priority: OrderedDict() for priority in PRIORITIES
        }
        self._immediate: list[Job[Any]] = []
        self._count = 0

    def add(self, job: Job[Any]) -> None:
        if job.skips_queue:
            self._immediate.append(job)
        else:
            self._queues[job.priority].setdefault(job.fairness_key, deque()).append(job)
        self._count += 1

    def pop(self, priority: Priority) -> Job[Any] | None:
        """Remove and return the next job of `priority` that needs a batch slot."""
        if not (queues := self._queues[priority]):
            return None
        key, jobs = queues.popitem(last=False)
        if len(jobs) > 1:
            queues[key] = jobs
        self._count -= 1
        return jobs.popleft()

    def pop_immediate(self) -> list[Job[Any]]:
        """Remove and return the jobs that skip the queue."""
        jobs, self._immediate = self._immediate, []
        self._count -= len(jobs)
        return jobs

    def drain(self) -> list[Job[Any]]:
        """Remove and return all jobs."""
        jobs = list(self)
        self._immediate, self._count = [], 0
        for queues in self._queues.values():
            queues.clear()
        return jobs

    def __iter__(self) -> Iterator[Job[Any]]:
        queues = (jobs for by_key in self._queues.values() for jobs in by_key.values())
        return chain(self._immediate, *queues)

    def __len__(self) -> int:
        return self._count
