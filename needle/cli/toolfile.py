"""Loading tools from a user's Python file."""

import importlib.util
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from needle.declaration import Tool, ToolLike
from needle.errors import UsageError, describe_error


def load_tools(path: Path) -> list[ToolLike]:
    return list_tools(load_module(path))


def load_module(path: Path) -> ModuleType:
    """Execute a tools file, or raise `UsageError` if it is missing or raises an exception."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}. --tools takes the path of a Python file.")
    # The module name is fixed, so that a file named json.py cannot replace the standard module.
    loader = SourceFileLoader("needle_tools_file", str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)  # type: ignore[arg-type]
    assert spec
    sys.modules[loader.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == str(path)
        ]
        location = f", line {frames[-1].lineno}" if frames else ""
        raise UsageError(f"Cannot load {path}{location}: {describe_error(error)}") from None
    return module


def list_tools(module: ModuleType) -> list[ToolLike]:
    """Return the module's `TOOLS` list, or else its `@tool` functions."""
    if hasattr(module, "TOOLS"):
        return module.TOOLS  # type: ignore[no-any-return]
    if tools := [value for value in vars(module).values() if isinstance(value, Tool)]:
        return list(dict.fromkeys(tools))
    raise UsageError(
        f"{module.__file__} has no tools. Mark functions with @tool, or list them in TOOLS."
    )
