"""The reservations of a restaurant. Dates are plain strings."""

from datetime import date

from benchmarks.accuracy.apps.database import Database
from needle import Context, tool

get_state = Database.list_rows


def create_deps():
    return Database("""
        CREATE TABLE bookings (id INTEGER PRIMARY KEY, name, day, time, guests);
        INSERT INTO bookings VALUES (208, 'Moreau', '2027-10-30', '19:00', 4),
            (215, 'Singh', '2027-10-29', '20:30', 2), (219, 'Becker', '2027-11-02', '18:00', 6);
        CREATE TABLE receipts (table_number);
    """)


@tool(read_only=True)
def find_bookings(context: Context, name: str = "", day: str = ""):
    """Find bookings by the guest's name or by day (YYYY-MM-DD)."""
    sql = "SELECT * FROM bookings WHERE (?1 = '' OR ?1 LIKE '%' || name || '%') AND ?2 IN ('', day)"
    return context.deps.query(sql, name, day)


@tool
def book_table(context: Context, name: str, day: str, time: str, guests: int):
    """Book a table. The day is YYYY-MM-DD, and the time is HH:MM."""
    day = str(date.fromisoformat(day))
    return context.deps.insert("bookings", name=name, day=day, time=time, guests=guests)


@tool
def change_booking(
    context: Context, booking_id: int, time: str | None = None, guests: int | None = None
):
    """Change the time or the number of guests of a booking."""
    return context.deps.update("bookings", booking_id, time=time, guests=guests)


@tool
def cancel_booking(context: Context, booking_id: int):
    """Cancel a booking."""
    return context.deps.delete("bookings", booking_id)


@tool(read_only=True)
def get_specials(context: Context):
    """Get today's special dishes and their prices."""
    return {"Pumpkin risotto": 17, "Grilled trout": 23}


@tool
def print_receipt(context: Context, table_number: int):
    """Print the receipt of a table."""
    context.deps.fail_first_attempt("printer")
    context.deps.insert("receipts", table_number=table_number)
    return "Printed."
