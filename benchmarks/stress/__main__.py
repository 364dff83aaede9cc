"""Check that nothing is lost or repeated under load, cancellation and kill -9."""

import argparse
import tempfile
from itertools import product
from pathlib import Path

import anyio

from benchmarks.stress import cache_pressure, chaos, clients, crash_recovery, step_cost
from benchmarks.workloads import SMALL_MODEL


def run_scenario(scenario, directory, seed):
    if scenario == "chaos":
        for backend in "trio", "asyncio":
            yield {
                backend: anyio.run(
                    chaos.run_scenario, directory / backend, seed, 10_000, backend=backend
                )
            }
    elif scenario == "clients":
        for backend, max_requests in product(("trio", "asyncio"), (256, 64)):
            yield {
                (backend, max_requests): anyio.run(
                    clients.run_scenario, seed, 200, max_requests, backend=backend
                )
            }
    elif scenario == "kills":
        yield anyio.run(crash_recovery.run_scenario, directory, seed, 200)
    elif scenario == "steps":
        yield (metrics := anyio.run(step_cost.measure_step_cost, directory, 1000))
        assert metrics["ratio"] <= 2
    else:
        yield anyio.run(cache_pressure.run_scenario, SMALL_MODEL, seed, 64)


def main():
    scenarios = ["chaos", "kills", "steps", "clients", "crowd"]
    parser = argparse.ArgumentParser("python -m benchmarks.stress", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=scenarios, default=scenarios)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for scenario in options.only:
        with tempfile.TemporaryDirectory() as directory:
            for metrics in run_scenario(scenario, Path(directory), options.seed):
                print(f"{scenario}: {metrics}", flush=True)


if __name__ == "__main__":
    main()
