"""The agent loop and its response, on scripted models."""

import asyncio
import subprocess
import sys
from datetime import UTC, datetime
from typing import Annotated, Literal

import anyio
import pytest
import sniffio
from pydantic import Field

from needle import Needle, Tool, tool
from needle.errors import ModelError, UsageError
from needle.messages import Call, GenerationResult, Results, Text
from needle.testing import ScriptedModel
from tests.helpers import FakeModel, add, gather, get_statuses, make_call, make_scripted_agent


def thermostat(degrees: Annotated[int, Field(ge=10, le=30)], room: Literal["hall", "den"] = "den"):
    return degrees


def make_recording_tool(**options):
    """Return a tool named "write" by default, and the list of its calls' `what` arguments."""
    executed = []

    async def write(what: str = "x", times: int = 1):
        executed.append(what)
        return what

    return Tool(fn=write, **options), executed


async def test_async_test_runs_on_the_backend_in_its_id(request):
    assert f"[{sniffio.current_async_library()}]" in request.node.name


async def test_run_returns_every_response_field():
    response = await make_scripted_agent([add], [make_call("add", a=7, b=5)]).run(query="7 plus 5?")
    (record,) = response.pop("calls")
    assert record.keys() == {"id", "name", "arguments", "confidence", "status", "seconds"}
    assert (record["name"], record["arguments"]) == ("add", {"a": 7, "b": 5})
    assert record["status"] == "ok"
    assert set(response.pop("usage").values()) == {0}
    assert response == {
        "type": "final",
        "text": "done",
        "reasoning": "",
        "function_calls": [],
        "withheld_calls": [],
        "results": [12],
        "confidence": None,
        "stop_reason": "done",
    }


async def test_complete_returns_calls_without_executing_them():
    write, executed = make_recording_tool(read_only=True)
    response = await make_scripted_agent([], [make_call("write", what="a")]).complete(
        "go", tools=[write]
    )
    assert (response["type"], response["stop_reason"], executed) == ("call", "done", [])
    assert response["function_calls"][0]["arguments"] == {"what": "a"}
    assert "results" not in response


async def test_complete_returns_a_text_answer():
    response = await make_scripted_agent([add]).complete("go")
    assert (response["type"], response["completion"], response["text"]) == ("text", "done", "done")


async def test_complete_withholds_invalid_calls():
    turn = [
        make_call("add", a="x", b=1),
        make_call("thermostat", degrees=40),
        make_call("add", a=1, b=1),
    ]
    response = await make_scripted_agent([add, thermostat], turn).complete("go")
    assert [c["arguments"] for c in response["function_calls"]] == [{"a": 1, "b": 1}]
    assert len(response["withheld_calls"]) == 2


async def test_results_are_in_call_order_and_sent_as_one_message():
    finished = [anyio.Event() for _ in range(4)]
    finished[3].set()

    async def after_next(n: int):
        await finished[n + 1].wait()
        finished[n].set()
        return n

    model = FakeModel([Call("after_next", {"n": n}) for n in range(3)])
    assert (await Needle([after_next], model=model).run("go"))["results"] == [0, 1, 2]
    results = model.requests[1].history[-1]
    assert isinstance(results, Results)
    assert [outcome.text for outcome in results.outcomes] == ["0", "1", "2"]


@pytest.mark.parametrize("max_steps", [0, 1, 3])
async def test_calls_beyond_max_steps_are_returned_as_pending(max_steps):
    write, executed = make_recording_tool(read_only=True)
    response = await make_scripted_agent([write], *[[make_call("write")]] * 5).run(
        "go", max_steps=max_steps
    )
    assert (response["type"], response["stop_reason"]) == ("call", "max_steps")
    assert (len(executed), len(response["function_calls"])) == (max_steps, 1)


async def test_invalid_calls_produce_error_results():
    schema = {"name": "plan", "parameters": {"type": "object"}}
    turn = [
        make_call("missing"),
        make_call("add", a="x", b=1),
        make_call("add", a=1),
        make_call("add", a=1, b=1, c=1),
    ]
    response = await make_scripted_agent(
        [add, schema], [*turn, make_call("plan"), make_call("add", a=1, b=1)]
    ).run("go")
    expected_errors = [
        "Unknown tool 'missing'",
        "valid integer",
        "b: Field required",
        "c: Extra",
        "no function",
    ]
    for expected_error, result in zip(expected_errors, response["results"], strict=False):
        assert expected_error in result["error"]
    assert get_statuses(response) == ["error"] * 5 + ["ok"]


@pytest.mark.parametrize(
    "arguments", [{"degrees": 40}, {"degrees": 100}, {"degrees": 20, "room": "laundry"}]
)
async def test_out_of_range_value_is_withheld_and_reported_to_the_model(arguments):
    sequential_tool, executed = make_recording_tool(sequential=True)
    model = FakeModel(
        [Call("thermostat", arguments), Call("add", {"a": 1, "b": 1}), Call("write", {})]
    )
    response = await Needle([thermostat, add, sequential_tool], model=model).run("go")
    assert (response["results"], executed) == ([2], [])
    assert [c["name"] for c in response["withheld_calls"]] == ["thermostat", "write"]
    assert response["withheld_calls"][0]["arguments"] == arguments
    outcome = model.requests[1].history[-1].outcomes[0]
    assert str([*arguments.values()][-1]) in outcome.text


async def test_repeated_call_in_consecutive_steps_is_not_executed():
    write, executed = make_recording_tool()
    turns = [
        [make_call("write")],
        [make_call("write", times=1)],
        [make_call("write")],
        [make_call("write", what="y")],
    ]
    response = await make_scripted_agent([write], *turns).run("go")
    assert (get_statuses(response), executed) == (["ok", "repeated", "repeated", "ok"], ["x", "y"])
    assert "repeats" in response["results"][1]["error"]


@pytest.mark.parametrize("option", ["read_only", "repeatable"])
async def test_read_only_and_repeatable_calls_may_repeat(option):
    write, executed = make_recording_tool(**{option: True})
    await make_scripted_agent([write], [make_call("write")], [make_call("write")]).run("go")
    assert executed == ["x", "x"]


async def test_call_may_repeat_after_an_error_but_not_after_a_timeout():
    def fail():
        raise OSError

    hang = Tool("hang", anyio.sleep_forever, timeout=0.01)
    turn = [make_call("fail"), make_call("hang")]
    response = await make_scripted_agent([fail, hang], turn, turn).run("go")
    assert get_statuses(response) == ["error", "timeout", "error", "repeated"]


async def test_only_leading_read_only_calls_start_during_generation():
    read, reads = make_recording_tool(name="read", read_only=True)
    write, writes = make_recording_tool()

    async def record_started_calls():
        await anyio.wait_all_tasks_blocked()
        started.extend(reads + writes)

    started, calls = (
        [],
        [Call("read", {"what": "a"}), Call("write", {}), Call("read", {"what": "b"})],
    )
    response = await Needle([read, write], model=FakeModel([*calls, record_started_calls])).run(
        "go"
    )
    assert (started, response["results"]) == (["a"], ["a", "x", "b"])


async def test_truncated_turn_executes_no_call_with_side_effects():
    (read, _), (write, writes) = (
        make_recording_tool(name="read", read_only=True),
        make_recording_tool(),
    )
    model = FakeModel([Call("read", {}), Call("write", {}), GenerationResult("length")])
    response = await Needle([read, write], model=model).run("go")
    assert (response["stop_reason"], response["results"], writes) == ("length", ["x"], [])
    assert [c["name"] for c in response["withheld_calls"]] == ["write"]


async def test_sequential_call_does_not_overlap_other_calls():
    log = []

    async def work(n: int):
        log.append(n)
        await anyio.sleep(0.001)
        log.append(n)

    names = ["work", "work", "exclusive", "work"]
    turn = [make_call(name, n=n) for n, name in enumerate(names)]
    await make_scripted_agent([work, Tool("exclusive", work, sequential=True)], turn).run("go")
    assert (set(log[:2]), set(log[2:4]), log[4:]) == ({0, 1}, {0, 1}, [2, 2, 3, 3])


@pytest.mark.parametrize("error", [ModelError("broke"), OSError("broke")])
async def test_model_error_is_raised_unwrapped_with_a_partial_response(error):
    slow = Tool("slow", anyio.sleep_forever, read_only=True)
    first_call = Call("add", {"a": 1, "b": 2})
    second_call = Call("add", {"a": 5, "b": 5})
    model = FakeModel(
        [first_call], [Call("slow", {}), second_call, anyio.wait_all_tasks_blocked, error]
    )
    with pytest.raises(ModelError, match="broke") as raised:
        await Needle([tool(add), slow], model=model).run("go")
    assert raised.value.response["results"][0] == 3
    assert get_statuses(raised.value.response) == ["ok", "interrupted", "not_run"]


async def test_cancellation_keeps_finished_results_and_marks_others_interrupted():
    async def fast():
        return "kept"

    tools = [fast, Tool("slow", anyio.sleep_forever)]
    session = make_scripted_agent(
        tools, [make_call("slow"), make_call("fast"), make_call("slow")]
    ).session()
    initial_task_count = len(anyio.get_running_tasks())
    async with anyio.create_task_group() as group:
        group.start_soon(session.run, "go")
        await anyio.wait_all_tasks_blocked()
        group.cancel_scope.cancel()
    assert len(anyio.get_running_tasks()) == initial_task_count
    response = await session.resume()
    assert get_statuses(response) == ["interrupted", "ok", "interrupted"]
    assert (response["results"][1], response["text"]) == ("kept", "done")
    assert "not known" in response["results"][0]["error"]


def test_native_asyncio_cancellation_propagates():
    agent = make_scripted_agent([Tool("slow", anyio.sleep_forever)], [make_call("slow")])

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(agent.run("go"), 0.01)
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())


async def test_concurrent_runs_and_agents_are_isolated():
    model = FakeModel()
    agents = [Needle([Tool(f"t{n}", add)], model=model, system=str(n)) for n in range(2)]
    await gather(lambda n: agents[n % 2].run(str(n)), range(50))
    assert len(model.requests) == 50
    for request in model.requests:
        (query,), (spec,) = request.history, request.tools
        assert (request.system, spec.name) == (str(int(query.text) % 2), f"t{request.system}")


async def test_each_query_is_timestamped_by_the_clock():
    model, times = FakeModel(), [datetime(2030, 1, day, tzinfo=UTC) for day in (1, 8)]
    agent = Needle([], model=model, clock=iter(times).__next__)
    await agent.run("a")
    await agent.run("b")
    await Needle([], model=model, clock=None).run("c")
    assert [request.history[0].time for request in model.requests] == [*times, None]


async def test_extra_model_fields_are_added_to_the_response():
    model = FakeModel([Text("hi"), GenerationResult(extra={"finish": "eos", "text": "no"})])
    response = await Needle([], model=model).run("go")
    assert (response["finish"], response["text"]) == ("eos", "hi")


async def test_id_argument_must_be_grounded_in_the_conversation():
    def find(dish: str):
        return {"recipe_id": "r-48"}

    def order(recipe_id: str):
        return recipe_id

    def make_order_call(recipe_id):
        return Call("order", {"recipe_id": recipe_id}, 0.9)

    first_turn = [
        Call("find", {"dish": "soup"}, 0.9),
        make_order_call("soup"),
        make_order_call("12"),
        make_order_call("u7"),
    ]
    model = FakeModel(
        first_turn,
        [make_order_call("12"), make_order_call("r-4"), make_order_call("r-48")],
        needs_grounding=True,
    )
    response = await Needle([find, order], model=model).run("Order soup, and u7.")
    assert response["results"][1:] == ["u7", "r-48"]
    withheld = [c["arguments"]["recipe_id"] for c in response["withheld_calls"]]
    assert withheld == ["soup", "12", "12", "r-4"]
    # A scripted model does not have `needs_grounding`.
    agent = make_scripted_agent([order], [make_call("order", recipe_id="9")])
    assert (await agent.run("go"))["results"] == ["9"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("max_steps", -1), ("max_steps", 1.5), ("max_new_tokens", 0), ("query", " ")],
        *[("query", None), ("temperature", -1), ("top_p", 2), ("top_k", -1), ("seed", "x")],
    ],
)
async def test_usage_error_names_the_invalid_argument(name, value):
    with pytest.raises(UsageError, match=name):
        await make_scripted_agent([]).run(**{"query": "go", name: value})


async def test_exhausted_script_raises_model_error():
    with pytest.raises(ModelError, match="turn 2, but the script has 1"):
        await Needle([add], model=ScriptedModel([[make_call("add", a=1, b=1)]])).run("go")


def test_creating_an_agent_imports_no_ml_library_and_starts_no_thread():
    code = (
        "import sys, threading, needle; needle.Needle();"
        "print({'mlx', 'transformers', 'numpy'} & set(sys.modules), threading.active_count())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set() 1\n"


async def test_rejected_value_is_not_replaced_by_an_ungrounded_one():
    invalid_arguments = [
        {"degrees": 40},
        {"degrees": 30},
        {"degrees": 20, "room": "Hall"},
        {"degrees": 20},
    ]
    model = FakeModel(
        *(
            [Call("thermostat", a, 0.9)]
            for a in [*invalid_arguments, {"degrees": 20, "room": "hall"}]
        ),
        needs_grounding=True,
    )
    response = await Needle([thermostat], model=model).run("Heat it to 40, or else to 20.")
    assert [call["arguments"] for call in response["withheld_calls"]] == invalid_arguments
    assert response["results"] == [20]


async def test_one_value_is_not_accepted_as_two_kinds_of_id():
    def get_owner(ticket_id: str):
        return "U-2"

    def email(user_id: str):
        return user_id

    turn = [Call("get_owner", {"ticket_id": "T-4"}, 0.9), Call("email", {"user_id": "T-4"}, 0.9)]
    model = FakeModel(turn, [Call("email", {"user_id": "U-2"}, 0.9)], needs_grounding=True)
    response = await Needle([get_owner, email], model=model).run("Mail the owner of T-4.")
    assert response["results"] == ["U-2", "U-2"]
