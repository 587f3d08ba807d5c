"""Three writes, which keep a log of their own, and two reads."""

import os
import time
import zlib
from pathlib import Path

from retinue import tool


def act(name: str, task: str) -> str:
    file = Path(os.environ["CHAOS_WRITES"])
    is_first = f"{name} {task} " not in file.read_text()
    with file.open("a") as log:
        log.write(f"{name} {task} {time.time()}\n")
    # It has acted and not yet said so, which is the worst moment for a crash.
    time.sleep(0.3)
    if is_first and zlib.crc32(f"{name} {task}".encode()) % 12 == 0:
        raise ConnectionError("the line went dead")
    return "done"


@tool
def pay(task: str) -> str:
    """Pay."""
    return act("pay", task)


@tool
def book(task: str) -> str:
    """Book."""
    return act("book", task)


@tool
def stamp(message: str) -> str:
    """Stamp."""
    return act("stamp", message)


@tool(effect="read")
def fetch(name: str) -> str:
    """Read a document."""
    return f"{name}: " + "words " * 700


@tool(effect="read")
def locate() -> str:
    """Find the shelf."""
    return "here"
