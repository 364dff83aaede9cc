"""Tools for macOS apps and system services, selected by group."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from needle.declaration import Tool
from needle.declaration.approval import ApprovalOption
from needle.errors import UsageError
from needle.tools import files
from needle.tools.macos import calendar, notes, reminders, system

type _Functions = tuple[Callable[..., Any], ...]

# For each group, its read-only functions and its functions with side effects.
_GROUPS: Mapping[str, tuple[_Functions, _Functions]] = {
    "notifications": ((), (system.notify,)),
    "clipboard": ((system.read_clipboard,), (system.copy_to_clipboard,)),
    "spotlight": ((system.find_files,), ()),
    "open": ((), (system.open_app, system.open_url)),
    "shortcuts": ((system.list_shortcuts,), (system.run_shortcut,)),
    "calendar": ((calendar.list_events,), (calendar.add_event,)),
    "reminders": ((reminders.list_reminders,), (reminders.add_reminder,)),
    "notes": ((notes.find_notes,), (notes.add_note,)),
    "speech": ((), (system.speak,)),
    "volume": ((system.get_volume,), (system.set_volume,)),
}
GROUPS = (*_GROUPS, "files")
TIMEOUT = 300.0  # Seconds. The first call may wait for the user to grant a permission.


def tools(
    *groups: str, folders: Iterable[str | os.PathLike[str]] = (), approval: ApprovalOption = True
) -> list[Tool[..., Any]]:
    """Return the tools of the named groups.

    Args:
        groups: One or more of `GROUPS`.
        folders: The directories that the group "files" may access.
        approval: The `approval` option of the tools that have side effects.

    Raises:
        UsageError: If the platform is not macOS, or `groups` is empty or has an unknown name.
    """
    if not is_macos():
        raise UsageError(f"These tools need macOS, but sys.platform is {sys.platform!r}.")
    if not groups or any(group not in GROUPS for group in groups):
        raise UsageError(f"groups must be one or more of {', '.join(GROUPS)}, not {groups!r}.")
    selected_tools = files.tools(folders, approval=approval) if "files" in groups else []
    for reads, writes in (_GROUPS[group] for group in dict.fromkeys(groups) if group != "files"):
        selected_tools += [Tool(fn=fn, read_only=True, timeout=TIMEOUT) for fn in reads]
        selected_tools += [
            Tool(fn=fn, sequential=True, approval=approval, timeout=TIMEOUT) for fn in writes
        ]
    return selected_tools


def is_macos() -> bool:
    return sys.platform == "darwin"
