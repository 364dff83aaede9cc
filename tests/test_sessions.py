"""Sessions. Tests with the `store` fixture run both in memory and on a file."""

from datetime import UTC, datetime, timedelta
from functools import partial

import anyio
import pytest

from needle import Needle, Tool
from needle.errors import ModelError, UsageError
from needle.messages import Call, Query, Text
from needle.testing import ScriptedModel
from tests.helpers import (
    CallRecorder,
    FakeModel,
    add,
    get_roles,
    get_statuses,
    make_call,
    make_scripted_agent,
)

TWO_CALLS = [make_call("add", a=1, b=2), make_call("add", a=3, b=4)]


async def test_later_query_receives_the_history_and_its_own_timestamp(store):
    times = [datetime(2030, 1, 1, tzinfo=UTC) + timedelta(weeks=n) for n in range(2)]
    model = FakeModel([Call("add", {"a": 1, "b": 2})], [Text("3")])
    agent = Needle([add], model=model, store=store, clock=iter(times).__next__)
    first = await agent.session("a").run("one")
    second = await agent.session("a").run("two")
    assert (first["results"], second["results"], second["session_id"]) == ([3], [], "a")
    queries = [entry for entry in model.requests[-1].history if isinstance(entry, Query)]
    assert queries == [Query("one", times[0]), Query("two", times[1])]
    history = await agent.session("a").history()
    assert get_roles(history) == ["user", "assistant", "ok", "assistant", "user", "assistant"]
    assert (history[2]["result"], history[2]["id"]) == (3, history[1]["calls"][0]["id"])


async def test_sessions_with_arbitrary_ids_are_listed_and_deleted(store):
    session_ids = [
        "",
        "../x",
        "a'; DROP TABLE records;--",
        "a\0b",
        "a\0c",
        "\ud800",
        "A",
        "a",
        "🧵" * 9999,
    ]
    agent = make_scripted_agent([], store=store)
    for index, session_id in enumerate(session_ids):
        await agent.session(session_id).run(f"query {index} \udc80")
    await agent.run("not a session")
    assert await agent.session("never used").history() == []
    assert await agent.sessions() == session_ids
    for index, session_id in enumerate(session_ids):
        assert (await agent.session(session_id).history())[0]["text"] == f"query {index} \udc80"
    await agent.session("a").delete()
    await agent.session("").reset()
    assert await agent.sessions() == [
        session_id for session_id in session_ids if session_id not in ("a", "")
    ]
    await agent.session("").run("restart")
    assert len(await agent.session("").history()) == 2


async def test_runs_on_one_session_are_serialized_in_order(store):
    session = make_scripted_agent([add], TWO_CALLS, store=store).session()
    async with anyio.create_task_group() as group:
        for n in range(6):

            async def run(query, task_status):
                task_status.started()
                await session.run(query)

            await group.start(run, str(n))
    history = await session.history()
    assert get_roles(history) == ["user", "assistant", "ok", "ok", "assistant"] * 6
    assert [message["text"] for message in history[::5]] == list("012345")


@pytest.mark.parametrize("is_threaded", [False, True])
async def test_tool_that_reenters_its_session_fails_without_deadlock(store, is_threaded):
    async def reenter():
        assert get_roles(await session.history())[0] == "user"
        return await session.run("again")

    tool = Tool("reenter", (lambda: anyio.run(reenter)) if is_threaded else reenter)
    session = make_scripted_agent([tool], [make_call("reenter")], store=store).session()
    assert "within its own run" in (await session.run("go"))["results"][0]["error"]


async def test_complete_supports_external_tool_execution(store):
    session = make_scripted_agent([add], TWO_CALLS, store=store).session()
    first = await session.complete("go")
    assert (first["type"], len(first["function_calls"]), "results" in first) == ("call", 2, False)
    initial_history = await session.history()
    for invalid_results in [], [3], [3, 7, 9], "37":
        with pytest.raises(UsageError, match="results"):
            await session.complete(results=invalid_results)
    with pytest.raises(UsageError, match="may have run"):
        await session.resume()
    assert await session.history() == initial_history
    last = await session.complete(results=[3, OSError("no")])
    assert (last["type"], last["completion"]) == ("text", "done")
    history = await session.history()
    assert [message["result"] for message in history[2:4]] == [3, {"error": "OSError: no"}]
    with pytest.raises(UsageError, match="No calls are pending"):
        await session.complete(results=[])


async def test_pending_calls_are_executed_by_resume_or_closed_by_a_new_query(store):
    recorder = CallRecorder()
    agent = make_scripted_agent(
        [recorder.tool("t")], [make_call("t", n=1)], [make_call("t", n=2)], store=store
    )
    resumed, superseded = agent.session(), agent.session()
    for session in resumed, superseded:
        assert (await session.run("go", max_steps=1))["stop_reason"] == "max_steps"
    assert (await resumed.resume())["results"] == [1, 2]
    await superseded.run("never mind", max_steps=0)
    assert get_roles(await superseded.history())[3:6] == ["assistant", "not_run", "user"]
    assert recorder == [("t", 1), ("t", 1), ("t", 2)]


async def test_resume_repeats_a_finished_response_and_retries_a_failed_turn(store):
    model = FakeModel([Call("add", {"a": 1, "b": 2})], [Text("partial"), OSError()])
    session = Needle([add], model=model, store=store).session()
    with pytest.raises(UsageError, match="nothing to resume"):
        await session.resume()
    with pytest.raises(ModelError):
        await session.run("go")
    model.turns[1] = [Text("complete")]
    response = await session.resume()
    assert (response["text"], response["results"]) == ("complete", [3])
    assert (await session.resume(), len(model.requests)) == (response, 3)


async def test_the_repeat_check_spans_a_resume_but_not_a_new_query(store):
    recorder = CallRecorder()
    session = make_scripted_agent(
        [recorder.tool("t")], [make_call("t")], [make_call("t")], store=store
    ).session()
    await session.run("go", max_steps=1)
    assert get_statuses(await session.resume()) == ["ok", "repeated"]
    assert (get_statuses(await session.run("again")), len(recorder)) == (["ok", "repeated"], 2)


async def test_fork_is_independent_and_copies_no_pending_call(store):
    recorder = CallRecorder()
    agent = make_scripted_agent(
        [recorder.tool("pay", approval=True)], [make_call("pay")], store=store
    )
    parent = agent.session("parent")
    answers = {(await parent.run("go"))["function_calls"][0]["id"]: True}
    fork = await parent.fork()
    with pytest.raises(UsageError, match="No pending call"):
        await fork.resume(answers)
    with pytest.raises(UsageError, match="exists"):
        await fork.fork("parent")
    assert get_statuses(await fork.resume()) == ["not_run"]
    assert (get_statuses(await parent.resume(answers)), len(recorder)) == (["ok"], 1)


async def test_value_rejected_in_an_earlier_run_does_not_restrict_a_later_run():
    heat = Tool("heat", lambda to: to, parameters={"properties": {"to": {"maximum": 30}}})
    model = FakeModel(
        [Call("heat", {"to": 40}, 0.9)], [Text("No.")], [Call("heat", {"to": 30}, 0.9)]
    )
    session = Needle([heat], model=model).session()
    assert (await session.run("Heat to 40."))["results"] == []
    assert (await session.run("Then as warm as it goes."))["results"] == [30]


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda agent: agent.session(7),
        lambda agent: agent.session().stream("go", answers={}),
        lambda agent: agent.stream("go", priority="urgent"),
        lambda agent: agent.stream("go", budget=5),
        lambda agent: anyio.run(agent.session().complete),
        lambda agent: anyio.run(partial(agent.session().resume, ["call_1"])),
        lambda agent: Needle([], model=agent.model, store=3),
        lambda agent: Needle([], model=agent.model, approve=True),
    ],
)
def test_invalid_argument_raises_usage_error(invalid_call):
    with pytest.raises(UsageError):
        invalid_call(Needle([], model=ScriptedModel(["done"])))
