"""Run a workload's requests on an implementation, and record their output and latencies.

An implementation has a `pid` and three async methods: `warm_up(agent, request_count)`,
`run_request(request, record)` and `get_counters()`.
"""

import asyncio
import time
from dataclasses import dataclass, field


@dataclass
class RunRecord:
    """The output of one request, and the seconds from its start to each named event."""

    start_time: float = field(default_factory=time.perf_counter)
    latencies: dict = field(default_factory=dict)
    calls: list = field(default_factory=list)
    text: str = ""
    token_count: int = 0
    is_correct: bool = False

    def record_latency(self, event_name):
        """Record the elapsed time, unless the event has already occurred."""
        self.latencies.setdefault(event_name, time.perf_counter() - self.start_time)

    def to_json(self):
        return {
            "start": self.start_time,
            "marks": self.latencies,
            "calls": self.calls,
            "text": self.text,
            "tokens": self.token_count,
            "right": self.is_correct,
        }


async def run_workload(implementation, workload):
    """Return a `RunRecord` for each request of `workload`, in order."""

    async def run_request(request):
        record = RunRecord()
        await implementation.run_request(request, record)
        record.record_latency("whole")
        record.is_correct = request.is_correct(record.calls, record.text)
        return record

    if workload.is_concurrent:
        return await asyncio.gather(*map(run_request, workload.requests))
    return [await run_request(request) for request in workload.requests]
