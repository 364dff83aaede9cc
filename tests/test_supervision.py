"""Priorities, failed forward passes and unloading, on tiny models."""

import dataclasses
import itertools
import threading
from functools import partial

import anyio
import pytest

from needle import MLXModel, Needle
from needle.errors import ModelError
from needle.workers.inference import device
from needle.workers.inference.scheduling import scheduler, supervisor
from tests.helpers import gather, wait_until
from tests.tiny import get_engine


def create_agent(model_directory, system="Be brief.", **settings):
    return Needle(
        [], system=system, model=MLXModel(model_directory, drafts=False, **settings), clock=None
    )


def call_before_each_forward_pass(agent, action):
    runner = get_engine(agent).runner
    forward = runner.forward
    runner.forward = lambda inputs: (action(inputs), forward(inputs))[1]


async def run_queries(agent, queries):
    async def run_query(query):
        try:
            return (await agent.run(query, max_new_tokens=12))["text"]
        except ModelError as error:
            return error

    return await gather(run_query, queries)


@pytest.mark.parametrize("cache_bytes", [None, 400 * 512])
@pytest.mark.parametrize("mechanism", ["priority", "fairness"])
async def test_a_query_does_not_wait_behind_a_long_queue(qwen, mechanism, cache_bytes):
    settings = {"max_batch": 4, "cache_bytes": cache_bytes}
    completion_order, unblocked = [], threading.Event()

    async def run_query(agent, name, **options):
        await agent.run(name, max_new_tokens=4, **options)
        completion_order.append(name)
        if name == "urgent":
            group.cancel_scope.cancel()

    def count_requests():
        statistics = busy_agent.statistics().model
        return statistics.queued_rows + statistics.running_rows

    async with (
        create_agent(qwen, **settings) as busy_agent,
        create_agent(qwen, "Other.", **settings) as other,
    ):
        await busy_agent.load()
        call_before_each_forward_pass(busy_agent, lambda inputs: unblocked.wait(60))
        async with anyio.create_task_group() as group:
            options = {"priority": "background"} if mechanism == "priority" else {}
            for n in range(100):
                group.start_soon(partial(run_query, busy_agent, str(n), **options))
            await wait_until(lambda: count_requests() == 100)
            group.start_soon(run_query, busy_agent if mechanism == "priority" else other, "urgent")
            await wait_until(lambda: count_requests() == 101)
            unblocked.set()
    assert completion_order.index("urgent") <= (0 if mechanism == "priority" else 8)


@pytest.mark.parametrize("cache_bytes", [None, 260 * 512])
async def test_a_background_run_finishes_under_continuous_interactive_load(
    qwen, cache_bytes, monkeypatch
):
    monkeypatch.setattr(scheduler, "BACKGROUND_DELAY", 40)
    async with create_agent(qwen, max_batch=4, cache_bytes=cache_bytes) as agent:
        expected = await agent.run("slow", max_new_tokens=4)

        async def run_interactive_queries():
            while True:
                await agent.run("now", max_new_tokens=10)

        async with anyio.create_task_group() as group:
            for _ in range(12):
                group.start_soon(run_interactive_queries)
            await wait_until(lambda: agent.statistics().model.queued_rows)
            with anyio.fail_after(60):
                response = await agent.run("slow", max_new_tokens=4, priority="background")
            group.cancel_scope.cancel()
    assert response["text"] == expected["text"]


async def test_a_failed_forward_pass_fails_only_the_run_that_causes_it(qwen):
    queries = ["a", "b", "~", "c"]
    async with create_agent(qwen) as agent:
        expected = await run_queries(agent, queries)
        (failing_token,) = get_engine(agent).tokenizer.encode(["~"])

        def fail_on_token(inputs):
            if any(failing_token in (each.segment.tokens + each.tokens)[:32] for each in inputs):
                raise ZeroDivisionError

        call_before_each_forward_pass(agent, fail_on_token)
        results = await run_queries(agent, queries)
        assert "ZeroDivisionError" in str(results.pop(2))
        assert (results, agent.statistics().model.pinned_bytes) == (expected[:2] + expected[3:], 0)


async def test_a_transient_failure_fails_no_run(qwen):
    pass_indexes = itertools.count()

    def fail_once(inputs):
        if next(pass_indexes) == 5:
            raise ZeroDivisionError

    async with create_agent(qwen) as agent:
        expected = await run_queries(agent, "abcd")
        call_before_each_forward_pass(agent, fail_once)
        assert (await run_queries(agent, "abcd"), agent.statistics().model.restarts) == (
            expected,
            1,
        )


async def test_exceeding_max_restarts_fails_every_run_and_reloads_the_model(qwen):
    async with create_agent(qwen) as agent:
        await agent.load()
        failed_engine, attempts = get_engine(agent), []
        call_before_each_forward_pass(agent, lambda inputs: attempts.append(None) or 1 / 0)
        async with anyio.create_task_group() as group:
            for n in range(40):
                group.start_soon(run_queries, agent, [str(n)])
        assert len(attempts) == supervisor.MAX_RESTARTS + 1
        assert isinstance((await run_queries(agent, "a"))[0], str)
        assert get_engine(agent) is not failed_engine


@pytest.mark.one_loop
async def test_oom_clears_the_cache_and_shrinks_the_batch_before_any_run_fails(qwen):
    def allocate(inputs):
        if len(inputs) > max_batch_size or sum(len(each.tokens) for each in inputs) > 40:
            raise RuntimeError("[metal::malloc] Attempting to allocate 9 bytes.")

    queries = [f"{n} {'7' * 60}" for n in range(12)]
    async with create_agent(qwen) as agent:
        expected, max_batch_size = await run_queries(agent, queries), 2
        await run_queries(agent, ["idle " * 400])
        cache_bytes_before = agent.statistics().model.cache_bytes
        call_before_each_forward_pass(agent, allocate)
        assert await run_queries(agent, queries) == expected
        assert agent.statistics().model.cache_bytes < cache_bytes_before
        max_batch_size = 0
        assert "allocate" in str((await run_queries(agent, "a"))[0])


async def test_a_query_during_unloading_reloads_the_model(qwen, monkeypatch):
    is_unloading, is_queued, release = (
        threading.Event(),
        threading.Event(),
        device.release_thread_resources,
    )
    monkeypatch.setattr(
        device,
        "release_thread_resources",
        lambda: (is_unloading.set(), is_queued.wait(60), release()),
    )
    async with create_agent(qwen, idle_unload=0.01) as agent:
        first = await run_queries(agent, "a")
        await wait_until(is_unloading.is_set)
        async with agent.stream("a", max_new_tokens=12) as events:
            await wait_until(lambda: agent.statistics().model.queued_rows)
            is_queued.set()
            assert [event async for event in events][-1].response["text"] == first[0]


async def test_idle_unload_frees_the_weights_and_a_session_continues(qwen):
    async with create_agent(qwen, idle_unload=0.05) as agent, create_agent(qwen) as resident_agent:
        session, other = agent.session(), resident_agent.session()
        for query in "ab":
            actual, expected = [
                await each.run(query, max_new_tokens=5) for each in (session, other)
            ]
            assert actual["text"] == expected["text"]
            await wait_until(lambda: not agent.model._actor.is_running)
            assert not agent.statistics().model.loaded
        assert resident_agent.statistics().model.loaded
        with pytest.raises(dataclasses.FrozenInstanceError):
            resident_agent.statistics().model.loaded = False
