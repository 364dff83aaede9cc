"""How a run's settings combine with those of its agents."""

import gc
import weakref

import pytest

from needle import Needle, Tool, handoff
from needle.messages import Call, Text
from tests.helpers import FakeModel, add, get_statuses, make_call, make_scripted_agent


@pytest.mark.parametrize("is_child", [False, True])
async def test_a_handoff_target_without_an_approver_uses_that_of_the_first_agent(is_child):
    approved = []

    async def approve(call):
        approved.append(call["name"])
        return True

    model = FakeModel([Call("leave", {})], [Call("pay", {})], [Text("Paid.")])
    target = Needle([Tool("pay", lambda: "paid", approval=True)], model=model)
    agent = Needle([handoff(target, "leave", "Leaves.")], model=model, approve=approve)
    if is_child:
        agent = make_scripted_agent([agent.as_tool("ask", "Asks.")], [make_call("ask", query="a")])
    response = await agent.run("Pay.")
    assert (response["stop_reason"], approved) == ("done", ["pay"])


async def test_a_finished_session_does_not_keep_deps_alive():
    class Deps: ...

    session = make_scripted_agent([add], [make_call("add", a=1, b=2)]).session()
    reference = weakref.ref(deps := Deps())
    assert get_statuses(await session.run("go", deps=deps)) == ["ok"]
    del deps
    gc.collect()
    assert reference() is None
