"""A personal organizer: tasks, a calendar and expenses."""

from datetime import date
from typing import Literal

from benchmarks.accuracy.apps.database import Database
from needle import Context, tool

Category = Literal["food", "transport", "home", "leisure", "health"]
get_state = Database.list_rows


def create_deps():
    return Database("""
        CREATE TABLE tasks (id INTEGER PRIMARY KEY, title, due, done DEFAULT 0);
        INSERT INTO tasks VALUES (31, 'Renew passport', '2027-03-30', 0),
            (34, 'Fix the bike', NULL, 0), (37, 'Send tax return', '2027-03-19', 0);
        CREATE TABLE events (id INTEGER PRIMARY KEY, title, day, time);
        INSERT INTO events VALUES (52, 'Yoga', '2027-03-11', '18:00'),
            (56, 'Lunch with Marta', '2027-03-12', '12:30');
        CREATE TABLE expenses (id INTEGER PRIMARY KEY, merchant, amount, category);
        INSERT INTO expenses VALUES (71, 'Lidl', 42.5, 'food'), (73, 'Shell', 61, 'transport');
    """)


@tool
def add_task(context: Context, title: str, due: date | None = None):
    """Add a task to the to-do list."""
    return context.deps.insert("tasks", title=title, due=due and str(due))


@tool(read_only=True)
def list_tasks(context: Context):
    """List the open tasks."""
    return context.deps.query("SELECT id, title, due FROM tasks WHERE NOT done")


@tool
def complete_task(context: Context, task_id: int):
    """Mark a task as done."""
    return context.deps.update("tasks", task_id, done=1)


@tool
def delete_task(context: Context, task_id: int):
    """Delete a task."""
    return context.deps.delete("tasks", task_id)


@tool
def add_event(context: Context, title: str, day: date, time: str):
    """Put an event in the calendar. The time is HH:MM."""
    return context.deps.insert("events", title=title, day=str(day), time=time)


@tool(read_only=True)
def list_events(context: Context, day: date | None = None):
    """List the calendar's events, or only those of one day."""
    return context.deps.query("SELECT * FROM events WHERE day = coalesce(?, day)", day and str(day))


@tool
def move_event(context: Context, event_id: int, day: date | None = None, time: str | None = None):
    """Change the day or the time of an event."""
    return context.deps.update("events", event_id, day=day and str(day), time=time)


@tool
def cancel_event(context: Context, event_id: int):
    """Remove an event from the calendar."""
    return context.deps.delete("events", event_id)


@tool
def add_expense(context: Context, merchant: str, amount: float, category: Category):
    """Record an expense."""
    return context.deps.insert("expenses", merchant=merchant, amount=amount, category=category)


@tool
def update_expense(context: Context, expense_id: int, amount: float):
    """Change the amount of an expense."""
    return context.deps.update("expenses", expense_id, amount=amount)


@tool(read_only=True)
def total_expenses(context: Context, category: Category | None = None):
    """Total this month's expenses, or only those of one category."""
    sql = "SELECT total(amount) AS total FROM expenses WHERE category = coalesce(?, category)"
    return context.deps.query(sql, category)[0]
