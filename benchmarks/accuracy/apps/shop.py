"""The back office of a shop. Its IDs are strings, and none of its tools is marked read-only."""

from benchmarks.accuracy.apps.database import Database
from needle import Context, tool

get_state = Database.list_rows


def create_deps():
    return Database("""
        CREATE TABLE stock (product, quantity, price);
        INSERT INTO stock VALUES ('kettle', 14, 29), ('toaster', 3, 45), ('lamp', 27, 18);
        CREATE TABLE orders (
            id DEFAULT ('R-' || (last_insert_rowid() + 870)), customer, product, quantity, status
        );
        INSERT INTO orders VALUES ('R-412', 'Okafor', 'kettle', 2, 'open'),
            ('R-577', 'Lindqvist', 'lamp', 5, 'open'), ('R-603', 'Tanaka', 'toaster', 1, 'shipped');
        CREATE TABLE emails (customer, text);
    """)


@tool
def check_stock(context: Context, product: str):
    """Get the quantity in stock and the price of a product."""
    rows = context.deps.query("SELECT * FROM stock WHERE ? LIKE '%' || product || '%'", product)
    return rows or "We do not sell that."


@tool
def find_orders(context: Context, customer: str):
    """Find the orders of a customer."""
    return context.deps.query("SELECT * FROM orders WHERE ? LIKE '%' || customer || '%'", customer)


@tool
def create_order(context: Context, customer: str, product: str, quantity: int):
    """Create an order for a customer."""
    return context.deps.insert(
        "orders", customer=customer, product=product, quantity=quantity, status="open"
    )


@tool
def change_order(context: Context, order_id: str, quantity: int):
    """Change the quantity of an existing order."""
    return context.deps.update("orders", order_id, quantity=quantity)


@tool
def cancel_order(context: Context, order_id: str):
    """Cancel an order."""
    return context.deps.update("orders", order_id, status="cancelled")


@tool
def send_email(context: Context, customer: str, text: str):
    """Send an email to a customer, by name."""
    context.deps.fail_first_attempt("mail server")
    context.deps.insert("emails", customer=customer, text=text)
    return "Sent."
