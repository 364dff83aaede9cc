"""A tool receives exactly the generated value in its declared type, or it does not run."""

from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from typing import TypedDict

import pytest
from pydantic import BaseModel, ConfigDict, Field

from needle import Needle, Tool
from needle.dialects.parser import parse_json_call
from tests.helpers import FakeModel, get_statuses, make_call, make_scripted_agent

NOT_RUN = sentinel("NOT_RUN")


class Page(BaseModel):
    offset: int = 0


@dataclass
class Span:
    offset: int = 0


class Cursor(TypedDict, total=False):
    offset: int


class OpenModel(BaseModel):
    model_config = ConfigDict(extra="allow")
    page: Page = Page()


class AliasedModel(BaseModel):
    model_config = ConfigDict(validate_by_name=True)
    user_name: str = Field(alias="userName")


async def run_with_arguments(tool, text):
    """Return the result of calling `tool` with the JSON arguments `text`, or `NOT_RUN`."""
    response = await Needle([tool], model=FakeModel([parse_json_call(text, tool.name)])).run("go")
    return response["results"][0] if get_statuses(response) == ["ok"] else NOT_RUN


@pytest.mark.parametrize(
    ("hint", "text", "expected"),
    [
        (Page, '{"offsets": 80}', NOT_RUN),
        (list[Page] | None, '[{"offsets": 80}]', NOT_RUN),
        (dict[str, Span], '{"a": {"offsets": 80}}', NOT_RUN),
        (Cursor, '{"offsets": 80}', NOT_RUN),
        (OpenModel, '{"page": {"offsets": 80}}', NOT_RUN),
        (OpenModel, '{"more": 1}', OpenModel(more=1)),
        (AliasedModel, '{"user_name": "a"}', AliasedModel(userName="a")),
        (int, "true", NOT_RUN),
        (list[float], "[false]", NOT_RUN),
        (int, '"7"', 7),
        (int, "9007199254740993.0", 9007199254740993),
        (int, "1e22", 10**22),
        (int, "1.00000000000000000001", NOT_RUN),
        (float, "12345678901234567891", NOT_RUN),
        (float, "602200000000000000000000", 6.022e23),
        (float, "0.33333333333333333333", 1 / 3),
        (float, "1e999", NOT_RUN),
        (float, "NaN", NOT_RUN),
        (Decimal, "19.99", Decimal("19.99")),
        (Decimal, "12345678901234567.89", NOT_RUN),
        (Decimal, "12345678901234567891", Decimal(12345678901234567891)),
        (date, "0", NOT_RUN),
        (date | None, '"86400"', NOT_RUN),
        (time, "9", NOT_RUN),
        (date | int, "9", 9),
    ],
)
async def test_function_receives_the_exact_value_or_does_not_run(hint, text, expected):
    def echo(value: hint):
        return value

    assert repr(await run_with_arguments(Tool(fn=echo), f'{{"value": {text}}}')) == repr(expected)


async def test_pydantic_parameters_reject_an_unknown_key():
    tool = Tool("read", lambda offset: offset, parameters=Page)
    assert await run_with_arguments(tool, '{"offset": 80}') == 80
    assert await run_with_arguments(tool, '{"offsets": 80}') is NOT_RUN


async def test_json_schema_integer_is_converted_to_int():
    schema = {"properties": {"n": {"type": "array", "items": {"type": "integer"}}}}
    assert (
        await run_with_arguments(Tool("f", lambda n: repr(n), parameters=schema), '{"n": [5.0]}')
        == "[5]"
    )


def test_key_outside_the_arguments_object_is_a_parse_error():
    assert parse_json_call('{"name": "f", "arguments": {}, "dry_run": true}').parse_error


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"^[\p{L} ]+$", "Zoë Ng", "R2"),
        (r"^(?<year>\d{4})$", "2027", "٢٠٢٧"),
        (r"^a\-b$", "a-b", "a_b"),
        (r"^(?P<python>x)$", "x", "y"),
        ("^x$", "x", "x\n"),
    ],
)
async def test_patterns_use_ecmascript_semantics(pattern, valid, invalid):
    value_schema = {"properties": {"text": {"pattern": pattern}}}
    key_schema = {"patternProperties": {pattern: {}}, "additionalProperties": False}
    tools = [
        Tool(name, lambda **_: 1, parameters=schema)
        for name, schema in (("a", value_schema), ("b", key_schema))
    ]
    for text, ok_count in (valid, 2), (invalid, 0):
        turn = [make_call("a", text=text), make_call("b", **{text: 1})]
        response = await make_scripted_agent(tools, turn).run("go")
        assert get_statuses(response).count("ok") == ok_count


async def test_validation_count_is_linear_in_the_call_count():
    validated_values = []

    class CountingModel(BaseModel):
        n: int

        def model_post_init(self, context):
            validated_values.append(self.n)

    async def write(n):
        return n

    turns = [[make_call("write", n=n) for n in range(start, start + 200)] for start in (0, 199)]
    response = await make_scripted_agent([Tool(fn=write, parameters=CountingModel)], *turns).run(
        "go"
    )
    assert get_statuses(response).count("repeated") == 1
    assert len(validated_values) <= 600
