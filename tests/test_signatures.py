"""Tool signatures with aliases, generics, deferred annotations and descriptions."""

import importlib.util
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, NotRequired, TypedDict, Unpack

import pytest
from pydantic import BaseModel, Field
from typing_extensions import Doc

from needle import Context, Tool, tool
from tests.helpers import make_call, make_scripted_agent

if TYPE_CHECKING:
    from decimal import Decimal

type Room = Literal["hall", "study"]
type Tree = list[Tree] | int
type Pair[T] = tuple[T, T]
type Ctx = Context[Decimal]
type GenericCtx[T] = Context[T]
type City = Annotated[str, "The city."]


async def run_tool(fn, **arguments):
    agent = make_scripted_agent([Tool("f", fn)], [make_call("f", **arguments)])
    return (await agent.run("go", deps="db"))["results"][0]


@tool(approval=lambda item: False)
def unwrap(item: DefinedLater) -> Decimal:
    return item.value


class DefinedLater(BaseModel):
    value: int


async def test_aliases_and_generics_are_parameters():
    class Box[T](BaseModel):
        item: T

    def echo[T, N: int](room: Room, tree: Tree, pair: Pair[int], box: Box[int], any_: T, number: N):
        return room, tree, pair, box.item, any_, number

    arguments = {"room": "hall", "tree": [[1]], "pair": [1, 2], "box": {"item": 3}, "any_": "x"}
    assert await run_tool(echo, **arguments, number=4) == ("hall", [[1]], (1, 2), 3, "x", 4)
    assert tool(echo).spec.parameters["properties"]["room"]["enum"] == ["hall", "study"]
    assert await run_tool(unwrap, item={"value": 1}) == 1


async def test_alias_of_context_is_hidden_from_the_model():
    def echo(first: Ctx, second: GenericCtx[str], third: Ctx | None, fourth: Context[Decimal]):
        return [context.deps for context in (first, second, third, fourth)]

    assert await run_tool(echo) == ["db"] * 4


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
@pytest.mark.parametrize(
    ("statement", "annotation"),
    [
        ("from needle import Context", "Context[Deps]"),
        ("from needle import Context", "'Context[Deps] | None'"),
        ("from needle import Context as RunContext", "RunContext"),
        ("import needle as runtime", "runtime.Context[Deps]"),
        ("from needle import Context; type Ctx = Context[Deps]", "Ctx"),
    ],
)
@pytest.mark.one_loop
async def test_context_may_be_imported_for_type_checking_only(
    tmp_path, monkeypatch, header, statement, annotation
):
    (path := tmp_path / "app_tools.py").write_text(f"""{header}
from typing import TYPE_CHECKING
lazy from fractions import Fraction
if TYPE_CHECKING:
    {statement}
    from not_installed import Deps, Report

class Repository[T]:
    def find[U](self, context: {annotation}, key: T, share: Fraction, other: U = 0) -> Report:
        return context.deps, key, str(share)
""")
    spec = importlib.util.spec_from_file_location("app_tools", path)
    monkeypatch.setitem(sys.modules, "app_tools", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert await run_tool(module.Repository().find, key=1, share="1/2") == ("db", 1, "1/2")


@pytest.mark.parametrize(
    "hint",
    [
        Annotated[str, "The city."],
        Annotated[str, ..., "The city."],
        Annotated[str, Doc("The city.")],
        Annotated[str, Field(description="The city.")],
        Annotated[str, "The city."] | None,
        City,
        City | None,
    ],
)
def test_description_is_read_from_the_annotation(hint):
    def get_weather(city: hint): ...

    assert tool(get_weather).spec.parameters["properties"]["city"]["description"] == "The city."


@dataclass
class Address:
    city: Annotated[str, "The city."]
    street: str
    """The street."""


class Filters(TypedDict):
    city: Annotated[str, "The city."]
    limit: NotRequired[int]


def test_descriptions_of_nested_fields_are_read():
    def visit(address: Address, filters: Filters): ...

    definitions = tool(visit).spec.parameters["$defs"]
    address_schemas = definitions["Address"]["properties"].values()
    assert [schema["description"] for schema in address_schemas] == ["The city.", "The street."]
    assert definitions["Filters"]["properties"]["city"]["description"] == "The city."


async def test_typed_variadic_parameters_are_in_the_schema_and_validated():
    def find(**filters: Unpack[Filters]):
        return filters

    def echo_variadic(scale: int, *numbers: int, **weights: float):
        return scale, numbers, weights

    assert tool(find).spec.parameters["required"] == ["city"]
    assert await run_tool(find, city="Oslo") == {"city": "Oslo"}
    assert await run_tool(echo_variadic, scale=2, numbers=[1, "3"], a="0.5") == (
        2,
        (1, 3),
        {"a": 0.5},
    )
    assert "error" in await run_tool(echo_variadic, scale=2, a="heavy")
