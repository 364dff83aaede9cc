"""Tool calls that need approval, through a callback or by pausing the run."""

import threading

import anyio
import pytest

from needle import Context, Needle, Tool, tool
from needle.errors import ToolDefinitionError, UsageError
from needle.messages import Call
from tests.helpers import (
    CallRecorder,
    FakeModel,
    collect_events,
    get_roles,
    get_statuses,
    make_call,
    make_scripted_agent,
)


def get_pending_ids(response):
    return [pending["id"] for pending in response["function_calls"]]


async def test_run_without_a_callback_pauses_for_approval_and_resumes(store):
    recorder = CallRecorder()
    tools = [recorder.tool("pay", approval=True), recorder.tool("look")]
    agent = make_scripted_agent(tools, [make_call("pay", n=5), make_call("look", n=1)], store=store)
    paused = await agent.run("go")
    assert (paused["type"], paused["stop_reason"]) == ("call", "approval")
    assert paused["results"] == [1]
    session = agent.session(paused["session_id"])
    assert (await session.resume())["function_calls"] == paused["function_calls"]
    paused["function_calls"][0]["arguments"]["n"] = 5000
    assert (await session.resume({get_pending_ids(paused)[0]: True}))["results"] == [5, 1]
    with pytest.raises(UsageError, match="No pending call"):
        await session.resume({get_pending_ids(paused)[0]: True})
    assert recorder == [("look", 1), ("pay", 5)]


async def test_approval_answers_are_matched_by_id_in_any_order(store):
    recorder = CallRecorder()
    turn = [make_call("pay", n=n) for n in range(3)]
    session = make_scripted_agent(
        [recorder.tool("pay", approval=True)], turn, store=store
    ).session()
    a, b, c = get_pending_ids(await session.run("go"))
    assert get_pending_ids(await session.resume({c: True})) == [a, b]
    for invalid_answers in {a: True, "call_0": True}, {a: True, b: 1}, {a: True, c: True}:
        with pytest.raises(UsageError):
            await session.resume(invalid_answers)
    assert get_pending_ids(await session.resume({b: "Too expensive."})) == [a]
    response = await session.resume({a: True})
    assert (get_statuses(response), recorder) == (["ok", "refused", "ok"], [("pay", 2), ("pay", 0)])
    assert "Too expensive." in response["results"][1]["error"]


@pytest.mark.parametrize(
    ("is_first_approved", "expected_names"), [(True, ["copy", "erase", "log"]), (False, ["log"])]
)
async def test_sequential_call_waits_for_the_preceding_approval(
    store, is_first_approved, expected_names
):
    recorder = CallRecorder()
    tools = [
        recorder.tool("copy", approval=True),
        recorder.tool("erase", approval=True, sequential=True),
        recorder.tool("log"),
    ]
    session = make_scripted_agent(
        tools, [make_call("copy"), make_call("erase"), make_call("log")], store=store
    ).session()
    copy, erase, log = get_pending_ids(await session.run("go"))
    assert (get_pending_ids(await session.resume({erase: True})), recorder) == ([copy, log], [])
    await session.resume({copy: is_first_approved})
    assert [name for name, _ in recorder] == expected_names


async def test_new_query_invalidates_a_pending_approval_even_if_its_id_is_reused(store):
    recorder = CallRecorder()
    model = FakeModel([Call("pay", {"n": 1}, id="0")], [], [Call("pay", {"n": 900}, id="0")])
    session = Needle([recorder.tool("pay", approval=True)], model=model, store=store).session()
    await session.run("go")
    assert (await session.run("something else"))["stop_reason"] == "approval"
    with pytest.raises(UsageError):
        await session.resume({"0": True})
    assert (get_roles(await session.history())[2], recorder) == ("not_run", [])


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("answer", [True, False, None, 1, "Not today.", OSError("Not today.")])
async def test_callback_approves_only_by_returning_true(answer, is_async):
    def approve_sync(pending):
        pending["arguments"]["items"].append(99)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def approve_async(pending):
        return approve_sync(pending)

    send = Tool("send", lambda items: items, approval=True, read_only=True)
    model = FakeModel([Call("send", {"items": [1]})])
    response = await Needle(
        [send], model=model, approve=approve_async if is_async else approve_sync
    ).run("go")
    assert get_statuses(response) == ["ok" if answer is True else "refused"]
    result_text = model.requests[-1].history[-1].outcomes[0].text
    if answer is True:
        assert result_text == "[1]"
    else:
        assert ("Not today." in result_text) == ("today" in str(answer))


async def test_async_callbacks_run_concurrently_and_sync_callbacks_serially():
    requests, all_requested, lock = [], anyio.Event(), threading.Lock()

    async def approve_concurrently(pending):
        requests.append(pending)
        if len(requests) == 3:
            all_requested.set()
        await all_requested.wait()
        return pending["arguments"]["n"] != 1

    def approve_exclusively(pending):
        if is_acquired := lock.acquire(blocking=False):
            threading.Event().wait(0.01)
            lock.release()
        return is_acquired

    tools = [CallRecorder().tool("pay", approval=True)]
    turn = [make_call("pay", n=n) for n in range(3)]
    response = await make_scripted_agent(tools, turn, approve=approve_concurrently).run("go")
    assert get_statuses(response) == ["ok", "refused", "ok"]
    response = await make_scripted_agent(tools, turn, approve=approve_exclusively).run("go")
    assert get_statuses(response) == ["ok"] * 3


@pytest.mark.parametrize(
    "rule",
    [
        lambda amount: amount > 100,
        lambda to, amount: amount > 100,
        lambda **arguments: arguments["amount"] > 100,
        lambda arguments: arguments["amount"] > 100,
        lambda amount: amount > 100 and 1 / 0,
    ],
)
async def test_approval_rule_receives_validated_arguments_with_defaults(rule):
    @tool(approval=rule)
    def pay(to: str, amount: int = 500):
        return amount

    turn = [make_call("pay", to="a", amount="7"), make_call("pay", to="b")]
    response = await make_scripted_agent([pay], turn).run("go")
    assert response["results"] == [7]
    assert [pending["arguments"] for pending in response["function_calls"]] == [{"to": "b"}]


@pytest.mark.parametrize("rule", ["yes", None, lambda typo: True, anyio.sleep])
def test_invalid_approval_rule_raises(rule):
    with pytest.raises(ToolDefinitionError, match="approval"):
        Tool("add", lambda a, b: a + b, approval=rule)


async def test_stream_can_resume_from_an_approval_event_with_its_deps(store):
    @tool(approval=True)
    def get_deps(context: Context):
        return context.deps

    agent = make_scripted_agent([get_deps], [make_call("get_deps")], store=store)
    async with agent.stream("go", deps="db") as events:
        async for event in events:
            if event.type == "approval":
                break
    events = await collect_events(
        agent.session(event.session_id).stream(answers={event.call["id"]: True})
    )
    assert [event.type for event in events] == ["start", "outcome", "text", "response"]
    assert events[-1].response["results"] == ["db"]


async def test_step_count_persists_across_an_approval(store):
    turns = [[make_call("pay", n=n)] for n in range(3)]
    session = make_scripted_agent(
        [CallRecorder().tool("pay", approval=True)], *turns, store=store
    ).session()
    response = await session.run("go", max_steps=1)
    assert (await session.resume({get_pending_ids(response)[0]: True}))[
        "stop_reason"
    ] == "max_steps"
