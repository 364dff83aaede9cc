"""The policy as a table of inputs and decisions. There is no model and no event loop here."""

from copy import replace
from dataclasses import dataclass

import pytest

from needle.agent.policy.decide import decide_call, decide_start
from needle.agent.policy.grounding import GroundingIndex
from needle.agent.policy.inputs import ConversationView, TurnView, Validation
from needle.agent.policy.outbound import OutboundIndex
from needle.agent.policy.outputs import Attempt, decide_output
from needle.agent.policy.reasons import Cause, Reason
from needle.agent.policy.repeats import RepeatIndex
from needle.messages import (
    Call,
    GenerationRequest,
    LowConfidenceCause,
    Outcome,
    Query,
    Results,
    ToolSpec,
    Turn,
)

QUERY = "Pay invoice A-7, and see https://example.com/a"
SCHEMA = {"type": "object", "properties": {"speed": {"enum": ["next day"]}}}


@dataclass(frozen=True)
class FakeTool:
    spec: ToolSpec
    fn: object = print
    sequential: bool = False
    read_only: bool = False
    url_parameter: str | None = None
    search_parameter: str | None = None


TOOLS = {
    name: FakeTool(ToolSpec(name, "", SCHEMA), **traits)
    for name, traits in {
        "pay": {},
        "confirm": {"sequential": True},
        "schema_only": {"fn": None},
        "leave": {},
        "fetch": {"url_parameter": "url"},
        "search": {"search_parameter": "query"},
    }.items()
}
VALID = Validation({})
INVALID = Validation(error="amount: missing")
TOO_HIGH = Validation(error="amount: too high", out_of_bounds=["amount"])
NEEDS_APPROVAL = Validation({}, needs_approval=True)
OPTIONAL, REQUIRED = LowConfidenceCause("speed"), LowConfidenceCause("amount", required=True)
OTHER_URL = {"url": "https://example.com/b"}


def make_call(name="pay", arguments=None, confidence=0.9, cause=None, **fields):
    fields = {"needs_grounding": True, "low_confidence_cause": cause} | fields
    return Call(name, arguments or {}, confidence, **fields)


def make_withheld(call, **fields):
    return Outcome(call, "withheld", None, "", **fields)


def make_repeats(call, age):
    repeats = RepeatIndex()
    repeats.add(call, None, age)
    return repeats


def decide(call, validation=VALID, *, outcomes=(), turn=None, **fields):
    history = (Query(QUERY), *([Turn(), Results(tuple(outcomes))] if outcomes else []))
    defaults = {
        "handoff_names": {"leave"},
        "min_confidence": 0.4,
        "withheld_validations": {outcome.call.id: TOO_HIGH for outcome in outcomes},
        "outbound": OutboundIndex([("system", "The PIN is zebra77."), ("user", QUERY)]),
    }
    request = GenerationRequest(None, tuple(tool.spec for tool in TOOLS.values()), history)
    conversation = ConversationView(request, TOOLS, **defaults | fields)
    return decide_call(call, validation, None, conversation, TurnView(**turn or {}))


# Each row is the arguments of `decide`, and the expected action, cause and `needs_user`.
CASES = {
    "valid call": ((make_call(),), {}, ("run", None, False)),
    "refusal": ((make_call(), INVALID), {"turn": {"refusal": "No."}}, ("fail", "REFUSED", False)),
    "parse error": ((make_call("x", parse_error="Bad."),), {}, ("withhold", "PARSE_ERROR", False)),
    "unknown tool": ((make_call("x"),), {}, ("fail", "UNKNOWN_TOOL", False)),
    "unknown tool, returned to the caller": (
        (make_call("x"),),
        {"runs_tools": False},
        ("withhold", "UNKNOWN_TOOL", False),
    ),
    "grounded ID": ((make_call("pay", {"invoice_id": "a_7"}),), {}, ("run", None, False)),
    "ungrounded ID, before validation": (
        (make_call("pay", {"invoice_id": "A-8"}), INVALID),
        {},
        ("withhold", "UNGROUNDED_ID", False),
    ),
    "ungrounded ID, a second time": (
        (make_call("pay", {"invoice_id": "A-8"}),),
        {"outcomes": [make_withheld(make_call("pay", {"invoice_id": "A-8"}))]},
        ("withhold", "UNGROUNDED_ID", True),
    ),
    "ungrounded ID, without a confidence": (
        (make_call("pay", {"invoice_id": "A-8"}, confidence=None),),
        {},
        ("withhold", "UNGROUNDED_ID", False),
    ),
    "ungrounded ID, from a model that is exempt": (
        (make_call("pay", {"invoice_id": "A-8"}, needs_grounding=False),),
        {},
        ("run", None, False),
    ),
    "URL before its search": (
        (make_call("fetch", OTHER_URL),),
        {"turn": {"earlier_calls": [make_call("search")]}, "approver": "attended"},
        ("withhold", "UNGROUNDED_URL", False),
    ),
    "substituted value": (
        (make_call("pay", {"amount": 100}),),
        {"outcomes": [make_withheld(make_call("pay", {"amount": 900}))]},
        ("withhold", "SUBSTITUTED_VALUE", True),
    ),
    "out of bounds": (
        (make_call("pay", {"amount": 900}), TOO_HIGH),
        {},
        ("withhold", "OUT_OF_BOUNDS", True),
    ),
    "respelled option": (
        (make_call("pay", {"speed": "Next-Day"}), replace(TOO_HIGH, out_of_bounds=["speed"])),
        {},
        ("withhold", "OUT_OF_BOUNDS", False),
    ),
    "validator crash": (
        (make_call(confidence=0.1), Validation(error="KeyError", has_crashed=True)),
        {},
        ("fail", "VALIDATOR_CRASHED", False),
    ),
    "confidence at the threshold": ((make_call(confidence=0.4),), {}, ("run", None, False)),
    "low confidence, before approval": (
        (make_call(confidence=0.1), NEEDS_APPROVAL),
        {},
        ("withhold", "UNINTENDED_CALL", True),
    ),
    "nearly enough confidence": (
        (make_call(confidence=0.3),),
        {},
        ("withhold", "DOUBTFUL_CALL", True),
    ),
    "low confidence, accepted before a pause": (
        (make_call(confidence=0.1),),
        {"turn": {"is_restored": True}},
        ("run", None, False),
    ),
    "low confidence in a required value": (
        (make_call(confidence=0.1, cause=REQUIRED), INVALID),
        {},
        ("withhold", "UNGROUNDED_REQUIRED_VALUE", True),
    ),
    "low confidence in an optional value": (
        (make_call(confidence=0.1, cause=OPTIONAL),),
        {},
        ("withhold", "UNGROUNDED_OPTIONAL_VALUE", False),
    ),
    "low confidence in an optional value of an invalid call": (
        (make_call(confidence=0.1, cause=OPTIONAL), INVALID),
        {},
        ("fail", "INVALID_ARGUMENTS", False),
    ),
    "confident repeat of a low-confidence call": (
        (make_call(confidence=0.99),),
        {"outcomes": [make_withheld(make_call(confidence=0.1), is_low_confidence=True)]},
        ("withhold", "UNINTENDED_CALL", True),
    ),
    "invalid arguments": ((make_call(), INVALID), {}, ("fail", "INVALID_ARGUMENTS", False)),
    "sequential call after a refusal": (
        (make_call("confirm"),),
        {"turn": {"broken_status": "refused"}},
        ("withhold", "BROKEN_SEQUENCE", False),
    ),
    "parallel call after a refusal": (
        (make_call(),),
        {"turn": {"broken_status": "refused"}},
        ("run", None, False),
    ),
    "second hand-off": (
        (make_call("leave"),),
        {"turn": {"has_handoff": True}},
        ("withhold", "SECOND_HANDOFF", False),
    ),
    "no function": ((make_call("schema_only"),), {}, ("fail", "NO_FUNCTION", False)),
    "no function, returned to the caller": (
        (make_call("schema_only"),),
        {"runs_tools": False},
        ("run", None, False),
    ),
    "supplied URL": (
        (make_call("fetch", {"url": "https://example.com/a"}),),
        {},
        ("run", None, False),
    ),
    "composed URL": ((make_call("fetch", OTHER_URL),), {}, ("withhold", "UNTRUSTED_URL", False)),
    "composed URL, with an approver": (
        (make_call("fetch", OTHER_URL),),
        {"approver": "attended"},
        ("ask", "UNTRUSTED_URL", False),
    ),
    "composed URL, with an approval rule": (
        (make_call("fetch", OTHER_URL), NEEDS_APPROVAL),
        {},
        ("ask", "APPROVAL_REQUIRED", False),
    ),
    "composed URL, with nobody at the terminal": (
        (make_call("fetch", OTHER_URL), NEEDS_APPROVAL),
        {"approver": "unattended"},
        ("withhold", "UNTRUSTED_URL", False),
    ),
    "private search": (
        (make_call("search", {"query": "zebra77"}),),
        {"turn": {"has_accepted_calls": True}},
        ("withhold", "PRIVATE_QUERY", True),
    ),
    "repeat, before approval": (
        (make_call(), NEEDS_APPROVAL),
        {"repeats": make_repeats(make_call(), age=0)},
        ("fail", "REPEATED_CALL", False),
    ),
    "approval rule": ((make_call(), NEEDS_APPROVAL), {}, ("ask", "APPROVAL_REQUIRED", False)),
}


@pytest.mark.parametrize(("arguments", "context", "expected"), CASES.values(), ids=CASES)
def test_decide_call(arguments, context, expected):
    decision = decide(*arguments, **context)
    cause = decision.reason and decision.reason.cause.name
    assert (decision.action, cause, decision.needs_user) == expected


@pytest.mark.parametrize(
    ("state", "action", "status"),
    [
        ({}, "run", None),
        ({"turn_status": "stopped", "must_pause": True}, "fail", "not_run"),
        ({"turn_status": "truncated"}, "withhold", "withheld"),
        ({"broken_status": "unknown", "must_pause": True}, "withhold", "withheld"),
        ({"must_pause": True, "is_within_budget": False}, "ask", None),
        ({"is_within_budget": False}, "fail", "not_run"),
    ],
)
def test_decide_start(state, action, status):
    decision = decide_start(make_call(), **state)
    actual_status = decision.to_outcome().status if decision.is_rejection else None
    assert (decision.action, actual_status) == (action, status)


def make_attempt(amount):
    is_valid = 0 <= amount <= 1000
    validation = VALID if is_valid else replace(TOO_HIGH, error_paths=[("amount",)])
    return Attempt(f'{{"amount": {amount}}}', validation)


@pytest.mark.parametrize(
    ("query", "amounts", "retry_count", "needs_user", "expected"),
    [
        ("Pay 20", [20], 0, False, ("accept", None)),
        ("Pay 20", [20], 0, True, ("withhold", "QUESTION_TO_USER")),
        ("Pay 2,500", [2500], 0, False, ("retry", "SCHEMA_REQUIRED")),
        ("Pay 2,500", [2500], 2, False, ("retry", "INVALID_OUTPUT")),
        ("Pay 2,500", [2500], 3, False, ("fail", "RETRIES_EXHAUSTED")),
        ("Pay two million", [2000000, 1000], 2, False, ("fail", "SUBSTITUTED_OUTPUT")),
        ("Pay 2.5k", [2500, 900], 2, False, ("fail", "SUBSTITUTED_OUTPUT")),
        ("Pay 25", [2500, 25], 2, False, ("accept", None)),
        ("Pay -5", [-5, 5], 2, False, ("fail", "SUBSTITUTED_OUTPUT")),
        ("Pay 5", [-5, 5], 2, False, ("accept", None)),
    ],
)
def test_decide_output(query, amounts, retry_count, needs_user, expected):
    decision = decide_output(
        [make_attempt(amount) for amount in amounts],
        {"properties": {"amount": {"minimum": 0, "maximum": 1000}}},
        GroundingIndex([query]),
        retry_count=retry_count,
        needs_user=needs_user,
    )
    assert (decision.action, decision.reason and decision.reason.cause.name) == expected


def test_a_call_that_is_proved_wrong_has_no_confidence():
    confidences = [decide(make_call(), each).call.confidence for each in (VALID, INVALID, TOO_HIGH)]
    assert confidences == [0.9, 0, 0]


@pytest.mark.parametrize("cause", Cause)
def test_a_reason_has_a_wording_for_people_and_keeps_its_fields_as_text(cause):
    reason = Reason(cause, "{tool}", "{argument}", "{0}")
    for_people = reason.format_for_people()
    assert for_people not in ("", reason.format_for_model())
    assert "the user" not in for_people or cause is Cause.QUESTION_TO_USER
    assert ("{0}" in for_people) == ("{detail}" in cause.value.for_people)
