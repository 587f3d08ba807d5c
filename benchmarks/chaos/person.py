"""Answers holds as a careful person would, and keeps a record of its own."""

import asyncio
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from retinue import Client, Hold, RetinueError
from retinue.schemas.hold import Decision

TOP_UP_TOKENS = 1500


def writes_in(log: Path) -> list[tuple[str, str, float]]:
    """Each is a tool, a task and a time."""
    return [(name, task, float(at)) for name, task, at in map(str.split, log.read_text().splitlines())]


@dataclass
class Person:
    client: Client
    seed: int
    writes: Path
    approved_at: dict[str, float] = field(default_factory=dict)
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
                        if hold.hold_id not in answering or answering[hold.hold_id].done():
                            answering[hold.hold_id] = asyncio.create_task(self._answer(hold))
                await asyncio.sleep(0.5)
        finally:
            for task in answering.values():
                task.cancel()

    async def _answer(self, hold: Hold) -> None:
        self.kinds[hold.hold_id] = hold.kind
        decision, details = self._decide(hold)
        with suppress(RetinueError):
            await self.client.answer(hold.hold_id, decision, by="operator", **details)

    def _decide(self, hold: Hold) -> tuple[Decision, dict[str, Any]]:
        task = hold.trace_id
        match hold.kind:
            case "approval" if random.Random(f"{self.seed} {task}").random() < 0.25:
                return "reject", {}
            case "approval":
                self.approved_at.setdefault(task, time.time())
                return "approve", {}
            case "budget":
                self.top_ups[hold.hold_id] = task
                return "approve", {"tokens": TOP_UP_TOKENS}
            case "in_doubt":
                tool = hold.summary.split("`")[1]
                if (tool, task) in (write[:2] for write in writes_in(self.writes)):
                    return "resolve", {"data": "done"}
        return "retry", {}
