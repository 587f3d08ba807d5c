"""Keeps two worker processes running, and does to them and to the ledger what happens in an operation."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from retinue import RetinueError
from retinue.schemas.payloads.coordination import coordinator_id
from retinue.simulator import Simulation, commands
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
        self.frozen_tool: str | None = None
        self._simulation, self._dice, self._edition = simulation, dice, edition
        self._team = edition(1)
        self._processes: list[Process] = []
        self._old: set[Process] = set()
        """The workers of the first edition that have not ended."""

    @property
    def is_deployed(self) -> bool:
        return not self._old

    async def start(self) -> None:
        self._processes = [await self._simulation.spawn(self._team) for _ in range(2)]
        self._old = set(self._processes)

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

    async def operate(self, dice: random.Random, seconds: float) -> None:
        """Sometimes an operator freezes `pay` for a while, and sometimes terminates the team's coordinator."""
        client, server, team = self._simulation.client, self._simulation.server, self._team.name
        freezes, terminates = dice.random() < 0.15, dice.random() < 0.3
        await asyncio.sleep(dice.uniform(0, seconds))
        if freezes:
            # The team may lack that tool.
            with suppress(RetinueError):
                self.frozen_tool = "pay" if await client.freeze_tool(team, "pay", by="ann") else None
                self.counts["freeze"] += 1
        if terminates and (run := server.newest.get(coordinator_id(team))) and run.is_running:
            commands.terminate(server, run)
            self.counts["coordinator"] += 1
        if self.counts["freeze"]:
            await asyncio.sleep(dice.uniform(0, 20))
            self.frozen_tool = None
            await client.release_tool(team, "pay", by="ann")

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
        if self._team is self._edition(1):
            self._old.add(self._processes[index])
        if kind == "deploy":
            await simulation.stop(process)
        self._old.discard(process)

    async def _break_ledger(self, kind: str, seconds: float) -> None:
        flag = "is_down" if kind == "outage" else "loses_replies"
        setattr(self._simulation.database, flag, True)
        await asyncio.sleep(seconds)
        setattr(self._simulation.database, flag, False)
