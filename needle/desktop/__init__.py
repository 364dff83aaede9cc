"""Running agents from a GUI. Agents run in a background thread, and callbacks in the UI thread."""

from needle.desktop.bridge import Approval, Desktop, Task
from needle.desktop.toolkits import cocoa, qt, tk

__all__ = ["Approval", "Desktop", "Task", "cocoa", "qt", "tk"]
