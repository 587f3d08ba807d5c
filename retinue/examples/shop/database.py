"""The shop's database. It is made from shop.sql on first use, so delete shop.db to start again."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

HERE = Path(__file__).parent


@contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    """Commits at the end of the block, or rolls back on an error. So after a `ToolError`, nothing was done."""
    with closing(sqlite3.connect(HERE / "shop.db", timeout=30)) as db:
        db.row_factory = sqlite3.Row
        db.execute("PRAGMA foreign_keys = ON")
        if db.execute("PRAGMA user_version").fetchone()[0] == 0:
            db.executescript((HERE / "shop.sql").read_text(encoding="utf-8"))
        with db:
            # Locks at once, so that no other call comes between a tool's checks and its change.
            db.execute("BEGIN IMMEDIATE")
            yield db
