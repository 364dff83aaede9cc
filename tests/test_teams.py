"""Child agents, hand-offs, budgets and `max_runs`."""

import anyio
import pytest

from needle import Budget, Context, MLXModel, Needle, Tool, handoff
from needle.agent.loop.coordinator import MAX_DEPTH
from needle.errors import QueueFullError, UsageError
from needle.messages import Call, GenerationResult, Text
from tests.helpers import (
    CallRecorder,
    FakeModel,
    add,
    collect_events,
    gather,
    get_roles,
    get_statuses,
    make_call,
    make_scripted_agent,
    wait_until,
)
from tests.tiny import force_output, format_qwen_call, get_engine


def make_parent(child, call_count=1, **options):
    """Return an agent that calls `child` as a tool `call_count` times in one turn."""
    turn = [make_call("ask", query=f"part {n}") for n in range(call_count)]
    return make_scripted_agent([child.as_tool("ask", "Asks.")], turn, **options)


async def test_children_run_concurrently_and_propagate_usage_and_events():
    received_deps, all_started = [], anyio.Event()

    async def wait_for_siblings(context: Context):
        received_deps.append(context.deps)
        if len(received_deps) == 3:
            all_started.set()
        await all_started.wait()

    model = FakeModel(
        [Call("wait_for_siblings", {}), GenerationResult(completion_tokens=4)],
        [Text("joined"), GenerationResult(prompt_tokens=2)],
    )
    events = await collect_events(
        make_parent(Needle([wait_for_siblings], model=model), 3).stream("go", deps="db")
    )
    response = events[-1].response
    assert (response["results"], received_deps) == (["joined"] * 3, ["db"] * 3)
    assert (response["usage"]["completion_tokens"], response["usage"]["prompt_tokens"]) == (12, 6)
    first_child_events = [
        e.event.type for e in events if e.type == "child" and e.call["id"] == events[0].call["id"]
    ]
    assert first_child_events == ["call", "start", "outcome", "text"]
    assert [event.text for event in events if event.type == "text"] == ["done"]


@pytest.mark.one_loop
async def test_children_share_forward_passes_and_finish_with_a_small_cache(qwen):
    for cache_bytes in None, 1100 * 512:
        model = MLXModel(qwen, cache_bytes=cache_bytes, drafts=False)
        child = Needle([], model=model, system="Help.", clock=None)
        async with (
            child,
            Needle([child.as_tool("ask", "Asks.")], model=model, clock=None) as parent,
        ):
            await parent.load()
            initial_pass_count = get_engine(parent).forward_pass_count
            response = await make_parent(child, 4).run("go", max_new_tokens=20)
            pass_count = get_engine(parent).forward_pass_count - initial_pass_count
            assert pass_count < response["usage"]["forward_passes"] / 2
            with force_output(parent, format_qwen_call("ask", {"query": "hi"}), "ok"):
                responses = await gather(parent.run, "abcd")
            assert {r["stop_reason"] for r in responses} == {"done"}
            assert all(len(r["calls"]) == 1 for r in responses)


async def test_cancellation_propagates_to_descendants():
    agent = make_parent(
        make_parent(make_scripted_agent([Tool("slow", anyio.sleep_forever)], [make_call("slow")])),
        2,
    )
    session, initial_task_count = agent.session(), len(anyio.get_running_tasks())
    async with anyio.create_task_group() as group:
        group.start_soon(session.run, "go")
        await wait_until(lambda: agent.statistics().executors.tasks == 6)
        group.cancel_scope.cancel()
    assert (len(anyio.get_running_tasks()), agent.statistics().executors.tasks) == (
        initial_task_count,
        0,
    )
    assert get_roles(await session.history())[2:] == ["interrupted"] * 2


async def test_nested_approval_is_requested_and_answered_through_the_root(store):
    recorder = CallRecorder()

    def make_hierarchy(**options):
        tools = [recorder.tool("look"), recorder.tool("pay", approval=True)]
        return make_parent(
            make_parent(make_scripted_agent(tools, [make_call("look")], [make_call("pay", n=5)])),
            2,
            **options,
        )

    agent = make_hierarchy(store=store)
    events = await collect_events(agent.stream("go"))
    paused = events[-1].response
    assert [event.call for event in events if event.type == "approval"] == paused["function_calls"]
    first, second = (pending["id"] for pending in paused["function_calls"])
    session = agent.session(paused["session_id"])
    assert (await session.resume({second: True}))["stop_reason"] == "approval"
    assert (await session.resume({first: False}))["results"] == ["done", "done"]
    assert recorder == [("look", 0), ("look", 0), ("pay", 5)]
    await make_hierarchy(approve=lambda pending: True).run("go")
    assert recorder.count(("pay", 5)) == 3


async def test_nesting_depth_is_limited():
    recorder = CallRecorder()
    for depth in MAX_DEPTH, MAX_DEPTH + 1:
        agent = make_scripted_agent([recorder.tool("t")], [make_call("t")])
        for _ in range(depth):
            agent = make_parent(agent)
        events = await collect_events(agent.stream("go"))
        assert len(recorder) == 1  # The second chain is too deep to reach the tool.
    assert f"only {MAX_DEPTH} deep" in str(events)


async def test_failed_child_returns_an_error_and_is_not_repeated_after_side_effects():
    recorder = CallRecorder()
    child = Needle([recorder.tool("pay")], model=FakeModel([Call("pay", {})], [OSError("gone")]))
    turn = [make_call("ask", query="pay")]
    response = await make_scripted_agent([child.as_tool("ask", "Asks.")], turn, turn).run("go")
    assert (get_statuses(response), len(recorder)) == (["interrupted", "repeated"], 1)
    assert "gone" in response["results"][0]["error"]


async def test_handoff_switches_tools_and_system_prompt_across_runs(store):
    model = FakeModel([Call("to_sums", {}), Call("to_sums", {})], [Call("add", {"a": 1, "b": 2})])
    model.turns += [[Call("back", {})], [Text("front")]]
    calculator = Needle(
        [add, handoff(lambda: router, "back", "Back.")], system="Sums.", model=model
    )
    router = Needle(
        [handoff(calculator, "to_sums", "For sums.")], system="Desk.", model=model, store=store
    )
    response = await router.session("s").run("go")
    assert (response["results"][1:], response["handoff"]) == ([3], "to_sums")
    assert len(response["withheld_calls"]) == 1
    assert (await router.session("s").run("more"))["text"] == "front"
    assert [request.system for request in model.requests] == ["Desk.", *["Sums."] * 3, "Desk."]
    assert [spec.name for spec in model.requests[1].tools] == ["add", "back"]


async def test_call_budget_includes_children_and_can_be_renewed():
    recorder = CallRecorder()
    session = make_parent(
        make_scripted_agent([recorder.tool("t")], [make_call("t", n=n) for n in range(3)]), 2
    ).session()
    response = await session.run("go", budget=Budget(calls=5))
    assert (response["stop_reason"], len(recorder), len(response["calls"])) == ("limit", 3, 2)
    assert (await session.resume())["stop_reason"] == "done"
    assert (await session.run("go", budget=Budget(calls=8)))["stop_reason"] == "done"


async def test_budget_usage_persists_across_an_approval(store):
    recorder = CallRecorder()
    tools = [recorder.tool("t"), recorder.tool("pay", approval=True)]
    session = make_scripted_agent(
        tools, [make_call("t")], [make_call("pay")], [make_call("t")], store=store
    ).session()
    (pending,) = (await session.run("go", budget=Budget(calls=2)))["function_calls"]
    response = await session.resume({pending["id"]: True})
    assert (response["stop_reason"], get_statuses(response)) == ("limit", ["ok", "ok", "not_run"])


async def test_token_budget_is_shared_by_concurrent_children(qwen):
    async with Needle([], model=qwen, clock=None) as child:
        direct_response = await child.run("go", budget=Budget(tokens=7))
        assert (direct_response["stop_reason"], direct_response["usage"]["completion_tokens"]) == (
            "limit",
            7,
        )
    long_running_child = Needle([], model=FakeModel([Text("a"), anyio.lowlevel.checkpoint] * 100))
    response = await make_parent(long_running_child, 4).run("go", budget=Budget(tokens=60))
    assert response["stop_reason"] == "limit"
    assert 50 <= response["usage"]["completion_tokens"] <= 60


async def test_time_budget_interrupts_a_child_during_a_call():
    agent = make_parent(
        make_scripted_agent([Tool("slow", anyio.sleep_forever)], [make_call("slow")])
    )
    response = await agent.run("go", budget=Budget(seconds=0.2))
    assert (response["stop_reason"], get_statuses(response)) == ("limit", ["interrupted"])


@pytest.mark.parametrize("limits", [{"tokens": 0}, {"calls": -1}, {"seconds": float("nan")}])
def test_invalid_budget_raises_usage_error(limits):
    with pytest.raises(UsageError):
        Budget(**limits)


async def test_run_beyond_max_runs_is_rejected_and_creates_no_session():
    agent = Needle([], model=FakeModel([anyio.sleep_forever]), max_runs=2)
    async with agent.stream("a"), agent.stream("b"):
        with pytest.raises(QueueFullError, match="max_runs"):
            await agent.session("c").run("c")
        assert agent.statistics().runs == 2
    assert (agent.statistics().runs, await agent.sessions()) == (0, [])


async def test_max_runs_counts_children_and_hand_offs():
    started, release = anyio.Event(), anyio.Event()

    async def wait():
        started.set()
        await release.wait()

    busy = Needle([], model=FakeModel([wait, Text("ok")], [wait, Text("ok")]), max_runs=1)
    router = make_scripted_agent([handoff(busy, "to_busy", "")], [make_call("to_busy")])
    async with anyio.create_task_group() as group:
        group.start_soon(router.session("s").run, "go")
        await started.wait()
        assert busy.statistics().runs == 1
        assert "max_runs" in (await make_parent(busy).run("go"))["results"][0]["error"]
        for agent in busy, router:
            with pytest.raises(QueueFullError):
                await agent.run("go")
        release.set()
    assert (busy.statistics().runs, (await make_parent(busy).run("go"))["results"]) == (0, ["ok"])


async def test_children_with_the_same_call_id_are_approved_separately(store):
    paid = []
    pay = Tool("pay", lambda to: paid.append(to), approval=True)
    children = [
        Needle([pay], model=FakeModel([Call("pay", {"to": name}, id="call_0")])).as_tool(name, "")
        for name in ("Ana", "Bob")
    ]
    turn = [make_call("Ana", query="pay"), make_call("Bob", query="pay")]
    session = make_scripted_agent(children, turn, store=store).session()
    pending = {c["arguments"]["to"]: c["id"] for c in (await session.run("go"))["function_calls"]}
    response = await session.resume({pending["Ana"]: True})
    assert (paid, [c["id"] for c in response["function_calls"]]) == (["Ana"], [pending["Bob"]])
