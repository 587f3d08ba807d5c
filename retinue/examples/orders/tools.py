"""A warehouse, a card processor and a carrier, as tables of orders.db. Delete that file to start again."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import BaseModel

from retinue import ToolError, tool

COUNTRIES = ("DE", "FR", "GB", "US")

TABLES = """
CREATE TABLE IF NOT EXISTS stock (sku TEXT PRIMARY KEY, cents INTEGER, units INTEGER);
CREATE TABLE IF NOT EXISTS charges (id INTEGER PRIMARY KEY, order_id TEXT, cents INTEGER, state TEXT);
CREATE TABLE IF NOT EXISTS bookings (id INTEGER PRIMARY KEY, order_id TEXT, country TEXT, state TEXT);
INSERT OR IGNORE INTO stock VALUES ('KETTLE', 4900, 100), ('TEAPOT', 3400, 0);
"""


class Reservation(BaseModel):
    cents: int


class Charge(BaseModel):
    id: int


class Booking(BaseModel):
    id: int


@contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    """An error rolls it back, so a tool that raises `ToolError` has done nothing, and needs no undo."""
    with closing(sqlite3.connect(Path(__file__).with_name("orders.db"), timeout=30)) as db:
        db.executescript(TABLES)
        with db:
            yield db


@tool
def reserve(sku: str) -> Reservation:
    """Set one unit aside."""
    with transaction() as db:
        taken = db.execute("UPDATE stock SET units = units - 1 WHERE sku = ? AND units > 0", [sku])
        if not taken.rowcount:
            raise ToolError(f"{sku} is not in stock")
        return Reservation(cents=db.execute("SELECT cents FROM stock WHERE sku = ?", [sku]).fetchone()[0])


@tool
def release(sku: str) -> None:
    """Put one unit back. As an undo, it gets the `sku` that `reserve` was called with."""
    with transaction() as db:
        db.execute("UPDATE stock SET units = units + 1 WHERE sku = ?", [sku])


@tool
def charge(order: str, cents: int) -> Charge:
    """Charge the customer's card."""
    with transaction() as db:
        return Charge(
            id=db.execute("INSERT INTO charges VALUES (NULL, ?, ?, 'paid')", [order, cents]).lastrowid
        )


@tool(effect="idempotent")
def void(result: Charge) -> None:
    """Give a charge back. As an undo, it gets what `charge` returned."""
    with transaction() as db:
        db.execute("UPDATE charges SET state = 'void' WHERE id = ?", [result.id])


@tool
def book(order: str, country: str) -> Booking:
    """Book a carrier."""
    if country not in COUNTRIES:
        raise ToolError(f"no carrier goes to {country}")
    with transaction() as db:
        added = db.execute("INSERT INTO bookings VALUES (NULL, ?, ?, 'booked')", [order, country])
        return Booking(id=added.lastrowid)


@tool(effect="idempotent")
def cancel_booking(result: Booking) -> None:
    """Tell the carrier not to come."""
    with transaction() as db:
        db.execute("UPDATE bookings SET state = 'cancelled' WHERE id = ?", [result.id])
