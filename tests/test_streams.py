"""Event streams: order, backpressure, stopping and errors."""

import anyio
import pytest

from needle import Context, Needle, Tool
from needle.agent.stream import BUFFER_CAPACITY
from needle.errors import ModelError
from needle.messages import Call, Reasoning, Text
from tests import tiny
from tests.helpers import (
    FakeModel,
    add,
    collect_events,
    get_roles,
    get_statuses,
    make_call,
    make_scripted_agent,
)


async def test_events_are_ordered_and_end_with_the_response_of_run():
    def work(context: Context):
        context.progress("half way")
        return 3

    turn = [Reasoning("Hm."), Text("Wait."), Call("work", {}), Call("x", {}, parse_error="Broken.")]
    agent = Needle([work], model=FakeModel(turn))
    events = await collect_events(agent.stream("go"))
    assert [event.type for event in events] == [
        *("reasoning", "text", "call", "call", "withheld"),
        *("start", "progress", "outcome", "text", "response"),
    ]
    assert (events[4].reason, events[6].message, events[7].result) == ("Broken.", "half way", 3)
    streamed, returned = events[-1].response, await agent.run("go")
    assert all(streamed[key] == returned[key] for key in returned.keys() - {"calls"})


async def test_text_events_contain_no_markers_or_partial_characters(qwen):
    turn = f"<think>\n日本\n</think>\n\nA 🧵.\n{tiny.format_qwen_call('add', {'a': 1, 'b': 2})}"
    async with Needle([add], model=qwen) as agent:
        await agent.load()
        with tiny.force_output(agent, turn, "三 🧵"):
            events = await collect_events(agent.stream("go"))
    chunks_by_type = {
        event_type: [e.text for e in events if e.type == event_type]
        for event_type in ("text", "reasoning")
    }
    assert ["".join(chunks) for chunks in chunks_by_type.values()] == ["A 🧵.三 🧵", "日本"]
    assert len(chunks_by_type["text"]) > 2


async def test_slow_consumer_applies_backpressure_only_to_its_own_run():
    generated = []

    async def record_token():
        generated.append(None)

    agent = Needle([], model=FakeModel([Text("a"), record_token] * 1000))
    async with agent.stream("go") as events:
        await anyio.wait_all_tasks_blocked()
        assert len(generated) == BUFFER_CAPACITY
        assert len((await agent.run("go"))["text"]) == 1000
        assert len([event async for event in events]) == 1001


async def test_lagging_consumer_receives_the_latest_progress():
    async def report_progress(context: Context):
        for n in range(10_000):
            context.progress(str(n))

    events = await collect_events(
        make_scripted_agent([report_progress], [make_call("report_progress")]).stream("go")
    )
    messages = [int(event.message) for event in events if event.type == "progress"]
    assert (messages[-1], messages == sorted(messages)) == (9999, True)
    assert len(messages) <= BUFFER_CAPACITY + 1


async def test_break_leaves_no_task_and_the_session_can_resume(store):
    agent = make_scripted_agent(
        [Tool("slow", anyio.sleep_forever)], [make_call("slow")], store=store
    )
    session, initial_task_count = agent.session(), len(anyio.get_running_tasks())
    async with session.stream("go") as events:
        async for event in events:
            if event.type == "start":
                break
    assert (len(anyio.get_running_tasks()), agent.statistics().runs) == (initial_task_count, 0)
    assert get_roles(await session.history()) == ["user", "assistant", "interrupted"]
    assert (await session.resume())["text"] == "done"


async def test_stop_ends_with_a_cancelled_response():
    agent = make_scripted_agent([Tool("slow", anyio.sleep_forever)], [make_call("slow")])
    async with agent.stream("go") as events:
        async for event in events:
            if event.type == "start":
                events.stop()
    assert event.response is events.response
    assert event.response["stop_reason"] == "cancelled"
    assert get_statuses(event.response) == ["interrupted"]


async def test_text_streamed_before_a_stop_is_kept(store):
    model = FakeModel([Text("Once upon"), anyio.sleep_forever])
    session = Needle([], model=model, store=store).session()
    async with session.stream("go") as events:
        async for _ in events:
            events.stop()
    assert events.response["text"] == "Once upon"
    await session.run("stop that")
    assert [entry.text for entry in model.requests[-1].history] == ["go", "Once upon", "stop that"]


async def test_stream_waiting_for_the_session_lock_can_be_stopped():
    session = Needle([], model=FakeModel([anyio.sleep_forever])).session()
    async with session.stream("first"), session.stream("second") as second:
        second.stop()
        assert [event.response["stop_reason"] async for event in second] == ["cancelled"]
    assert [message["text"] for message in await session.history()] in ([], ["first"])


async def test_errors_from_the_run_and_the_block_are_raised_unwrapped():
    agent = Needle([add], model=FakeModel([Call("add", {"a": 1, "b": 2})], [OSError("gone")]))
    with pytest.raises(ModelError, match="gone") as raised:
        await collect_events(agent.stream("go"))
    assert raised.value.response["results"] == [3]
    with pytest.raises(KeyError):
        async with agent.stream("go"):
            raise KeyError
