"""Serializing a call for a worker process. Functions are pickled by name and imported there."""

import importlib
import inspect
import io
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from needle.declaration import Tool
from needle.errors import ToolDefinitionError, UsageError, describe_error

WORKER_MAIN_MODULE = "__needle_main__"  # The name of the parent's `__main__` in a worker.

_is_importing = False


@dataclass(frozen=True, slots=True)
class SerializedCall:
    """A pickled call, with the process state that is needed to import its modules and run it."""

    pickled_function: bytes
    module_sources: dict[str, tuple[str | None, str | None]]  # Package and file, by module name.
    sys_path: list[str]
    argv: list[str]
    working_directory: str
    environment: dict[str, str]


class _CallPickler(pickle.Pickler):
    """Records the modules that the pickle refers to, and supports functions under `@tool`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.module_names: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type | Tool):
            self.module_names.add(value.__module__)
            # After `@tool`, the function's name is bound to the `Tool`, which pickle rejects.
            name = value.__module__, getattr(value, "__qualname__", "")
            named_object = _find_by_qualified_name(*name)
            if isinstance(named_object, Tool) and value in (named_object, named_object.fn):
                return _get_tool_function, name
        return NotImplemented


def serialize_call(function: Callable[[], Any]) -> SerializedCall:
    """Pickle `function`, and capture the current state of this process."""
    pickler = _CallPickler(file := io.BytesIO())
    pickler.dump(function)
    modules = {name: sys.modules.get(name) for name in pickler.module_names}
    module_sources = {
        name: (getattr(module, "__package__", None), getattr(module, "__file__", None))
        for name, module in modules.items()
    }
    return SerializedCall(
        pickled_function=file.getvalue(),
        module_sources=module_sources,
        sys_path=sys.path,
        argv=sys.argv,
        working_directory=str(Path.cwd()),
        environment=dict(os.environ),
    )


def deserialize_call(call: SerializedCall) -> Callable[[], Any]:
    """Apply the parent's state to this worker, import the modules, and return the function.

    A worker is reused, so every call sets the working directory and the environment again.
    """
    global _is_importing
    os.chdir(call.working_directory)
    os.environ.clear()
    os.environ.update(call.environment)
    sys.path[:], sys.argv[:] = call.sys_path, call.argv
    _is_importing = True
    try:
        for name, (package, file) in call.module_sources.items():
            _import_module(name, package, file)
        function: Callable[[], Any] = pickle.loads(call.pickled_function)
    finally:
        _is_importing = False
    return function


def _import_module(name: str, package: str | None, file: str | None) -> None:
    """Import `name`. The parent's script, or a module outside `sys.path`, is loaded from `file`."""
    worker_name = WORKER_MAIN_MODULE if name == "__main__" else name
    if worker_name in sys.modules:
        return
    if file and (name == "__main__" or not find_spec(name.partition(".")[0])):
        module = sys.modules[worker_name] = ModuleType(worker_name)
        module.__file__, module.__package__ = file, package
        try:
            SourceFileLoader(worker_name, file).exec_module(module)
        except BaseException:
            del sys.modules[worker_name]
            raise
        sys.modules[name] = module
    else:
        importlib.import_module(name)


class _ReplyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class("__main__" if module == WORKER_MAIN_MODULE else module, name)


def deserialize_reply(data: bytes) -> Any:
    """Unpickle a worker's message, mapping classes of the parent's script back to `__main__`."""
    return _ReplyUnpickler(io.BytesIO(data)).load()


def require_serializable(tool: Tool[..., Any]) -> None:
    """Raise `ToolDefinitionError` if `tool` cannot be pickled, or a worker cannot import it."""

    def make_error(cause: str, advice: str) -> ToolDefinitionError:
        return ToolDefinitionError(f"{tool.name!r} cannot be sent to a process: {cause}. {advice}")

    if getattr(sys, "frozen", False):
        raise make_error("a frozen app has no interpreter to spawn", "Omit executor.")
    try:
        module_sources = serialize_call(tool.fn or str).module_sources
    except Exception as error:
        raise make_error(describe_error(error), "Define it at the top level of a module.") from None
    if "__main__" in module_sources:
        try:
            source = inspect.getsource(sys.modules["__main__"])
        except OSError, TypeError:
            raise make_error("it is not defined in a file", "Move it to a module.") from None
        if "__main__" not in source:
            raise make_error(
                "a worker has to import this script, which would then run again",
                'Put its top-level code under `if __name__ == "__main__":`.',
            )


def require_not_importing() -> None:
    """Raise `UsageError` if this process is a worker that is importing a tool's module.

    An agent run at import time would repeat in every worker, and spawn workers recursively.
    """
    if _is_importing:
        raise UsageError(
            "An agent was run while a worker process imported its tool's module. "
            'Put that run under `if __name__ == "__main__":`.'
        )


def _find_by_qualified_name(module: str, qualname: str) -> object:
    return reduce(
        lambda owner, name: getattr(owner, name, None), qualname.split("."), sys.modules.get(module)
    )


def _get_tool_function(module: str, qualname: str) -> object:
    named_object = _find_by_qualified_name(module, qualname)
    assert isinstance(named_object, Tool), f"{module} has no tool {qualname} when it is imported"
    return named_object.fn
