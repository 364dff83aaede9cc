"""Converting functions, Pydantic models and JSON schemas to `Tool` objects."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict, Unpack, cast, overload

from pydantic import BaseModel

from needle.declaration.approval import ApprovalOption
from needle.declaration.tool import Executor, Tool
from needle.errors import ToolDefinitionError

type ToolLike = Callable[..., Any] | type[BaseModel] | Mapping[str, Any]


class CallOptions(TypedDict, total=False):
    """The options of `Tool` that control how its calls run."""

    timeout: float | None
    read_only: bool
    repeatable: bool
    sequential: bool
    concurrency: int | None
    approval: ApprovalOption


class ToolOptions(CallOptions, total=False):
    """The keyword arguments of `tool`."""

    name: str
    description: str
    executor: Executor | None


@overload
def tool[**P, R](fn: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool[**P, R](**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(fn: Any = None, /, **options: Any) -> Any:
    """Declare a tool, as `@tool` or `@tool(timeout=5)`. `Tool` describes the options."""
    if fn is None:
        return lambda fn: tool(fn, **options)
    if isinstance(fn, type) and issubclass(fn, BaseModel):
        return Tool(options.pop("name", fn.__name__), parameters=fn, **options)
    if isinstance(fn, Mapping):
        return Tool(**_parse_tool_definition(fn) | options)
    return Tool(fn=fn, **options)


def build_toolset(tools: Iterable[ToolLike]) -> dict[str, Tool[..., Any]]:
    """Convert each item of `tools` to a `Tool`, and return them by name.

    Raises:
        ToolDefinitionError: If an item cannot be converted, or two tools have the same name.
    """
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise ToolDefinitionError(f"tools must be a list of tools, not {type(tools).__name__}.")
    tools_by_name: dict[str, Tool[..., Any]] = {}
    for item in map(_convert_to_tool, tools):
        # Reading `spec` also evaluates the annotations that were undefined at declaration.
        if tools_by_name.setdefault(item.spec.name, item) is not item:
            raise ToolDefinitionError(
                f"Two tools are named {item.name!r}. Rename one with Tool(name=..., fn=...)."
            )
    return tools_by_name


def _convert_to_tool(value: Any) -> Tool[..., Any]:
    if isinstance(value, Tool):
        return value
    if callable(value) or isinstance(value, Mapping):
        return tool(cast(Callable[..., Any], value))
    raise ToolDefinitionError(
        f"{value!r} is not a tool. Pass a function, a Tool, a Pydantic model or a schema."
    )


def _parse_tool_definition(definition: Mapping[str, Any]) -> dict[str, Any]:
    """Return `Tool`'s keyword arguments for a tool in OpenAI's, Anthropic's or MCP's format.

    A JSON schema with a `title` is also accepted.
    """
    definition = definition.get("function", definition)
    parameters = definition if "properties" in definition else None
    for key in "parameters", "input_schema", "inputSchema":
        if key in definition:
            parameters = definition[key]
            break
    return {
        "name": definition.get("name", definition.get("title")),
        "description": definition.get("description"),
        "parameters": parameters,
    }
