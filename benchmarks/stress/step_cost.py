"""Compare the cost of a stored step in a long session and in a session of ten turns."""

import time
from statistics import median

from needle import Needle
from needle.testing import ScriptedModel

SAMPLE_COUNT = 50


async def add(a: int, b: int) -> int:
    return a + b


async def measure_step_cost(directory, turn_count, read_counter=time.perf_counter):
    """Return the median increase of `read_counter()` over a query, a call and an answer."""
    model = ScriptedModel([[{"name": "add", "arguments": {"a": 1, "b": 2}}], "3"])
    async with Needle([add], model=model, store=directory / "sessions.db") as agent:

        async def make_session(length):
            session = agent.session()
            for _ in range(length // 2):
                await session.run("go")
            return session

        async def measure_run(session):
            start = read_counter()
            await session.run("go")
            return read_counter() - start

        long_session = await make_session(turn_count)
        # The samples alternate, so that noise affects both medians equally.
        pairs = [
            (await measure_run(await make_session(10)), await measure_run(long_session))
            for _ in range(SAMPLE_COUNT)
        ]
    short_cost, long_cost = map(median, zip(*pairs, strict=True))
    return {
        "10 turns": short_cost,
        f"{turn_count} turns": long_cost,
        "ratio": long_cost / short_cost,
    }
