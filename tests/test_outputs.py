"""`output=` and `extract`: the loop on scripted models, and the grammar on a tiny model."""

import json
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, Field, field_validator

from needle import Needle, Tool
from needle.agent.policy.probes import FIELD
from needle.errors import OutputError, UsageError
from needle.messages import GenerationResult, Text, TurnLogprobs
from needle.testing import ScriptedModel
from tests import tiny
from tests.helpers import FakeModel, ProbedModel, add, collect_events, make_call


class Person(BaseModel):
    name: str
    age: int = Field(le=120)
    city: str | None = None

    @field_validator("name")
    @classmethod
    def require_capital(cls, name):
        if not name.istitle():
            raise ValueError("must be capitalised")
        return name


ANA_JSON = '{"name": "Ana", "age": 31}'


def make_agent(*turns, tools=(), **options):
    return Needle(tools, model=ScriptedModel(turns), **options)


async def test_run_returns_typed_output_after_its_calls():
    agent = make_agent([make_call("add", a=30, b=1)], "She is 31.", ANA_JSON, tools=[add])
    response = await agent.run("How old?", output=Person)
    assert (response["output"], response["results"]) == (Person(name="Ana", age=31), [31])
    events = await collect_events(agent.stream("How old?", output=Person))
    assert events[-1].response["output"].age == 31
    assert "output" not in await agent.run("How old?")


@dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    ("output_type", "text", "expected"),
    [
        (list[Point], '[{"x": 1}]', [Point(1)]),
        (bool, "false", False),
        ({"properties": {"x": {"type": "integer"}}}, '{"x": 1}', {"x": 1}),
    ],
)
async def test_output_accepts_dataclasses_primitives_and_json_schemas(output_type, text, expected):
    assert (await make_agent("?", text).run("go", output=output_type))["output"] == expected


async def test_validation_error_is_retried_twice():
    invalid = ANA_JSON.lower()
    assert (await make_agent(invalid, invalid, ANA_JSON).extract("ana is 31", Person)).name == "Ana"
    with pytest.raises(OutputError, match="must be capitalised") as raised:
        await make_agent(invalid, invalid, invalid, ANA_JSON).run("go", output=Person)
    assert raised.value.response["text"] == invalid


async def test_grounded_number_is_not_replaced_by_a_valid_one():
    out_of_range = '{"name": "Ana", "age": 200}'
    with pytest.raises(OutputError, match="does not allow"):
        await make_agent(out_of_range, out_of_range.replace("200", "120")).extract(
            "Ana is 200.", Person
        )
    assert (
        await make_agent(out_of_range, ANA_JSON).extract("Ana, 31, has 200 books.", Person)
    ).age == 31


async def test_output_is_none_after_a_refused_call():
    pay = Tool("pay", lambda: None, approval=True)
    agent = make_agent([make_call("pay")], "You refused.", tools=[pay], approve=lambda call: False)
    response = await agent.run("Pay.", output=Person)
    assert (response["output"], response["text"]) == (None, "You refused.")


async def test_output_type_persists_across_an_approval(store):
    pay = Tool("pay", lambda: None, approval=True)
    agent = make_agent([make_call("pay")], "Paid.", ANA_JSON, tools=[pay], store=store)
    paused = await agent.run("Pay.", output=Person)
    assert paused["output"] is None
    session = agent.session(paused["session_id"])
    assert (await session.resume({paused["function_calls"][0]["id"]: True}))["output"].age == 31


async def test_extract_returns_none_without_data_and_rejects_invalid_arguments():
    assert await make_agent().extract(" ", Person) is None
    assert await make_agent("null").extract("It rains.", Person) is None
    assert await make_agent('{"name": "Bo", "age": null}').extract("Bo left.", Person) is None
    with pytest.raises(UsageError, match="must be a string"):
        await make_agent().extract(b"Ana", Person)
    with pytest.raises(UsageError, match="Cannot build a schema"):
        await make_agent().extract("Ana", object())


@pytest.mark.parametrize(
    ("field_name", "expected"), [("age", None), ("city", Person(name="Ana", age=31))]
)
async def test_extract_omits_an_ungrounded_field(field_name, expected):
    token_texts = ['{"name": "', "Ana", '", "age": ', "31", ', "city": "', "Rome", '"}']
    invented = {"age": "31", "city": "Rome"}[field_name]
    tokens = [(token_text, -2.0 if token_text == invented else 0.0) for token_text in token_texts]
    result = GenerationResult(logprobs=TurnLogprobs(-0.1, tokens))
    model = FakeModel([Text("".join(token_texts)), result])
    assert await Needle([], model=model).extract("Ana", Person) == expected


class Flags(BaseModel):
    on: bool
    more: Flags | None = None
    size: Literal["s"] | None = None


@pytest.mark.parametrize("template", [tiny.QWEN, tiny.CHATML])
async def test_grammar_enforces_the_schema_against_the_logits(tmp_path, template):
    async with Needle([], model=tiny.build_model(tmp_path, template=template)) as agent:
        await agent.load()
        with tiny.force_output(agent, 'X"XX"X true}'):
            response = await agent.run("go", output=Flags, max_new_tokens=7)
    assert response["text"].lstrip().startswith('{"on":')


async def test_output_may_follow_thinking_and_the_grammar_ignores_numeric_bounds(qwen):
    async with Needle([], model=qwen) as agent:
        await agent.load()
        with tiny.force_output(agent, f"<think>Hm.</think>\n\n{ANA_JSON}"):
            response = await agent.run("go", output=Person)
        assert (response["reasoning"], response["output"].age) == ("Hm.", 31)
        with (
            tiny.force_output(agent, *[ANA_JSON.replace("31", "1200")] * 3),
            pytest.raises(OutputError, match="got 1200"),
        ):
            await agent.run("go", output=Person)


class Payment(BaseModel):
    amount: Decimal = Field(gt=0, le=1000)
    currency: Literal["EUR", "USD"] = "EUR"
    count: int | None = None


@pytest.mark.parametrize(
    ("query", "rejected", "retry"),
    [
        ("Pay 2000000", {"amount": 2000000}, {"amount": 1000}),
        ("Pay 2,500", {"amount": 2500}, {"amount": 1000}),
        ("Pay 2.500,50 €", {"amount": "2500.50"}, {"amount": "250.05"}),
        ("Pay 2.5k", {"amount": 2500}, {"amount": 999}),
        ("Pay two million", {"amount": 2000000}, {"amount": 1000}),
        ("Pay 2500, though my limit is 1000", {"amount": 2500}, {"amount": 1000}),
        ("Pay -50", {"amount": -50}, {"amount": 50}),
        ("Pay 20 CHF", {"amount": 20, "currency": "CHF"}, {"amount": 20, "currency": "EUR"}),
        ("Pay 20 CHF", {"amount": 20, "currency": "CHF"}, {"amount": 20}),
        ("Pay 20 for 2.5", {"amount": 20, "count": 2.5}, {"amount": 20, "count": 3}),
    ],
)
async def test_retry_may_not_substitute_a_grounded_value(query, rejected, retry):
    with pytest.raises(OutputError, match="does not allow"):
        await make_agent(json.dumps(rejected), json.dumps(retry)).run(query, output=Payment)


async def test_retry_may_change_only_the_spelling_of_a_value():
    agent = make_agent('{"amount": 20, "currency": "usd"}', '{"amount": 20, "currency": "USD"}')
    assert (await agent.run("Pay 20 usd", output=Payment))["output"].currency == "USD"


@pytest.mark.parametrize(
    ("text", "generated", "expected"),
    [
        ("Invoice A-77 is from Halden.", ("A-77", "Halden"), ("Halden", "A-77")),
        ("Bill A-77, Halden, paid.", ("Bill", "A-77"), ("Halden", "A-77")),
        ("Invoice A-77 is due.", ("Invoice", "A-77"), None),
        ("Halden sent A-77.", ("Halden", "A-77"), ("Halden", "A-77")),
    ],
)
async def test_extract_corrects_a_value_from_the_wrong_part_of_the_text(text, generated, expected):
    class Invoice(BaseModel):
        vendor: str
        number: str

    class ExtractingModel(ProbedModel):
        async def generate(self, request, send):
            pieces = '{"vendor": "', generated[0], '", "number": "', generated[1], '"}'
            await send(Text("".join(pieces)))
            return GenerationResult(logprobs=TurnLogprobs(-0.5, [(each, -0.5) for each in pieces]))

    scores = {(FIELD, "vendor"): {"Halden": 0.8, "unknown": 0.1}, (FIELD, "number"): {"A-77": 0.9}}
    invoice = await Needle([], model=ExtractingModel(scores=scores)).extract(text, Invoice)
    assert (invoice and (invoice.vendor, invoice.number)) == expected
