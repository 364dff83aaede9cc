"""The names for declaring tools. `needle` exports the same ones."""

from needle.declaration import Context, Tool, tool

__all__ = ["Context", "Tool", "tool"]
