"""Tool declarations: the schema that a model is shown, and the validation of its arguments."""

from needle.declaration.context import Context
from needle.declaration.tool import Tool
from needle.declaration.toolset import CallOptions, ToolLike, build_toolset, tool

__all__ = ["CallOptions", "Context", "Tool", "ToolLike", "build_toolset", "tool"]
