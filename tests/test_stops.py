"""Stopping a run loses no more state than a crash, and `resume` restores all of it."""

import subprocess
import sys
from contextlib import suppress

import anyio
import pytest

from needle import Budget, Context, Needle, Tool
from needle.errors import UsageError
from needle.messages import Call, Text
from tests.helpers import (
    CallRecorder,
    FakeModel,
    get_roles,
    get_statuses,
    make_call,
    make_scripted_agent,
    wait_until,
)


def run_python(code):
    prelude = "import anyio, os, threading, time\nfrom tests.helpers import *\n"
    return subprocess.run(
        [sys.executable, "-c", prelude + code], capture_output=True, text=True, timeout=60
    )


@pytest.mark.parametrize("stop_cause", ["cancel", "seconds", "tokens", "calls"])
async def test_resume_completes_an_interrupted_child(store, stop_cause):
    recorder, gate = CallRecorder(), anyio.Event()
    if stop_cause in ("tokens", "calls"):
        gate.set()
    model = FakeModel([Call("pay", {"n": 1})], [gate.wait, Call("pay", {"n": 2})])
    child = Needle([recorder.tool("pay")], model=model).as_tool("ask", "")
    agent = make_scripted_agent([child], [make_call("ask", query="pay twice")], store=store)
    budgets = {"seconds": Budget(seconds=0.5), "tokens": Budget(tokens=2), "calls": Budget(calls=2)}
    async with agent.session("s").stream("go", budget=budgets.get(stop_cause)) as events:
        await wait_until(
            lambda: len(model.requests) == 2 if stop_cause == "cancel" else events.response
        )
    assert recorder == [("pay", 1)]
    gate.set()
    response = await agent.session("s").resume(budget=None)
    assert (response["results"], recorder) == (["done"], [("pay", 1), ("pay", 2)])
    assert get_roles(await agent.session("s").history()) == ["user", "assistant", "ok", "assistant"]


@pytest.mark.parametrize("is_child", [False, True])
async def test_pending_approval_survives_a_stop(store, is_child):
    recorder = CallRecorder()
    tools = [recorder.tool("pay", approval=True), recorder.tool("then", sequential=True)]
    agent = make_scripted_agent(tools, [make_call("pay"), make_call("then")], store=store)
    if is_child:
        agent = make_scripted_agent(
            [agent.as_tool("ask", "")], [make_call("ask", query="pay")], store=store
        )

    async def never_answer(call):
        await anyio.sleep_forever()

    async with (session := agent.session()).stream("go", approve=never_answer) as events:
        async for event in events:
            if event.type == "approval":
                call_id = event.call["id"]
                events.stop()
    fork = await session.fork()
    assert ((await fork.resume())["stop_reason"], recorder) == ("done", [])
    assert (await session.resume({call_id: True}))["stop_reason"] == "done"
    assert recorder == [("pay", 0), ("then", 0)]


async def test_call_with_an_unknown_effect_is_not_repeated_in_a_later_step():
    tools = [Tool("slow", anyio.sleep_forever, timeout=0.01), CallRecorder().tool("other")]
    response = await make_scripted_agent(
        tools, [make_call("slow")], [make_call("other")], [make_call("slow")]
    ).run("go")
    assert get_statuses(response) == ["timeout", "ok", "repeated"]


async def test_aclose_waits_for_a_stored_run(tmp_path):
    async def work():
        await anyio.sleep(0.05)
        await agent.aclose()  # Called inside the run, this must not wait for the run.

    model = FakeModel([Call("work", {})], [Text("a")] * 200)
    agent = Needle([work], model=model, store=tmp_path / "sessions.db")
    async with agent.session("s").stream("go") as events:
        await agent.aclose()
        assert (events.response["text"], agent.statistics().runs) == ("a" * 200, 0)


def test_stored_run_completes_after_the_main_thread_exits(tmp_path):
    process = run_python(f"""
def pay():
    threading.main_thread().join()
    return "paid"
agent = make_scripted_agent([pay], [make_call("pay")], store={str(tmp_path / "s.db")!r})
threading.Thread(target=anyio.run, args=(agent.session("a").run, "go")).start()
threading.Thread(target=agent.session("b").run_sync, args=("go",)).start()
""")
    agent = make_scripted_agent([], store=tmp_path / "s.db")
    histories = [get_roles(anyio.run(agent.session(session_id).history)) for session_id in "ab"]
    assert (histories, process.stderr) == ([["user", "assistant", "ok", "assistant"]] * 2, "")


async def test_resume_in_a_new_process_needs_deps_and_output_again(tmp_path):
    path, received_deps = tmp_path / "s.db", []
    script = "[make_call('pay')], '7', store=" + repr(str(path))
    run_python(f"""
agent = make_scripted_agent([Tool("pay", lambda: 1, approval=True)], {script})
agent.session("s").run_sync("go", deps="db", output=int)
""")

    def pay(context: Context):
        received_deps.append(context.deps)

    session = make_scripted_agent(
        [Tool(fn=pay, approval=True)], [make_call("pay")], "7", store=path
    ).session("s")
    history = await session.history()
    answers = {history[1]["calls"][0]["id"]: True}
    for arguments, missing in ({"output": int}, "deps="), ({"deps": "db"}, "output="):
        with pytest.raises(UsageError, match=missing):
            await session.resume(answers, **arguments)
    assert (await session.resume(deps="db", output=int))["stop_reason"] == "approval"
    assert ((await session.resume(answers))["output"], received_deps) == (7, ["db"])
    assert (await session.resume())["output"] == 7


async def test_deps_survive_a_model_error(store):
    def get_deps(context: Context):
        return context.deps

    model = FakeModel([OSError()])
    session = Needle([get_deps], model=model, store=store).session()
    with suppress(Exception):
        await session.run("go", deps="db")
    model.turns[0] = [Call("get_deps", {})]
    assert (await session.resume())["results"] == ["db"]


async def test_history_stores_a_snapshot_of_each_result(store):
    items = []

    def add_item():
        items.append({"n": len(items)})
        return items

    tools = [Tool(fn=add_item, repeatable=True), CallRecorder().tool("pay", approval=True)]
    agent = make_scripted_agent(
        tools, [make_call("add_item")], [make_call("add_item")], [make_call("pay")], store=store
    )
    response = await agent.run("go")
    assert response["results"][0] is items
    session = agent.session(response["session_id"])
    (await session.history())[2]["result"].clear()
    items.clear()
    for each in session, await session.fork():
        assert (await each.history())[2]["result"] == [{"n": 0}]


async def test_time_budget_includes_waiting_for_the_session_lock(store):
    session = Needle([], model=FakeModel([anyio.sleep_forever]), store=store).session()
    async with session.stream("first"):
        with anyio.fail_after(30):
            for start_run in session.resume, lambda **options: session.run("second", **options):
                assert (await start_run(budget=Budget(seconds=0.05)))["stop_reason"] == "limit"
    assert "second" not in [message["text"] for message in await session.history()]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_breaking_out_of_a_generator_around_a_stream_cancels_only_the_run():
    agent = Needle([], model=FakeModel([Text("a"), anyio.sleep_forever]))

    async def generate_events():
        async with agent.stream("go") as events:
            async for event in events:
                yield event

    async for _ in generate_events():
        break
    await wait_until(lambda: agent.statistics().runs == 0)
    await anyio.sleep(0.01)
    assert anyio.current_effective_deadline() == float("inf")


def test_forked_process_runs_scripted_models_and_rejects_a_loaded_mlx_model(qwen):
    process = run_python(f"""
from needle.errors import ModelError
agent = make_scripted_agent([add], [make_call("add", a=1, b=2)])
mlx_agent = Needle([], model={str(qwen)!r})
agent.run_sync("go"), mlx_agent.run_sync("go", max_new_tokens=1)
if not os.fork():
    print(agent.run_sync("go")["results"], anyio.run(agent.run, "go")["results"], flush=True)
    try:
        mlx_agent.run_sync("go")
    except ModelError as error:
        print("spawn" in str(error), flush=True)
    os._exit(0)
os.wait()
""")
    assert process.stdout.split() == ["[3]", "[3]", "True"]
