"""These run in the simulator, so they need no service, and three days take no time."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

ORDER = {"order": "A-1", "sku": "KETTLE", "country": "DE"}


@pytest.fixture
def team(tmp_path):
    """A copy, so that each test has a new database."""
    return shutil.copytree(Path(__file__).parent, tmp_path / "team", ignore=shutil.ignore_patterns("*.db"))


def books(team):
    """The kettles in stock, and the state of the charge and of the booking."""
    query = """
        SELECT units, (SELECT state FROM charges), (SELECT state FROM bookings) FROM stock WHERE sku = 'KETTLE'
    """
    with closing(sqlite3.connect(team / "orders.db")) as db:
        return db.execute(query).fetchone()


def test_an_order_ends_when_the_carrier_reports(run_team, team):
    result = run_team(team, ORDER, signals={"shipped": {"tracking": "JD0001"}}, in_memory=True)
    assert result.data == {"order": "A-1", "tracking": "JD0001"}
    assert books(team) == (99, "paid", "booked")


def test_an_order_that_no_carrier_takes_is_undone(run_team, team):
    result = run_team(team, ORDER | {"country": "AQ"}, in_memory=True)
    assert [write.tool for write in result.meta.undone] == ["charge", "reserve"]
    assert books(team) == (100, "void", None)


def test_an_order_is_undone_after_three_days_without_word(run_team, team):
    result = run_team(team, ORDER, in_memory=True)
    assert result.error.message == "The carrier did not collect A-1 within three days."
    assert result.meta.latency_ms > 3 * 86_400_000
    assert books(team) == (100, "void", "cancelled")
