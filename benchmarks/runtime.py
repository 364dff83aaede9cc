"""Measure the runtime without a model: concurrent scripted runs of three async calls each."""

import asyncio
import json
import sys
import time
import tracemalloc

# Lazy, so that each process loads only the implementation that it measures.
lazy from pydantic_ai import Agent
lazy from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
lazy from pydantic_ai.models.function import FunctionModel
lazy from pydantic_ai.usage import RequestUsage

lazy from needle import Needle
lazy from needle.testing import ScriptedModel


async def add(a: int, b: int) -> int:
    """Return the sum of two integers."""
    await asyncio.sleep(0)
    return a + b


def make_needle_runner():
    calls = [{"name": "add", "arguments": {"a": n, "b": 1}} for n in range(3)]
    agent = Needle([add], model=ScriptedModel([calls, "done"]))

    async def run_agent():
        return (await agent.run("go"))["results"]

    return run_agent


def make_pydantic_ai_runner():
    async def generate_response(messages, info):
        calls = [ToolCallPart("add", {"a": n, "b": 1}) for n in range(3)]
        parts = calls if len(messages) == 1 else [TextPart("done")]
        # Without `usage`, FunctionModel would spend time on estimating it.
        return ModelResponse(parts, usage=RequestUsage(input_tokens=1, output_tokens=1))

    agent = Agent(FunctionModel(generate_response), tools=[add])

    async def run_agent():
        return [part.content for part in (await agent.run("go")).all_messages()[2].parts]

    return run_agent


async def main(implementation, run_count):
    run_agent = {"needle": make_needle_runner, "pydantic-ai": make_pydantic_ai_runner}[
        implementation
    ]()
    await run_agent()
    start = time.perf_counter()
    results = await asyncio.gather(*(run_agent() for _ in range(run_count)))
    metrics = {"seconds": time.perf_counter() - start}
    assert results == [[1, 2, 3]] * run_count
    if implementation == "needle":  # Measured separately, since tracemalloc is slow.
        tracemalloc.start()
        await asyncio.gather(*(run_agent() for _ in range(run_count)))
        metrics["memory"] = tracemalloc.get_traced_memory()[1]
    print(json.dumps(metrics))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
