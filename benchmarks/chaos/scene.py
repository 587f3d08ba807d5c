"""What the callers of every kind of task have in common."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from benchmarks.chaos.console import Console
from benchmarks.chaos.model import FaultyModel
from benchmarks.chaos.person import Person
from benchmarks.chaos.workers import Workers
from retinue import Client, Envelope, RetinueError

T = TypeVar("T")

Violations = dict[str, list[str]]
"""For each promise, what breaks it."""


@dataclass(frozen=True)
class Scene:
    seed: int
    client: Client
    console: Console
    model: FaultyModel
    person: Person
    workers: Workers
    endings: dict[str, Envelope] = field(default_factory=dict)
    """By the task's name, which is also its id unless the API chose that."""
    errors: dict[str, str] = field(default_factory=dict)
    """What made a caller give up."""
    reset_tasks: set[str] = field(default_factory=set)
    """A reset forgets what the abandoned run has spent."""

    def dice(self, task: str, purpose: str) -> random.Random:
        """The same however the tasks interleave."""
        return random.Random(f"{self.seed} {task} {purpose}")

    async def run(self, team: str, task: str, input: Any, **options: Any) -> Envelope:
        async def attempt() -> Envelope:
            return await (await self.client.start(team, input, id=task, **options)).result()

        self.person.subjects[task] = task
        return await insist(attempt)

    def failures(self, tasks: Collection[str]) -> list[str]:
        return [
            f"{task}: {it.status} {it.error or ''}"
            for task, it in self.endings.items()
            if task in tasks and it.status != "success"
        ]


class Callers(Protocol):
    """Those who start one kind of task, and keep a log of what they were told."""

    async def run(self, task: str) -> Envelope: ...

    async def violations(self) -> Violations: ...

    def figures(self) -> dict[str, int]: ...


async def insist(attempt: Callable[[], Awaitable[T]]) -> T:
    """A caller that gets no answer asks again."""
    while True:
        with suppress(RetinueError):
            return await attempt()
        await asyncio.sleep(0.5)
