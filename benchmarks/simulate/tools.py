"""Tools that are sometimes slow, refuse or crash, and that keep a log of their own."""

import asyncio
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from retinue import ToolContext, ToolError, tool

_TIMEOUT_SECONDS = 15


class Tools:
    def __init__(self, seed: str, *, take_time: bool = True) -> None:
        self._seed, self._take_time = seed, take_time
        self.started: Counter[tuple[str, str]] = Counter()
        """By tool and reference, as are the next three."""
        self.acted: Counter[tuple[str, str]] = Counter()
        self.refused: Counter[tuple[str, str]] = Counter()
        self.keys: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        self.on_start: Callable[[str, str], None] = lambda _tool, _ref: None
        effects = {"look": "read", "ship": "idempotent", "pay": "write", "refund": "write"}
        self.functions = {name: self._declared(name, effect) for name, effect in effects.items()}

    def _declared(self, name: str, effect: Any) -> Callable[..., Any]:
        async def call(ref: str, context: ToolContext) -> str:
            return await self._call(name, ref, context.idempotency_key)

        return tool(name, effect=effect, timeout=_TIMEOUT_SECONDS)(call)

    async def _call(self, name: str, ref: str, key: str) -> str:
        subject = name, ref
        self.started[subject] += 1
        self.keys[subject].add(key)
        self.on_start(name, ref)
        dice = random.Random(f"{self._seed} {subject} {self.started[subject]}")
        fate = dice.choices(["works", "refuses", "crashes before", "crashes after"], [84, 6, 4, 6])[0]
        # Some outlast a heartbeat's timeout, and some their own, so that their outcomes come late.
        seconds = dice.choices([0.2, 10, _TIMEOUT_SECONDS + 10], [92, 4, 4])[0] * self._take_time
        await asyncio.sleep(seconds * (share := dice.random()))
        if fate == "refuses":
            self.refused[subject] += 1
            raise ToolError("not today")
        self.acted[subject] += fate != "crashes before"
        await asyncio.sleep(seconds * (1 - share))
        if fate != "works":
            raise ConnectionError("the line went dead")
        return f"{name} {ref}: done" + " and so on" * (200 if name == "look" else 0)
