"""Confidence: how evidence is collected, what it adds up to, and what is then withheld."""

import math

import pytest

from needle import MLXModel, Needle, Tool
from needle.agent.policy.confidence import Evidence, compute_confidence
from needle.agent.policy.inputs import ConversationView
from needle.errors import ContextLengthError, UsageError
from needle.events import WithheldEvent
from needle.messages import (
    Call,
    CallLogprobs,
    GenerationRequest,
    LowConfidenceCause,
    Outcome,
    Query,
    Results,
    Text,
    Turn,
)
from tests import tiny
from tests.helpers import (
    FakeModel,
    ProbedModel,
    add,
    collect_events,
    gather,
    get_statuses,
    make_generated_call,
    wait_until,
)
from tests.test_inference import assert_idle


def book(place: str, guests: int, note: str = "", hours: int = 2, seat: str | None = None):
    """Book a table. It is kept for a while."""


BOOK = Tool(fn=book).spec


def score_call(
    history, probability, value_scores=None, *, start_probability=0.98, match_score=1.0, **arguments
):
    """Return a call whose last value has `probability`. All other tokens are certain."""
    tokens = [('{"name": "book", "arguments": {', 0.0)]
    for key, value in arguments.items():
        tokens += [(f'"{key}": ', 0.0), (str(value), 0.0), (", ", 0.0)]
    tokens[-2] = tokens[-2][0], math.log(probability)
    history = (Query(history),) if isinstance(history, str) else history
    evidence = Evidence(
        CallLogprobs(math.log(start_probability), tokens),
        match_score=match_score,
        value_scores=value_scores or {},
    )
    conversation = ConversationView(
        GenerationRequest(None, (BOOK,), history), {"book": Tool(fn=book)}
    )
    return compute_confidence(Call("book", arguments), evidence, conversation)


def test_an_invented_value_has_low_confidence_and_a_grounded_or_derived_one_does_not():
    invented = score_call("Book Sakura", 0.7, place="Sakura", guests=2)
    assert invented.confidence < 0.2
    assert invented.low_confidence_cause == LowConfidenceCause("guests", required=True)
    results = Results((Outcome(Call("ask", {}), "ok", 2, "2"),))
    history = Query("Who comes?"), Turn(), results, Query("Sakura")
    for call in (
        score_call("Book Sakura for 2", 0.7, place="Sakura", guests=2),
        score_call("Book Sakura for a couple", 0.99, place="Sakura", guests=2),
        score_call(history, 0.7, place="Sakura", guests=2),
        score_call("Book Sakura", 0.7, place="Sakura", hours=2),
        score_call("Book Sakura", 1e-6, place="Sakura", note="We look forward to our evening"),
    ):
        assert call.confidence > 0.6


@pytest.mark.parametrize(
    "evidence", [{"start_probability": 0.5, "match_score": -0.8}, {"match_score": -2}]
)
def test_the_cause_of_an_unintended_call_is_not_its_optional_value(evidence):
    intended = score_call("Sakura", 0.3, place="Sakura", seat="bar")
    unintended = score_call("Sakura", 0.3, place="Sakura", seat="bar", **evidence)
    assert intended.low_confidence_cause == LowConfidenceCause("seat")
    assert unintended.low_confidence_cause == LowConfidenceCause()
    assert score_call("Sakura", 1, place="Sakura", **evidence).confidence < 0.2


def test_an_undeclared_argument_is_the_cause():
    call = score_call("Sakura", 1, place="Sakura", where="Sakura")
    assert call.low_confidence_cause == LowConfidenceCause("where")


def test_a_value_that_the_request_makes_likely_is_derived():
    def get_confidence(value_score):
        scores = {"guests": value_score}
        return score_call("Sakura, with my wife", 0.7, scores, place="Sakura", guests=2).confidence

    assert get_confidence(0.3) < 0.2 < 0.8 < get_confidence(3)


def test_a_number_that_may_have_been_misheard_is_doubtful():
    def get_confidence(*numbers):
        history = (Query("Book Sakura for 15 at 9", uncertain_numbers=numbers),)
        return score_call(history, 1, place="Sakura", guests=15).confidence

    assert 0.2 < get_confidence("15") < 0.4 < get_confidence("9")


async def test_a_call_runs_without_probes_that_exceed_the_context():
    async def raise_length_error(request):
        raise ContextLengthError

    model = ProbedModel([make_generated_call("add", a=7, b=5)], "12")
    model.score = raise_length_error
    assert (await Needle([add], model=model).run("7 + 5"))["results"] == [12]


async def test_a_call_that_is_not_valid_has_no_confidence(store):
    model = FakeModel([Call("add", {"a": 1}, 0.9), Call("sum", {}, 0.9)])
    session = Needle([add], model=model, store=store).session()
    assert [call["confidence"] for call in (await session.run("1"))["calls"]] == [0, 0]
    assert [call["confidence"] for call in (await session.history())[1]["calls"]] == [0, 0]


def make_booking(cause, confidence=0.1, **arguments):
    arguments = {"place": "Sakura", "guests": 2} | arguments
    return Call("book", arguments, confidence, low_confidence_cause=cause)


async def test_a_low_confidence_call_is_withheld_even_if_the_model_repeats_it():
    first = make_booking(LowConfidenceCause("guests", required=True))
    model = FakeModel([first], [make_booking(None, 0.99, guests=3)], [Text("How many?")])
    response = await Needle([book], model=model).run("Book Sakura")
    assert (response["results"], len(response["withheld_calls"])) == ([], 2)
    assert "guests is a guess" in model.requests[1].history[-1].outcomes[0].text
    completion = await Needle([book], model=FakeModel([first])).complete("Book Sakura")
    assert (completion["function_calls"], completion["withheld_calls"][0]["confidence"]) == (
        [],
        0.1,
    )


async def test_a_withheld_call_has_an_explanation_for_people_which_is_stored(tmp_path):
    model = FakeModel([make_booking(LowConfidenceCause("guests", required=True))])
    async with Needle([book], model=model, store=tmp_path / "s.db") as agent:
        events = await collect_events(agent.session("s").stream("Book Sakura"))
    (tmp_path / "s.db").copy(tmp_path / "copy.db")
    async with Needle([book], model=model, store=tmp_path / "copy.db") as agent:
        (withheld,) = (await agent.session("s").resume())["withheld_calls"]
    (event,) = (event for event in events if isinstance(event, WithheldEvent))
    expected = "book needs a value for guests, which you did not give."
    assert (event.explanation, withheld["explanation"]) == (expected, expected)


async def test_the_model_may_omit_an_invented_optional_value():
    first = make_booking(LowConfidenceCause("seat"), seat="bar")
    model = FakeModel([first], [make_booking(None, 0.9)])
    response = await Needle([book], model=model).run("Book Sakura for 2")
    assert get_statuses(response) == ["ok"]
    assert "without seat" in response["withheld_calls"][0]["reason"]


async def test_an_unintended_call_is_not_returned_to_the_model_for_correction():
    model = FakeModel([make_booking(LowConfidenceCause(), guests="x")], [make_booking(None, 0.99)])
    assert (await Needle([book], model=model).run("Cancel Sakura"))["calls"] == []


async def test_the_threshold_is_a_setting_and_does_not_undo_an_approval(tmp_path):
    def create_agent(min_confidence):
        tools, model = [Tool(fn=book, approval=True)], FakeModel([make_booking(None)])
        return Needle(tools, model=model, min_confidence=min_confidence, store=tmp_path / "s.db")

    (pending,) = (await create_agent(0).session("s").run("Book Sakura"))["function_calls"]
    response = await create_agent(0.9).session("s").resume({pending["id"]: True})
    assert get_statuses(response) == ["ok"]
    with pytest.raises(UsageError, match="from 0 to 1"):
        create_agent(40)


@pytest.mark.parametrize("settings", [{}, {"max_batch": 1, "prefix_cache": False}])
@pytest.mark.parametrize("kind", ["qwen3", "lfm2"])
@pytest.mark.one_loop
async def test_a_run_sends_each_probe_once(tmp_path, monkeypatch, kind, settings):
    turn = "\n".join(tiny.format_qwen_call("add", {"a": 7, "b": b}) for b in (5, 6)) + " Done."
    model, requests = MLXModel(tiny.build_model(tmp_path, kind=kind), **settings), []
    async with Needle([add], model=model) as agent:
        await agent.load()
        score = model.score
        monkeypatch.setattr(model, "score", lambda each: requests.append(each) or score(each))
        with tiny.force_output(agent, turn):
            model.supports_scoring = True
            responses = await gather(agent.complete, ["7 + 5 or 6", "Add 7 + 5 and 6"])
        for response in responses:
            calls = response["function_calls"] + response["withheld_calls"]
            assert [call["arguments"]["b"] for call in calls] == [5, 6]
            assert response["text"] == "Done."
            assert response["confidence"] == min(call["confidence"] for call in calls)
        prompts = [each.prompt for each in requests if "7 + 5" in each.prompt]
        assert len(prompts) == len(set(prompts)) > 0
        await wait_until(lambda: not tiny.get_engine(agent).is_busy)
        assert_idle(agent)
