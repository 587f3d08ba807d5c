"""Writes, which keep a log of their own, and some reads."""

import os
import time
import zlib
from pathlib import Path

from retinue import tool
from retinue.schemas.payloads.calls import Question
from retinue.teams.tools.decorator import AsksAPerson

EDITION = 1


def act(name: str, task: str, currency: str = "-") -> str:
    file = Path(os.environ["CHAOS_WRITES"])
    is_first = f"{name} {task} " not in file.read_text()
    with file.open("a") as log:
        log.write(f"{name} {task} {time.time()} {currency}\n")
    # It has acted and not yet said so, which is the worst moment for a crash.
    time.sleep(0.3)
    if is_first and zlib.crc32(f"{name} {task}".encode()) % 12 == 0:
        raise ConnectionError("the line went dead")
    return "done"


@tool
def pay(task: str, currency: str = f"currency-{EDITION}") -> str:
    """Pay."""
    return act("pay", task, currency)


@tool
def book(task: str) -> str:
    """Book."""
    # As an MCP server may, it first stops at a question for a person.
    asked = Path(os.environ["CHAOS_WRITES"]).with_name(f"asked-{task}")
    if zlib.crc32(task.encode()) % 5 == 0 and not asked.exists():
        asked.touch()
        raise AsksAPerson(Question(key="seat", text="Which seat?", answer_schema={"type": "string"}))
    return act("book", task)


@tool
def stamp(message: str) -> str:
    """Stamp."""
    return act("stamp", message)


@tool
def reserve(task: str) -> str:
    """Reserve."""
    return act("reserve", task)


@tool
def release(task: str) -> str:
    """Undo a reservation."""
    return act("release", task)


@tool
def charge(task: str) -> str:
    """Charge."""
    return act("charge", task)


@tool
def void(task: str) -> str:
    """Undo a charge."""
    return act("void", task)


@tool(effect="read")
def fetch(name: str) -> str:
    """Read a document."""
    return f"{name}: " + "words " * 700


@tool(effect="read")
def locate() -> str:
    """Find the shelf."""
    return "here"


@tool(effect="read")
def explode(task: str) -> str:
    """End the process."""
    os._exit(1)


# Each edition adds one, and keeps those that running tasks may call.
for number in range(1, EDITION + 1):
    globals()[f"greet_{number}"] = tool(f"greet_{number}", effect="read")(lambda: "hello")
