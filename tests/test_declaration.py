"""Schemas and typed arguments. Annotations here are postponed, as in many users' modules."""

from __future__ import annotations

import enum
import functools
import socket
from datetime import date
from typing import TYPE_CHECKING, Annotated, Literal

import pytest
from pydantic import BaseModel, Field

import needle.agent.tools
from needle import Needle, Tool, tool
from needle.errors import ToolDefinitionError, UsageError
from tests.helpers import add, get_statuses, make_call, make_scripted_agent

if TYPE_CHECKING:
    from decimal import Decimal


@tool
def sum_tree(tree: Node) -> Decimal:
    return tree.value + sum(map(sum_tree, tree.children))


class Node(BaseModel):
    """A tree of numbers."""

    value: int
    children: list[Node] = []


class Colour(enum.Enum):
    RED = "red"


async def run_tool(tool_like, **arguments):
    declared_tool = tool_like if isinstance(tool_like, Tool) else tool(tool_like)
    agent = make_scripted_agent([declared_tool], [make_call(declared_tool.name, **arguments)])
    return (await agent.run("go"))["results"][0]


def test_decorated_function_remains_callable():
    assert (tool(add)(1, b=2), tool(timeout=1)(add).__doc__) == (3, add.__doc__)
    assert (needle.agent.tools.tool, needle.agent.tools.Tool) == (tool, Tool)


async def test_schemas_and_values_come_from_pydantic():
    def paint(
        mode: Literal["fast", "slow"],
        colour: Colour,
        coats: Annotated[int, Field(ge=1, description="How many.")],
        untyped,
        day: date | None = None,
        width: int = Field(5, le=9),
    ):
        return colour, coats, untyped, day, width

    schema = tool(paint).spec.parameters
    assert schema["required"] == ["mode", "colour", "coats", "untyped"]
    assert schema["properties"]["mode"]["enum"] == ["fast", "slow"]
    assert schema["properties"]["coats"] == {
        "type": "integer",
        "minimum": 1,
        "description": "How many.",
    }
    assert schema["properties"]["width"] == {"type": "integer", "maximum": 9, "default": 5}
    arguments = {"mode": "fast", "colour": "red", "coats": 2, "untyped": [1], "day": "2030-01-02"}
    assert await run_tool(paint, **arguments) == (Colour.RED, 2, [1], date(2030, 1, 2), 5)


async def test_recursive_and_local_models_resolve():
    class Local(BaseModel):
        node: Node

    def unwrap(local: Local):
        return local.node

    assert await run_tool(sum_tree, tree={"value": 1, "children": [{"value": 2}]}) == 3
    assert await run_tool(unwrap, local={"node": {"value": 1}}) == Node(value=1)


@pytest.mark.parametrize("text", ["Null", "007", "true"])
async def test_string_arguments_are_not_converted(text):
    def echo(text: str, count: int | None):
        return text, count

    assert await run_tool(echo, text=text, count=5) == (text, 5)


async def test_positional_only_variadic_and_reserved_parameter_names():
    default_object = object()

    def echo(
        first=1, /, schema: str = "", _hidden: int = 0, model_config=default_object, *args, **kwargs
    ):
        return first, schema, _hidden, model_config, kwargs

    assert await run_tool(echo, schema="s", _hidden=2, extra=3) == (
        1,
        "s",
        2,
        default_object,
        {"extra": 3},
    )


async def test_methods_and_callable_objects_are_tools():
    class Counter:
        start = 10

        def undecorated(self, by: int):
            return self.start + by

        @tool(concurrency=1)
        async def decorated(self, by: int):
            return self.start + by

        async def __call__(self, by: int):
            return self.start + by

    for fn in Counter().undecorated, Counter().decorated, Counter():
        assert await run_tool(fn, by=1) == 11
    assert await Counter().decorated(2) == 12


async def test_arguments_bound_by_a_partial_are_hidden_and_cannot_be_overridden():
    def fetch(host: str, path: str, key: str, **options):
        return host, path, key

    bound = functools.partial(fetch, "host", key="secret")
    assert "secret" not in str(tool(bound).spec)
    assert await run_tool(bound, path="/", key="other") == ("host", "/", "secret")


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    city: The city's\n        name.\n\nReturns:\n    A report.",
        "Parameters\n----------\ncity : str\n    The city's name.\n\nReturns\n-------\nstr\n  It.",
        ":param city: The city's name.\n:returns: A report.",
    ],
)
@pytest.mark.parametrize("separator", ["\n\n", "\n"])
def test_descriptions_come_from_docstrings(section, separator):
    def get_weather(city: str): ...

    get_weather.__doc__ = f"Get the weather.{separator}{section}"
    spec = tool(get_weather).spec
    assert spec.description == "Get the weather."
    assert spec.parameters["properties"]["city"]["description"] == "The city's name."


SCHEMA = {"type": "object", "properties": {"value": {"type": "integer"}}, "required": ["value"]}


@pytest.mark.parametrize(
    "definition",
    [
        Node,
        {"name": "Node", "parameters": SCHEMA},
        {"type": "function", "function": {"name": "Node", "parameters": SCHEMA}},
        {"name": "Node", "input_schema": SCHEMA},
        {"title": "Node", **SCHEMA},
    ],
)
async def test_tool_without_a_function_supports_complete_but_not_run(definition):
    agent = make_scripted_agent([definition], [make_call("Node", value=1)])
    assert agent.tools["Node"].spec.parameters["required"] == ["value"]
    assert (await agent.complete("go"))["function_calls"][0]["arguments"] == {"value": 1}
    assert "no function" in (await agent.run("go"))["results"][0]["error"]


async def test_every_keyword_of_a_schema_is_enforced():
    tags = {"type": "array", "uniqueItems": True, "maxItems": 2}
    schema = {"properties": {"tags": tags}}
    schema_tool = Tool("files.read-all", lambda tags: tags, parameters=schema)
    turn = [make_call(schema_tool.name, tags=value) for value in ([1, 2], [1, 1], [1, 2, 3])]
    response = await make_scripted_agent([schema_tool], turn).run("go")
    assert (get_statuses(response), len(response["withheld_calls"])) == (["ok", "error"], 1)


def takes_a_socket(connection: socket.socket): ...
def takes_an_unimported_type(amount: Decimal): ...
def generate_items():
    yield


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([add, functools.partial(add, 1)], "Two tools are named 'add'"),
        ([takes_a_socket], "'takes_a_socket': parameter 'connection'"),
        ([takes_an_unimported_type], "'Decimal' is not defined. Import it"),
        ([generate_items], "generator"),
        ([lambda: 1], "needs a name"),
        ([{"parameters": SCHEMA}], "needs a name"),
        ([{"name": "x", "parameters": {"type": "dict"}}], "'dict' is not valid"),
        (["add"], "not a tool"),
        (add, "must be a list"),
    ],
)
def test_agent_constructor_rejects_an_invalid_tool(tools, cause):
    with pytest.raises(ToolDefinitionError, match=cause):
        Needle(tools)


@pytest.mark.parametrize("option", ["timeout", "concurrency"])
def test_error_names_the_invalid_option(option):
    with pytest.raises(UsageError, match=option):
        tool(add, **{option: 0})
