"""Run each implementation on the same weights, and write tables and a chart."""

import argparse
import json
import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import report
from benchmarks.workloads import LARGE_MODEL, SMALL_MODEL, WORK_DIRECTORY

IMPLEMENTATIONS_BY_GROUP = {
    "single": ["mlx-lm", "llama-server F16", "llama-server Q8_0", "needle"],
    "batch": ["mlx_lm.server", "llama-server F16", "llama-server Q8_0", "needle", "needle serve"],
    "crowd": ["mlx_lm.server", "needle"],
}
NO_TELEMETRY_ENVIRONMENT = {"PYDANTIC_AI_NO_VERSION_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
REPEAT_COUNT = 5


def run_python(*arguments):
    command = [sys.executable, "-P", *map(str, arguments)]
    environment = os.environ | NO_TELEMETRY_ENVIRONMENT
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout


def run_module(name, *arguments):
    """Run a benchmark module in a new process, and return the JSON on its last line of output."""
    return json.loads(run_python("-m", f"benchmarks.{name}", *arguments).splitlines()[-1])


def measure_runtime():
    """Return the runtime's overhead. Each metric is the minimum over `REPEAT_COUNT` processes."""

    def measure_runs(implementation, run_count):
        samples = [run_module("runtime", implementation, run_count) for _ in range(REPEAT_COUNT)]
        return {key: min(sample[key] for sample in samples) for key in samples[0]}

    def measure_import(name):
        code = f"from time import perf_counter as t; s = t(); import {name}; print(t() - s)"
        return min(float(run_python("-c", code)) for _ in range(REPEAT_COUNT))

    return {
        "pydantic-ai": measure_runs("pydantic-ai", 500),
        **{str(count): measure_runs("needle", count) for count in (500, 1000, 10_000)},
        "import": {name: measure_import(name) for name in ("needle", "pydantic_ai")},
    }


def describe_machine():
    packages = ", ".join(f"{p} {version(p)}" for p in ("mlx", "mlx-lm", "pydantic-ai-slim"))
    memory_gib = psutil.virtual_memory().total / 2**30
    hardware = f"{platform.machine()}, {os.cpu_count()} cores, {memory_gib:.0f} GiB"
    return f"{platform.system()} {hardware}; {packages}"


def parse_options():
    parser = argparse.ArgumentParser("benchmarks/run", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains actions/ and bfcl/")
    parser.add_argument("--quick", action="store_true", help="the 360M model, on the tuning split")
    groups = ["runtime", *IMPLEMENTATIONS_BY_GROUP, "gains"]
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="NAME", help="implementations to omit"
    )
    parser.add_argument(
        "--out", type=Path, default=WORK_DIRECTORY / "report", help="the output directory"
    )
    options = parser.parse_args()
    if not (options.data / "actions").is_dir() or not (options.data / "bfcl").is_dir():
        parser.error(f"{options.data} does not contain actions/ and bfcl/")
    return options


def main():
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    results_path = options.out / ("quick.json" if options.quick else "results.json")
    # Omitted groups keep their previous results, so that an interrupted run can be resumed.
    results = json.loads(results_path.read_text()) if results_path.exists() else {"workloads": {}}
    results["machine"] = describe_machine()
    split = "tuning" if options.quick else "report"
    for group in options.only:
        model_name = SMALL_MODEL if options.quick or group == "crowd" else LARGE_MODEL
        if group == "runtime":
            results["runtime"] = measure_runtime()
        if group == "gains":
            results["gains"] = run_module("ablations", model_name, options.data, split)
        for implementation in IMPLEMENTATIONS_BY_GROUP.get(group, ()):
            if implementation in options.skip:
                continue
            print(f"{time.strftime('%X')} {implementation} on {model_name}", file=sys.stderr)
            measured = run_module("measure", implementation, model_name, options.data, group, split)
            for workload_name, metrics in measured.items():
                results["workloads"].setdefault(workload_name, {})[implementation] = metrics
            results_path.write_text(json.dumps(results))
        results_path.write_text(json.dumps(results))
    print(report.write_report(results, options.out))


if __name__ == "__main__":
    main()
