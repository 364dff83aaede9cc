"""Scripted runs with random cancellations, timeouts, tool crashes and model failures."""

import os
import random
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress

import anyio
import psutil

from benchmarks.stress import invariants
from needle import Budget, Context, Model, Needle, Tool
from needle.errors import ModelError
from needle.messages import Call, GenerationResult, Query, Text, Turn

CONCURRENCY = 100
RUNS_PER_SESSION = 4
TOOL_WEIGHTS = {
    "task": 9,
    "thread": 6,
    "read": 6,
    "sequential": 3,
    "limited": 3,
    "raises": 3,
    "exits": 1,
}
TOOL_WEIGHTS |= {
    "slow": 2,
    "needs_approval": 3,
    "child": 3,
    "missing": 1,
    "process": 0.2,
    "crash": 0.02,
}


def get_pid():
    return os.getpid()


def exit_process():
    os._exit(1)


class RandomModel(Model):
    """A model that is seeded by the query, and records its call IDs by the query's session ID."""

    def __init__(self):
        self.call_ids = defaultdict(list)

    async def generate(self, request, send):
        query = next(entry for entry in reversed(request.history) if isinstance(entry, Query))
        turn_count = sum(isinstance(entry, Turn) for entry in request.get_entries_since_query())
        rng = random.Random(f"{query.text} {turn_count}")
        if query.text == "finish" or rng.random() < 0.15 + 0.3 * turn_count:
            await send(Text("done"))
            return GenerationResult()
        for name in rng.choices([*TOOL_WEIGHTS], [*TOOL_WEIGHTS.values()], k=rng.randint(1, 4)):
            await anyio.sleep(rng.choice([0, 0, 0.002]))
            if rng.random() < 0.02:
                raise RuntimeError("injected model failure")
            arguments = {"query": f"child {rng.random()}"} if name == "child" else {}
            await send(call := Call(name, arguments))
            self.call_ids[query.text.split()[0]].append(call.id)
        return GenerationResult("length" if rng.random() < 0.02 else "stop")


def make_tools(model, execution_counts):
    async def run_async(context: Context):
        execution_counts[context.call_id] += 1
        context.progress("working")
        await anyio.sleep(0.001)

    def run_blocking(context: Context):
        execution_counts[context.call_id] += 1
        time.sleep(0.001)

    tools = [
        Tool("task", run_async),
        Tool("thread", run_blocking),
        Tool("read", run_async, read_only=True),
        Tool("sequential", run_blocking, sequential=True),
        Tool("limited", run_async, concurrency=2),
        Tool("needs_approval", run_async, approval=True),
        Tool("raises", lambda: 1 / 0),
        Tool("exits", lambda: sys.exit()),
        Tool("slow", anyio.sleep_forever, timeout=0.01),
        Tool("process", get_pid, executor="process", repeatable=True),
        Tool("crash", exit_process, executor="process"),
    ]
    return [*tools, Needle(tools, model=model).as_tool("child", "Helps.")]


async def run_random_query(session, rng):
    """Run one query with random limits and interruptions, and return how it ended."""
    query = f"{session.id} {rng.random()}"
    budget = rng.choice([None] * 8 + [Budget(calls=2), Budget(seconds=0.05)])
    options = {"max_steps": rng.choice([1, 8, 8]), "budget": budget}
    mode, remaining_events = rng.choice(["run", "run", "break", "stop"]), rng.randrange(30)
    with anyio.move_on_after(rng.choice([None, None, rng.expovariate(8)])), suppress(ModelError):
        if mode == "run":
            response = await session.run(query, **options)
        else:
            async with session.stream(query, **options) as events:
                async for _ in events:
                    if (remaining_events := remaining_events - 1) < 0:
                        if mode == "break":
                            return "abandoned"
                        events.stop()
            response = events.response
        if response["stop_reason"] == "approval" and rng.random() < 0.8:
            answers = {call["id"]: rng.random() < 0.7 for call in response["function_calls"]}
            response = await session.resume(answers)
        return response["stop_reason"]
    return "cancelled or failed"


def count_resources():
    """Return the numbers of tasks, child processes and file descriptors."""
    process = psutil.Process()
    return len(anyio.get_running_tasks()), len(process.children(recursive=True)), process.num_fds()


async def run_scenario(directory, seed, run_count):
    initial_resources, model, execution_counts, stop_reasons = (
        count_resources(),
        RandomModel(),
        Counter(),
        Counter(),
    )
    tools = make_tools(model, execution_counts)
    agents = [
        Needle(tools, model=model, store=store, approve=approve)
        for store in (None, directory / "sessions.db")
        for approve in (None, lambda call: int(call["id"][-1], 16) > 4)
    ]
    sessions = [agents[n % 4].session(f"s{n}") for n in range(run_count // RUNS_PER_SESSION)]
    queue = iter(sessions)

    async def run_sessions():
        for session in queue:
            rng = random.Random(f"{seed} {session.id}")
            for _ in range(RUNS_PER_SESSION):
                stop_reason = await run_random_query(session, rng)
                stop_reasons[stop_reason] += 1

    async with anyio.create_task_group() as group:
        for _ in range(CONCURRENCY):
            group.start_soon(run_sessions)
    statuses = Counter()
    for session in sessions:
        assert (await session.run("finish"))["text"] == "done", "a session cannot be continued"
        outcomes = invariants.check_outcomes(await session.history())
        assert [outcome["id"] for outcome in outcomes] == model.call_ids[session.id]
        for outcome in outcomes:
            statuses[status := outcome["status"]] += 1
            if status in ("not_run", "refused", "withheld", "repeated"):
                assert not execution_counts[outcome["id"]], f"a call that was {status} has run"
    assert max(execution_counts.values()) == 1, "a call has run twice"
    for agent in agents:
        assert agent.statistics().runs == 0
        await agent.aclose()
    assert count_resources() == initial_resources, (
        f"tasks, processes and files were {initial_resources}, and are {count_resources()}"
    )
    return {"stop reasons": dict(stop_reasons), "outcomes": dict(statuses)}
