"""Many sessions on a real model, with a KV cache that is too small for all of them."""

import random

import anyio
import mlx.core as mx
import psutil

from benchmarks.needle_in_process import get_engine
from needle import MLXModel, Needle
from needle.workers.inference.runners.kv_pool import MAX_UNUSED_POOLS
from needle.workers.inference.scheduling.cache import BLOCK_SIZE

QUERIES = [
    "My name is {name} and I live in {city}.",
    "What is {a} plus {b}?",
    "Name a sight in my city.",
    "Give me a word that starts like {name}.",
    "What is my name?",
]
NAMES = ["Ada", "Bruno", "Chen", "Dalia", "Emeka", "Freya", "Goran", "Hana"]
CITIES = ["Lima", "Oslo", "Cairo", "Kyoto", "Porto", "Delhi", "Quito", "Turin"]
MAX_NEW_TOKENS = 6
CACHE_TOKENS_PER_SESSION = 64  # Each session grows to over twice this.


async def run_scenario(model_name, seed, session_count):
    rng = random.Random(seed)
    users = rng.sample([{"name": n, "city": c} for n in NAMES for c in CITIES], session_count)
    scripts = [
        [query.format(a=rng.randrange(99), b=rng.randrange(99), **user) for query in QUERIES]
        for user in users
    ]
    async with Needle([], model=model_name, clock=None) as agent:
        sequential_outputs = []
        for script in scripts:
            session = agent.session()
            sequential_outputs.append(
                [(await session.run(q, max_new_tokens=MAX_NEW_TOKENS))["text"] for q in script]
            )
        required_bytes = agent.statistics().model.cache_bytes
        token_bytes = get_engine(agent.model).runner.token_bytes
        budget_bytes = session_count * CACHE_TOKENS_PER_SESSION * token_bytes
    assert budget_bytes < required_bytes

    async with Needle(
        [], model=MLXModel(model_name, cache_bytes=budget_bytes), clock=None
    ) as agent:
        sessions, concurrent_outputs = [agent.session() for _ in scripts], [[] for _ in scripts]
        array_bytes, resident_bytes = [], []

        async def run_query(index, query):
            concurrent_outputs[index].append(
                (await sessions[index].run(query, max_new_tokens=MAX_NEW_TOKENS))["text"]
            )

        for queries in zip(*scripts, strict=True):
            async with anyio.create_task_group() as group:
                for index, query in enumerate(queries):
                    group.start_soon(run_query, index, query)
            statistics = agent.statistics().model
            assert statistics.cache_bytes <= budget_bytes
            assert statistics.pinned_bytes == 0
            array_bytes.append(mx.get_active_memory())
            resident_bytes.append(psutil.Process().memory_info().rss)
    mismatches = [
        (a, b) for a, b in zip(sequential_outputs, concurrent_outputs, strict=True) if a != b
    ]
    assert not mismatches, (
        f"{len(mismatches)} sessions differ from their sequential output: {mismatches}"
    )
    # The budget does not count the spare slots of a few recently used pools.
    allowance = budget_bytes / 4 + MAX_UNUSED_POOLS * BLOCK_SIZE * token_bytes
    assert max(array_bytes) - array_bytes[0] <= allowance, f"memory grows: {array_bytes}"
    return {
        "cache needed, MiB": required_bytes >> 20,
        "budget, MiB": budget_bytes >> 20,
        "arrays after each round, MiB": [size >> 20 for size in array_bytes],
        "resident after each round, MiB": [size >> 20 for size in resident_bytes],
    }
