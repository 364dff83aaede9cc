"""Time Needle with and without the disk cache and `read_only`, which no workload exercises."""

import asyncio
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import workloads
from needle import MLXModel, Needle, Tool

SLOW_CALL_SECONDS = 2


async def measure_seconds(awaitable):
    start = time.perf_counter()
    await awaitable
    return time.perf_counter() - start


def make_agent(request, model, *, read_only=False):
    """Return an agent whose first tool call is slow, and whose other calls return immediately."""
    delays = [SLOW_CALL_SECONDS]

    async def run_tool(**arguments):
        await asyncio.sleep(delays.pop() if delays else 0)
        return {"status": "ok", **arguments}

    tools = [Tool(fn=run_tool, read_only=read_only, **schema) for schema in request.agent.tools]
    return Needle(tools, system=request.agent.system, model=model, clock=None)


async def main(model_name, data_directory, split):
    group = workloads.build_groups(Path(data_directory), tuning=split == "tuning")["single"]
    (request,) = next(w.requests for w in group if w.name == "three parallel calls")
    model, seconds = MLXModel(model_name), {}
    for launch in "first", "second":
        # This agent keeps the weights loaded, so that only the prefix is timed.
        async with Needle([], model=model) as model_owner:
            await model_owner.load()
            async with make_agent(request, model) as agent:
                seconds[f"{launch} launch"] = await measure_seconds(agent.load())
            if launch == "first":
                continue
            # The warm-up caches the query, so that the other two runs do the same computation.
            for variant in "warm-up", "late start", "early start":
                agent = make_agent(request, model, read_only=variant == "early start")
                seconds[variant] = await measure_seconds(agent.run(request.query, max_steps=1))
    print(json.dumps(seconds))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["NEEDLE_CACHE_DIR"]:
        asyncio.run(main(*sys.argv[1:]))
