"""Run one group of workloads on one implementation in this process, and print the metrics."""

import asyncio
import json
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import workloads
from benchmarks.execution import run_workload

# Lazy, so that the measured memory includes only one implementation.
lazy from benchmarks.baselines import start_implementation
lazy from benchmarks.needle_in_process import InProcessNeedle
lazy from benchmarks.replay import replay_workloads

LAG_INTERVAL_SECONDS = 0.01


class MemoryMonitor(threading.Thread):
    """Tracks the peak resident size of the process `pid`."""

    def __init__(self, pid):
        super().__init__(daemon=True)
        self.process, self.peak_bytes = psutil.Process(pid), 0

    def run(self):
        with suppress(psutil.Error):
            while True:
                self.peak_bytes = max(self.peak_bytes, self.process.memory_info().rss)
                time.sleep(0.1)


async def sample_event_loop_lag(lags):
    while True:
        start = time.perf_counter()
        await asyncio.sleep(LAG_INTERVAL_SECONDS)
        lags.append(time.perf_counter() - start - LAG_INTERVAL_SECONDS)


async def measure_group(implementation, group):
    memory_monitor, results, warm_agents = MemoryMonitor(implementation.pid), {}, set()
    memory_monitor.start()
    for workload in group:
        for agent in dict.fromkeys(request.agent for request in workload.requests):
            if workload.is_warm and agent not in warm_agents:
                request_count = sum(request.agent is agent for request in workload.requests)
                await implementation.warm_up(agent, request_count)
            warm_agents.add(agent)
        memory_monitor.peak_bytes, lags = 0, []
        before = await implementation.get_counters()
        lag_task, start = asyncio.create_task(sample_event_loop_lag(lags)), time.perf_counter()
        records = await run_workload(implementation, workload)
        seconds, after = time.perf_counter() - start, await implementation.get_counters()
        lag_task.cancel()
        results[workload.name] = {
            "seconds": seconds,
            "runs": [record.to_json() for record in records],
            "passes": after["passes"] - before["passes"] if after else "-",
            "kv_bytes": after.get("kv_bytes"),
            "memory": memory_monitor.peak_bytes,
            "lag_p99": sorted(lags)[len(lags) * 99 // 100] if lags else None,
        }
        accuracy = f"{sum(record.is_correct for record in records)} of {len(records)} correct"
        print(f"  {workload.name}: {seconds:.1f} s, {accuracy}", file=sys.stderr)
    return results


async def main(implementation_name, model_name, data_directory, group_name, split):
    group = workloads.build_groups(Path(data_directory), tuning=split == "tuning")[group_name]
    if "llama" in implementation_name:
        group = [workload for workload in group if workload.includes_llama]
    if implementation_name == "needle":
        async with InProcessNeedle.start(model_name) as needle:
            results = await measure_group(needle, group)
            for workload_name, metrics in (await replay_workloads(needle, group)).items():
                results[workload_name]["replay"] = metrics
    else:
        slot_count = max(len(w.requests) if w.is_concurrent else 1 for w in group)
        async with start_implementation(implementation_name, model_name, slot_count) as started:
            results = await measure_group(started, group)
    print(json.dumps(results))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
