"""Tools that are sometimes slow, refuse, ask or crash, and that keep a log of their own."""

import asyncio
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from retinue import ToolContext, ToolError, tool
from retinue.schemas.payloads.calls import Question
from retinue.simulator.loop import PROCESS, Process
from retinue.teams.tools.decorator import AsksAPerson

CURRENCIES = {1: "JPY", 2: "GBP"}
"""Every tool's default, by edition."""

_EFFECTS = {"look": "read", "ship": "idempotent", "pay": "write", "refund": "write", "unpay": "write"}
_TIMEOUT_SECONDS = 15
_QUESTION = Question(key="sure", text="Are you sure?", answer_schema={"type": "string"})


@tool(effect="read")
async def greet() -> None:
    """Only the second edition has this tool."""


class Tools:
    def __init__(self, seed: str, *, take_time: bool = True) -> None:
        self._seed, self._take_time = seed, take_time
        self.started: Counter[tuple[str, str]] = Counter()
        """By tool and reference, as are the next four."""
        self.acted: Counter[tuple[str, str]] = Counter()
        self.refused: Counter[tuple[str, str]] = Counter()
        self.keys: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        self.currencies: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        self.running: Counter[tuple[str, str]] = Counter()
        """The calls that have begun, and may yet act."""
        self.returned: list[tuple[tuple[str, str], Process | None]] = []
        """Each call that ended well, and the worker that made it."""
        self.runs: Counter[str] = Counter()
        """How often the function of each code step has begun."""
        self.memos: defaultdict[str, set[str]] = defaultdict(set)
        """Those with which a function's payment has begun, by its reference."""
        self.on_start: Callable[[str, str], None] = lambda _tool, _ref: None

    def functions(
        self, edition: int, *, has_undo: bool = False, has_memo: bool = False
    ) -> dict[str, Callable[..., Any]]:
        """The editions differ in a default."""
        functions = {
            name: self._declared(name, effect, CURRENCIES[edition]) for name, effect in _EFFECTS.items()
        }
        undo = functions["unpay"] if has_undo else None
        functions["pay"] = self._declared("pay", "write", CURRENCIES[edition], undo, has_memo=has_memo)
        return functions

    def _declared(
        self, name: str, effect: Any, default: str, undo: Any = None, *, has_memo: bool = False
    ) -> Callable[..., Any]:
        async def call(ref: str, context: ToolContext, currency: str = default) -> str:
            self.currencies[name, ref].add(currency)
            return await self._call(name, ref, context.idempotency_key)

        async def with_memo(ref: str, context: ToolContext, currency: str = default, memo: str = "") -> str:
            self.memos[ref].add(memo)
            return await call(ref, context, currency)

        return tool(name, effect=effect, timeout=_TIMEOUT_SECONDS, undo=undo)(with_memo if has_memo else call)

    async def _call(self, name: str, ref: str, key: str) -> str:
        subject = name, ref
        self.started[subject] += 1
        self.keys[subject].add(key)
        self.on_start(name, ref)
        dice = random.Random(f"{self._seed} {subject} {self.started[subject]}")
        fate = dice.choices(["works", "refuses", "crashes before", "crashes after"], [84, 6, 4, 6])[0]
        # Some outlast a heartbeat's timeout, and some their own, so that their outcomes come late.
        seconds = dice.choices([0.2, 14, _TIMEOUT_SECONDS + 10], [92, 4, 4])[0] * self._take_time
        self.running[subject] += 1
        await asyncio.sleep(seconds * (share := dice.random()))
        self.running[subject] -= 1
        if fate == "refuses":
            self.refused[subject] += 1
            # As an MCP server may, some stop at a question for a person.
            raise AsksAPerson(_QUESTION) if dice.random() < 0.4 else ToolError("not today")
        self.acted[subject] += fate != "crashes before"
        await asyncio.sleep(seconds * (1 - share))
        if fate != "works":
            raise ConnectionError("the line went dead")
        self.returned.append((subject, PROCESS.get()))
        return f"{name} {ref}: done" + " and so on" * (200 if name == "look" else 0)
