"""Answers holds as a careful person would, though sometimes late, twice or never, and keeps a record."""

import asyncio
import random
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from benchmarks.simulate.agents import REF
from benchmarks.simulate.tools import CURRENCIES, Tools
from retinue import Client, Hold, RetinueError

TOP_UP_TOKENS = 3000

_RETRIES_PER_STEP = 3


@dataclass
class Person:
    client: Client
    seed: str
    tools: Tools
    longest_seconds: float
    """Before an answer. With 0, the person always answers."""
    holds: Counter[str] = field(default_factory=Counter)
    approved: set[tuple[str, str]] = field(default_factory=set)
    """By tool and reference, as is the next."""
    repeats_allowed: Counter[tuple[str, str]] = field(default_factory=Counter)
    currencies: defaultdict[tuple[str, str], set[str]] = field(default_factory=lambda: defaultdict(set))
    """Those that the approved holds showed."""
    misled: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The calls that were still running when the person found that they had not acted."""
    task_top_ups: Counter[str] = field(default_factory=Counter)
    team_top_ups: int = 0
    _seen: Counter[tuple[str, str, str]] = field(default_factory=Counter)

    async def attend(self, listed: Hold) -> None:
        place = listed.trace_id, listed.step, listed.kind
        self._seen[place] += 1
        self.holds[listed.kind] += 1
        dice = random.Random(f"{self.seed} {place} {self._seen[place]}")
        habit = dice.choices(["prompt", "late", "twice", "silent"], [76, 10, 10, 4])[0]
        if habit == "silent" and self.longest_seconds:
            return
        await asyncio.sleep(
            dice.random() * (self.longest_seconds if habit == "late" else min(self.longest_seconds, 3))
        )
        with suppress(RetinueError):
            hold = await self.client.hold(listed.hold_id)
            # With no worker to ask, the hold comes without its arguments.
            while hold.kind == "in_doubt" and hold.arguments is None:
                hold = await self.client.hold(listed.hold_id)
            decision, details = self._decide(hold, dice, is_tired=self._seen[place] > _RETRIES_PER_STEP)
            answers = [
                self.client.answer(hold.hold_id, decision, by="ann", **details)
                for _ in range(1 + (habit == "twice"))
            ]
            await asyncio.gather(*answers, return_exceptions=True)

    def _decide(self, hold: Hold, dice: random.Random, *, is_tired: bool) -> tuple[Any, dict[str, Any]]:
        """A decision is noted before it is sent, since it may take effect before the sender hears so."""
        if is_tired or (hold.kind in ("approval", "budget") and dice.random() < 0.15):
            return "reject", {}
        if self._is_paid_otherwise(hold.arguments or {}):
            return "reject", {}
        subjects = _subjects_of(hold)
        if hold.step.endswith("(reset)"):
            undone = [ref for tool, ref in self.tools.started if tool == "unpay"]
            return "reject" if any(re.match(rf"{hold.trace_id}\b", ref) for ref in undone) else "approve", {}
        if hold.kind == "approval":
            self.approved |= subjects
            # A function words its own question, which shows no arguments.
            for subject in subjects if not hold.summary.startswith("May it") else ():
                self.currencies[subject] |= {it for it in CURRENCIES.values() if it in hold.summary}
            self.repeats_allowed.update(subjects if "AGAIN" in hold.summary else ())
            return "approve", {}
        if hold.kind == "budget":
            self.team_top_ups += "monthly" in hold.summary
            self.task_top_ups[hold.trace_id] += "monthly" not in hold.summary
            return "approve", {"tokens": TOP_UP_TOKENS}
        if hold.kind == "question" or (hold.kind == "in_doubt" and any(map(self._has_acted, subjects))):
            return "resolve", {"data": "done"}
        self.repeats_allowed.update(filter(self._has_begun, subjects) if hold.kind == "in_doubt" else ())
        self.misled.update(it for it in subjects if hold.kind == "in_doubt" and self.tools.running[it])
        return "retry", {}

    def _is_paid_otherwise(self, arguments: Any) -> bool:
        """A function that has taken another way makes the same payment with another memo."""
        return bool(arguments.get("memo") and self.tools.memos[arguments["ref"]] - {arguments["memo"]})

    def _has_acted(self, subject: tuple[str, str]) -> bool:
        """A payment may have been made and undone before."""
        (tool, ref), acted = subject, self.tools.acted
        is_paid = acted["pay", ref] > acted["unpay", ref]
        return {"pay": is_paid, "unpay": not is_paid}.get(tool, acted[subject] > 0)

    def _has_begun(self, subject: tuple[str, str]) -> bool:
        """Whether the attempt in doubt has reached the tool. If not, it never may, and a retry is no repeat."""
        return self.tools.started[subject] > self.tools.refused[subject] + self.repeats_allowed[subject]


def _subjects_of(hold: Hold) -> set[tuple[str, str]]:
    """The calls that a hold is about, as its summary shows them."""
    lines = [line for line in hold.summary.splitlines() if "ref = " in line or "refund(ref=" in line]
    names = [
        name for name in ("pay", "refund", "ship", "unpay") if f"Arguments of {name}" in hold.summary
    ] or ["refund"]
    return {(names[0], ref) for line in lines for ref in REF.findall(line)}
