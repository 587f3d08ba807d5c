"""Keeps two worker processes running, and does to them and to the ledger what happens in an operation."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable

from retinue.simulator import Simulation
from retinue.simulator.loop import Process
from retinue.simulator.resets import reset, reset_points
from retinue.teams.load import LoadedTeam

_CANCEL_PERCENT = 8


class Faults:
    def __init__(
        self, simulation: Simulation, dice: random.Random, edition: Callable[[int], LoadedTeam]
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.reset_tasks: set[str] = set()
        self.ended: set[Process] = set()
        """The workers that were killed or stopped."""
        self._simulation, self._dice, self._edition = simulation, dice, edition
        self._team = edition(1)
        self._processes: list[Process] = []

    async def start(self) -> None:
        self._processes = [await self._simulation.spawn(self._team) for _ in range(2)]

    async def strike(self, seconds: float) -> None:
        """One fault after another, for about this long. An outage of the ledger may overlap the others."""
        dice, loop = self._dice, self._simulation.loop
        until, outages = loop.time() + seconds, []
        while loop.time() < until:
            await asyncio.sleep(dice.uniform(0, 12))
            kind = dice.choices(["kill", "pause", "deploy", "outage", "lost replies"], [4, 3, 1, 2, 1])[0]
            self.counts[kind] += 1
            if kind in ("outage", "lost replies"):
                outages.append(asyncio.create_task(self._break_ledger(kind, dice.choice([1, 6, 40]))))
            else:
                await self._hit(kind, dice.randrange(2))
        await asyncio.gather(*outages)

    async def disturb(self, task: str, reset_percent: int) -> None:
        """Cancel or reset some of the tasks, at any point."""
        odds = {"": 100 - _CANCEL_PERCENT - reset_percent, "cancel": _CANCEL_PERCENT, "reset": reset_percent}
        server, [kind] = self._simulation.server, self._dice.choices(list(odds), list(odds.values()))
        if not kind:
            return
        await asyncio.sleep(self._dice.uniform(0, 6))
        if (run := server.newest.get(task)) is None:
            return
        if kind == "cancel" and run.is_running:
            server.request_cancel(run)
        elif kind == "reset" and (points := reset_points(run)):
            self.reset_tasks.add(task)
            reset(server, run, self._dice.choice(points))
        else:
            return
        self.counts[kind] += 1

    async def _hit(self, kind: str, index: int) -> None:
        simulation, process = self._simulation, self._processes[index]
        if kind == "pause":
            await simulation.pause(process, self._dice.choice([2, 12, 40]))
            return
        self.ended.add(process)
        if kind == "kill":
            simulation.kill(process)
            await asyncio.sleep(self._dice.uniform(0, 3))
        else:
            self._team = self._edition(2)
        self._processes[index] = await simulation.spawn(self._team)
        if kind == "deploy":
            await simulation.stop(process)

    async def _break_ledger(self, kind: str, seconds: float) -> None:
        flag = "is_down" if kind == "outage" else "loses_replies"
        setattr(self._simulation.database, flag, True)
        await asyncio.sleep(seconds)
        setattr(self._simulation.database, flag, False)
