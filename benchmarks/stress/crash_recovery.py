"""A stored session whose process is killed repeatedly. Its tools log their side effects."""

import os
import random
import sys
from collections import Counter
from pathlib import Path

import anyio

from benchmarks.stress import invariants
from needle import Model, Needle, Tool
from needle.messages import Call, GenerationResult, Query, Text

TOOLS_BY_TURN = [
    ["read", "write", "write", "sequential"],
    ["needs_approval", "child", "repeatable"],
]


def append_line(path, line):
    with path.open("a") as file:
        file.write(f"{line}\n")


class DeterministicModel(Model):
    """A model whose arguments identify a call's position, so a regenerated turn repeats them."""

    async def generate(self, request, send):
        query = next(entry for entry in reversed(request.history) if isinstance(entry, Query))
        turn_index = len(request.get_entries_since_query()) // 2
        tool_names = {spec.name for spec in request.tools}
        names = TOOLS_BY_TURN[turn_index] if turn_index < len(TOOLS_BY_TURN) else []
        for call_index, name in enumerate(name for name in names if name in tool_names):
            await send(Call(name, {"query": f"{query.text}/{turn_index}.{call_index}"}))
            await anyio.sleep(0.001)
        await send(Text("done"))
        return GenerationResult()


def make_agent(directory):
    async def write(query: str):
        await anyio.sleep(0.001)
        append_line(directory / "effects", query)
        await anyio.sleep(0.002)
        return query

    async def read(query: str):
        await anyio.sleep(0.002)
        return query

    tools = [
        write,
        Tool("read", read, read_only=True),
        Tool("repeatable", read, repeatable=True),
        Tool("sequential", write, sequential=True),
        Tool("needs_approval", write, approval=True),
    ]
    tools.append(Needle(tools, model=DeterministicModel()).as_tool("child", "Helps."))
    return Needle(tools, model=DeterministicModel(), store=directory / "sessions.db")


async def run_to_completion(session, directory, query=None):
    """Run or resume until the run ends, approving every call and logging every outcome event."""
    answers = None
    while answers != {}:
        async with session.stream(query, answers=answers) as events:
            async for event in events:
                if event.type == "outcome":
                    append_line(directory / "reported", f"{event.call['id']} {event.status}")
        query, answers = None, {call["id"]: True for call in events.response["function_calls"]}


async def run_until_killed(directory):
    agent = make_agent(directory)
    # Load the session before signalling readiness, or most kills would happen while it loads.
    # `history()` is public, but does not fill the registry's cache.
    with await agent._runner.registry.lock("s"):
        print(flush=True)
    await run_to_completion(agent.session("s"), directory)
    while True:
        await run_to_completion(agent.session("s"), directory, os.urandom(8).hex())


async def run_scenario(directory, seed, kill_count):
    rng, session = random.Random(seed), (agent := make_agent(directory)).session("s")
    await run_to_completion(session, directory, "first")
    await agent.aclose()
    for _ in range(kill_count):
        command = [sys.executable, "-m", __spec__.name, directory]
        async with await anyio.open_process(
            command, stderr=None, cwd=Path(__file__).parents[2]
        ) as process:
            await process.stdout.receive()
            await anyio.sleep(rng.random() * 0.12)
            assert process.returncode is None, "the process exited before it was killed"
            process.kill()
    await run_to_completion(session, directory)
    outcomes = invariants.check_outcomes(await session.history())
    await agent.aclose()
    effect_counts = Counter((directory / "effects").read_text().split())
    assert max(effect_counts.values()) == 1, "a side effect was repeated"
    reported = set((directory / "reported").read_text().splitlines())
    assert reported <= {f"{o['id']} {o['status']}" for o in outcomes}, "an outcome was lost"
    for outcome in outcomes:
        if (
            outcome["name"] in ("write", "sequential", "needs_approval")
            and outcome["status"] != "unknown"
        ):
            assert effect_counts[outcome["arguments"]["query"]] == (outcome["status"] == "ok")
    statuses = Counter(outcome["status"] for outcome in outcomes)
    return {"kills": kill_count, "effects": len(effect_counts), "outcomes": dict(statuses)}


if __name__ == "__main__":
    anyio.run(run_until_killed, Path(sys.argv[1]))
