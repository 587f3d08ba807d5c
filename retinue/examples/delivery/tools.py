"""The tools of the delivery team. What the models write is parsed, and never run."""

import ast
import hashlib

from pydantic import BaseModel

from retinue import tool

WORKERS = ("coder", "documenter", "tester")


class Snapshot(BaseModel):
    id: str
    text: str


class File(BaseModel):
    file: str
    content: str


class Subtask(BaseModel):
    worker: str
    result: File | None


class Bundle(BaseModel):
    files: dict[str, str]
    gaps: list[str]


@tool("requirement.snapshot", effect="read")
def snapshot(requirement: str) -> Snapshot:
    """The requirement as it is now, under an id that changes with it. Fetch it from your tracker here."""
    return Snapshot(id=hashlib.sha256(requirement.encode()).hexdigest()[:8], text=requirement)


@tool("delivery.bundle", effect="read")
def bundle(subtasks: list[Subtask]) -> Bundle:
    """The files, and what is wrong with them as a set. A worker's later file replaces its earlier one."""
    files: dict[str, str] = {}
    authors: dict[str, str] = {}
    gaps = []
    for subtask in subtasks:
        if (result := subtask.result) is not None:
            if authors.setdefault(result.file, subtask.worker) != subtask.worker:
                gaps.append(f"the {subtask.worker} overwrote {result.file}")
            files[result.file] = result.content
    gaps += [f"the {worker} delivered no file" for worker in WORKERS if worker not in authors.values()]
    for name in (name for name in files if name.endswith(".py")):
        try:
            ast.parse(files[name])
        except (SyntaxError, ValueError) as error:
            gaps.append(f"{name} is not Python ({error})")
    return Bundle(files=files, gaps=gaps)
