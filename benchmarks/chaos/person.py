"""Answers holds as a careful person would, and keeps a record of its own."""

import asyncio
import random
import re
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.chaos.console import Console
from retinue import Client, Hold, RetinueError
from retinue.schemas.hold import Decision

TOP_UP_TOKENS = 1500


class Write(NamedTuple):
    tool: str
    task: str
    at: float
    currency: str


def writes_in(log: Path) -> list[Write]:
    lines = map(str.split, log.read_text().splitlines())
    return [Write(tool, task, float(at), currency) for tool, task, at, currency in lines]


@dataclass
class Person:
    client: Client
    console: Console
    seed: int
    writes: Path
    subjects: dict[str, str] = field(default_factory=dict)
    """By a task's id, what its caller says that it is about. That is its name in the tools' log."""
    over_http: set[str] = field(default_factory=set)
    """The ids of the tasks whose holds are answered through the API."""
    confirmed: dict[str, Decision] = field(default_factory=dict)
    """The answers that the API said it had taken, by hold."""
    approved_at: dict[str, float] = field(default_factory=dict)
    currencies: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """By task, those that its approved holds showed."""
    top_ups: dict[str, str] = field(default_factory=dict)
    """The task of each budget hold that was answered."""
    kinds: dict[str, str] = field(default_factory=dict)

    @property
    def holds(self) -> Counter[str]:
        return Counter(self.kinds.values())

    async def attend(self) -> None:
        answering: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                with suppress(RetinueError):
                    for hold in await self.client.holds():
                        is_free = hold.hold_id not in answering or answering[hold.hold_id].done()
                        if is_free and hold.trace_id in self.subjects:
                            answering[hold.hold_id] = asyncio.create_task(self._answer(hold))
                await asyncio.sleep(0.5)
        finally:
            for task in answering.values():
                task.cancel()

    async def _answer(self, hold: Hold) -> None:
        self.kinds[hold.hold_id] = hold.kind
        decision, details = self._decide(hold)
        with suppress(RetinueError):
            if hold.trace_id in self.over_http:
                await self.console.answer(hold.hold_id, decision, **details)
                self.confirmed[hold.hold_id] = decision
            else:
                await self.client.answer(hold.hold_id, decision, by="operator", **details)

    def _decide(self, hold: Hold) -> tuple[Decision, dict[str, Any]]:
        task = self.subjects[hold.trace_id]
        match hold.kind:
            case "approval" if random.Random(f"{self.seed} {task}").random() < 0.25:
                return "reject", {}
            case "approval":
                self.approved_at.setdefault(task, time.time())
                self.currencies[task].update(re.findall(r"currency-\d+", hold.summary))
                return "approve", {}
            case "budget":
                self.top_ups[hold.hold_id] = task
                return "approve", {"tokens": TOP_UP_TOKENS}
            case "question":
                return "resolve", {"data": "any"}
            case "in_doubt":
                tool = hold.summary.split("`")[1]
                if (tool, task) in (write[:2] for write in writes_in(self.writes)):
                    return "resolve", {"data": "done"}
        return "retry", {}
