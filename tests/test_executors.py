"""Tool execution: threads, failures, concurrency limits and the rendering of results."""

import asyncio
import contextvars
import itertools
import logging
import threading
from dataclasses import dataclass
from datetime import datetime

import anyio
import pytest

from needle import Context, Needle, Tool, tool
from needle.messages import Call
from needle.rendering import RESULT_LIMIT, render_result
from tests.helpers import FakeModel, gather, get_statuses, make_call, make_scripted_agent


async def test_synchronous_tools_are_not_limited_by_anyios_40_threads():
    barrier = threading.Barrier(60)

    def wait_at_barrier():
        return barrier.wait(30)

    response = await make_scripted_agent(
        [wait_at_barrier], [make_call("wait_at_barrier")] * 60
    ).run("go")
    assert sorted(response["results"]) == list(range(60))


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ValueError("no"), "ValueError: no"),
        (KeyError(), "KeyError"),
        (SystemExit(3), "SystemExit: 3"),
        (UnprintableError(), "UnprintableError"),
        (TimeoutError("own"), "TimeoutError: own"),
        (asyncio.CancelledError(), "CancelledError"),
        (ExceptionGroup("", [OSError("inner")]), "OSError: inner"),
    ],
)
async def test_exception_becomes_an_error_result(error, message, is_async):
    def fail():
        raise error

    async def fail_async():
        raise error

    agent = make_scripted_agent(
        [Tool("fail", fail_async if is_async else fail)], [make_call("fail")]
    )
    assert (await agent.run("go"))["results"] == [{"error": message}]


async def test_stop_iteration_in_a_thread_becomes_an_error_result():
    agent = make_scripted_agent([Tool("first", lambda: next(iter(())))], [make_call("first")])
    assert "StopIteration" in (await agent.run("go"))["results"][0]["error"]


async def test_timed_out_thread_is_reported_and_holds_its_concurrency_slot():
    release = threading.Event()

    @tool(timeout=0.02, concurrency=1)
    def block():
        release.wait(30)

    agent = make_scripted_agent([block], [make_call("block")])
    response = await agent.run("go")
    assert get_statuses(response) == ["timeout"]
    assert "may still be running" in response["results"][0]["error"]
    assert not block.semaphore.try_acquire()
    release.set()
    with anyio.fail_after(30):
        await block.semaphore.acquire()


async def test_concurrency_limit_applies_across_runs_and_event_loops():
    running_calls, concurrency_samples = [], []

    @tool(concurrency=2)
    async def record_concurrency():
        running_calls.append(1)
        concurrency_samples.append(len(running_calls))
        await anyio.sleep(0.002)
        running_calls.pop()

    agent = make_scripted_agent([record_concurrency], [make_call("record_concurrency")] * 3)
    async with anyio.create_task_group() as group:
        group.start_soon(anyio.to_thread.run_sync, anyio.run, gather, agent.run, "abc")
        await gather(agent.run, "abc")
    assert (len(concurrency_samples), max(concurrency_samples)) == (18, 2)


async def test_cleanup_error_does_not_replace_a_cancellation():
    async def fail_in_cleanup():
        try:
            scope.cancel()
            await anyio.sleep_forever()
        finally:
            raise OSError

    with anyio.CancelScope() as scope:
        await make_scripted_agent([fail_in_cleanup], [make_call("fail_in_cleanup")]).run("go")
    assert scope.cancelled_caught


async def test_cancelled_wait_does_not_leak_a_concurrency_slot():
    blocking_tool = Tool("slow", anyio.sleep_forever, concurrency=1)
    with anyio.move_on_after(0.01):
        await make_scripted_agent([blocking_tool], [make_call("slow")] * 3).run("go")
    assert [blocking_tool.semaphore.try_acquire() for _ in range(2)] == [True, False]


@pytest.mark.parametrize("concurrency", [None, 1])
async def test_recursive_tool_does_not_deadlock(concurrency):
    @tool(concurrency=concurrency)
    async def recurse(context: Context[int]):
        return context.deps and (await agent.run("go", deps=context.deps - 1))["results"][0]

    agent = make_scripted_agent([recurse], [make_call("recurse")])
    (result,) = (await agent.run("go", deps=3))["results"]
    if concurrency:
        assert "within itself" in result["error"]
    else:
        assert result == 0


async def test_synchronous_tool_can_run_an_event_loop_and_read_context_variables():
    user = contextvars.ContextVar("user")
    user.set("ada")

    def run_nested_agent():
        return user.get(), anyio.run(make_scripted_agent([]).run, "go")["text"]

    agent = make_scripted_agent([run_nested_agent], [make_call("run_nested_agent")])
    assert (await agent.run("go"))["results"] == [("ada", "done")]


async def test_context_provides_deps_call_id_and_progress(caplog):
    def describe_context(context: Context[str], greeting: str):
        context.progress("half way")
        return greeting, context.deps, context.call_id

    agent = make_scripted_agent([describe_context], [make_call("describe_context", greeting="hi")])
    with caplog.at_level(logging.INFO, "needle.progress"):
        response = await agent.run("go", deps="db")
    assert response["results"] == [("hi", "db", response["calls"][0]["id"])]
    assert caplog.messages == ["half way"]
    assert list(agent.tools["describe_context"].spec.parameters["properties"]) == ["greeting"]


async def test_tool_cannot_mutate_the_recorded_arguments():
    def clear_items(items):
        items.clear()

    response = await make_scripted_agent([clear_items], [make_call("clear_items", items=[1])]).run(
        "go"
    )
    assert response["calls"][0]["arguments"] == {"items": [1]}


@dataclass
class Point:
    x: int


circular_list = [1]
circular_list.append(circular_list)


@pytest.mark.parametrize(
    ("value", "expected_text"),
    [
        (None, "null"),
        (b"ab\xff", "ab"),
        (float("nan"), "NaN"),
        (datetime(2030, 1, 2), "2030-01-02"),
        (Point(3), '{"x": 3}'),
        (circular_list, '[1, "[a circular reference]"]'),
        ({(1, 2): 3}, '{"[1, 2]": 3}'),
        (itertools.count(), "count(0)"),
        pytest.param("x" * 10_000_000, f"after {RESULT_LIMIT} characters", id="10 MB"),
        pytest.param([0] * 5_000_000, "cut here", id="long list"),
        pytest.param(10**9000, "int", id="huge"),
    ],
)
async def test_results_hold_the_object_and_the_model_gets_bounded_text(value, expected_text):
    model = FakeModel([Call("get", {})])
    response = await Needle([Tool("get", lambda: value)], model=model).run("go")
    assert response["results"][0] is value
    text = model.requests[1].history[-1].outcomes[0].text
    assert expected_text in text
    assert len(text) < RESULT_LIMIT + 100


def test_text_truncated_twice_has_one_notice():
    assert render_result(render_result("x" * 20_000), RESULT_LIMIT + 10).count("cut here") == 1
