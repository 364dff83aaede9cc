"""Tools for the Reminders app, through Apple events."""

from datetime import datetime
from typing import Any

from needle.tools.macos.commands import format_timestamp, run_script

_LIST_REMINDERS = """
const open = Application("Reminders").reminders.whose({completed: false}), due = open.dueDate();
return open.name().map((title, at) => ({title, due: due[at] && due[at].getTime() / 1000}));
"""
_ADD_REMINDER = """
const app = Application("Reminders"), fields = {name: given.title};
if (given.due !== null) fields.dueDate = new Date(given.due * 1000);
app.defaultList().reminders.push(app.Reminder(fields));
"""


async def list_reminders() -> list[dict[str, Any]]:
    """List the reminders that are not done."""
    return [
        {
            "title": reminder["title"],
            "due": reminder.get("due") and format_timestamp(reminder["due"]),
        }
        for reminder in await run_script(_LIST_REMINDERS)
    ]


async def add_reminder(title: str, due: datetime | None = None) -> str:
    """Add a reminder."""
    await run_script(_ADD_REMINDER, title=title, due=due and due.timestamp())
    return f"Added, for {format_timestamp(due.timestamp())}." if due else "Added."
