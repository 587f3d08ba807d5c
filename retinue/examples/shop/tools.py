"""The shop's tools. team.yaml binds each `customer`, and an order is only ever found through its customer.

Each tool that changes something is `idempotent`: to run it again does no more. So after a crash the engine
tries it again, where a `write` would wait for a person.
"""

from datetime import UTC, date, datetime
from sqlite3 import Connection
from typing import Annotated, Literal

from database import transaction
from pydantic import BaseModel, Field

from retinue import ToolContext, ToolError, tool

Reason = Literal["unwanted", "damaged", "wrong_item"]
OrderId = Annotated[int, Field(gt=0, lt=10**9)]

REFUND_DAYS: dict[Reason, int] = {"unwanted": 30, "damaged": 90, "wrong_item": 90}


class Account(BaseModel):
    name: str
    email: str
    card: str


class Product(BaseModel):
    sku: str
    name: str
    description: str
    price_cents: int
    in_stock: int
    final_sale: bool


class Line(BaseModel):
    sku: str
    name: str
    quantity: int
    unit_price_cents: int
    final_sale: bool
    refunded_cents: int


class OrderSummary(BaseModel):
    id: int
    status: Literal["placed", "shipped", "delivered", "cancelled"]
    placed_on: date
    items: str


class Order(BaseModel):
    id: int
    status: Literal["placed", "shipped", "delivered", "cancelled"]
    address: str
    tracking: str | None
    placed_on: date
    shipped_on: date | None
    delivered_on: date | None
    today: date  # A model does not know the date, and the policy counts days.
    lines: list[Line]


class Refund(BaseModel):
    id: int
    order_id: int
    sku: str
    amount_cents: int


class Ticket(BaseModel):
    id: int
    summary: str


@tool("account.get", effect="read")
def get_account(customer: str) -> Account:
    """The customer's name, email address and card."""
    with transaction() as db:
        return account_of(db, customer)


@tool("products.search", effect="read")
def search_products(word: str = "") -> list[Product]:
    """Up to 20 products whose name or description has a word, such as "tea". With no word, any products."""
    with transaction() as db:
        rows = db.execute(
            "SELECT * FROM products WHERE instr(lower(name || ' ' || description), ?) ORDER BY name LIMIT 20",
            [word.strip().lower()],
        )
        return [Product(**row) for row in rows]


@tool("orders.list", effect="read")
def list_orders(customer: str) -> list[OrderSummary]:
    """The customer's orders, the newest first."""
    with transaction() as db:
        account_of(db, customer)
        rows = db.execute(
            """SELECT id, status, placed_on, group_concat(quantity || ' x ' || name, ', ') AS items
            FROM orders JOIN order_lines ON order_id = id JOIN products USING (sku)
            WHERE customer = ? GROUP BY id ORDER BY placed_on DESC""",
            [customer],
        )
        return [OrderSummary(**row) for row in rows]


@tool("orders.get", effect="read")
def get_order(customer: str, order_id: OrderId) -> Order:
    """One order in full: its address, dates and tracking number, and what was paid and refunded."""
    with transaction() as db:
        return order_of(db, customer, order_id)


@tool("orders.change_address", effect="idempotent")
def change_address(customer: str, order_id: OrderId, address: Annotated[str, Field(min_length=10)]) -> Order:
    """Send an order that has not shipped to another address. Give the street, city, state and ZIP code."""
    with transaction() as db:
        order = order_of(db, customer, order_id)
        if order.address != address and order.status != "placed":
            raise ToolError(f"order {order_id} is {order.status}, so its address cannot change")
        db.execute("UPDATE orders SET address = ? WHERE id = ?", [address, order_id])
        return order_of(db, customer, order_id)


@tool("orders.cancel", effect="idempotent")
def cancel_order(customer: str, order_id: OrderId) -> Order:
    """Cancel the whole of an order that has not shipped."""
    with transaction() as db:
        order = order_of(db, customer, order_id)
        if order.status not in ("placed", "cancelled"):
            raise ToolError(f"order {order_id} is {order.status}, so it cannot be cancelled")
        db.execute("UPDATE orders SET status = 'cancelled' WHERE id = ?", [order_id])
        return order_of(db, customer, order_id)


@tool("orders.refund", effect="idempotent")
def refund(
    customer: str,
    order_id: OrderId,
    sku: str,
    amount_cents: Annotated[int, Field(gt=0)],
    reason: Reason,
    context: ToolContext,
) -> Refund:
    """Pay back all or part of one line of a delivered order. Each line can be refunded once."""
    key = context.idempotency_key
    with transaction() as db:
        order = order_of(db, customer, order_id)
        # The key is the same for each attempt of one call. A payment provider would take it as its own key.
        if not db.execute("SELECT 1 FROM refunds WHERE idempotency_key = ?", [key]).fetchone():
            check_refund(order, sku, amount_cents, reason)
            db.execute(
                "INSERT INTO refunds (idempotency_key, order_id, sku, amount_cents, reason) VALUES (?, ?, ?, ?, ?)",
                [key, order_id, sku, amount_cents, reason],
            )
        return Refund(**db.execute("SELECT * FROM refunds WHERE idempotency_key = ?", [key]).fetchone())


@tool("tickets.open", effect="idempotent")
def open_ticket(customer: str, summary: Annotated[str, Field(min_length=1)], context: ToolContext) -> Ticket:
    """Hand a matter to a colleague. They do not see this chat, so say what happened, and to which order."""
    key = context.idempotency_key
    with transaction() as db:
        account_of(db, customer)
        db.execute(
            "INSERT INTO tickets (idempotency_key, customer, summary) VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
            [key, customer, summary],
        )
        return Ticket(**db.execute("SELECT * FROM tickets WHERE idempotency_key = ?", [key]).fetchone())


def account_of(db: Connection, customer: str) -> Account:
    row = db.execute("SELECT * FROM customers WHERE id = ?", [customer]).fetchone()
    if row is None:
        raise ToolError(
            f"there is no customer `{customer}`. The customer is the conversation's tenant, "
            "so start a new chat with `--tenant ada` or `--tenant grace`"
        )
    return Account(**row)


def order_of(db: Connection, customer: str, order_id: int) -> Order:
    """Another customer's order gets the same answer as one that does not exist."""
    account_of(db, customer)
    row = db.execute("SELECT * FROM orders WHERE id = ? AND customer = ?", [order_id, customer]).fetchone()
    if row is None:
        raise ToolError(f"this customer has no order {order_id}")
    lines = db.execute(
        """SELECT sku, name, quantity, unit_price_cents, order_lines.final_sale,
            coalesce(amount_cents, 0) AS refunded_cents
        FROM order_lines JOIN products USING (sku) LEFT JOIN refunds USING (order_id, sku)
        WHERE order_id = ? ORDER BY sku""",
        [order_id],
    )
    return Order(**row, today=datetime.now(UTC).date(), lines=[Line(**line) for line in lines])


def check_refund(order: Order, sku: str, amount_cents: int, reason: Reason) -> None:
    """The policy on refunds. It holds even if the model is talked round and the approver does not look."""
    line = next((line for line in order.lines if line.sku == sku), None)
    if line is None:
        skus = ", ".join(line.sku for line in order.lines)
        raise ToolError(f"order {order.id} has no `{sku}`. It has {skus}")
    if order.delivered_on is None:
        raise ToolError(f"order {order.id} is {order.status}, and only delivered items are refunded")
    if line.refunded_cents:
        raise ToolError(
            f"{sku} of order {order.id} has already been refunded, with {line.refunded_cents} cents"
        )
    if reason == "unwanted" and line.final_sale:
        raise ToolError(f"{sku} was a final sale, so it is refunded only if it is damaged or wrong")
    days, limit = (order.today - order.delivered_on).days, REFUND_DAYS[reason]
    if days > limit:
        raise ToolError(f"order {order.id} was delivered {days} days ago, and the limit for this is {limit}")
    paid_cents = line.quantity * line.unit_price_cents
    if amount_cents > paid_cents:
        raise ToolError(f"only {paid_cents} cents were paid for {sku}")
