"""Orders that wait for a signal. Most then fail or are cancelled, and have to be undone."""

import asyncio
from collections import Counter
from contextlib import suppress

from benchmarks.chaos.person import writes_in
from benchmarks.chaos.scene import Scene, Violations, insist
from retinue import Envelope
from retinue.schemas.errors import Conflict

_TEAM = "chaos-order"
_UNDOS = {"reserve": "release", "charge": "void"}


class Orders:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._meant: dict[str, str] = {}
        self._counts = Counter[str]()

    async def run(self, task: str) -> Envelope:
        scene, dice = self._scene, self._scene.dice(task, "order")
        meant = self._meant[task] = dice.choice(["success", "failed", "failed", "cancelled"])
        by_key, data = dice.random() < 0.5, {"ok": meant == "success"}
        scene.person.subjects[task] = task
        handle = await insist(lambda: scene.client.start(_TEAM, task, id=task))

        async def intervene() -> None:
            # The first of two tries may have ended the task.
            with suppress(Conflict):
                if meant == "cancelled":
                    await handle.cancel()
                elif by_key:
                    await scene.client.publish("shipped", data, key=task, wait=False)
                else:
                    await handle.signal("shipped", data)

        self._counts["cancels" if meant == "cancelled" else "by key" if by_key else "by id"] += 1
        for _ in range(2):
            await asyncio.sleep(dice.uniform(0, 10))
            await insist(intervene)
        return await insist(handle.result)

    async def violations(self) -> Violations:
        made = Counter((it.tool, it.task) for it in writes_in(self._scene.person.writes))
        endings = {task: it for task, it in self._scene.endings.items() if task in self._meant}
        warned = await self._scene.client.sql(
            "SELECT trace_id, extract(facts, '`(\\\\w+)`') AS tool FROM events WHERE kind = 'warning' "
            "AND match(facts, 'has acted after|may have been made twice')"
        )
        late = {(row["tool"], row["trace_id"]) for row in warned}

        def is_settled(task: str, tool: str) -> bool:
            ending, undo = endings[task], _UNDOS[tool]
            if ending.status == "success":
                return made[tool, task] > 0 == made[undo, task]
            is_named = (
                any(it.tool == tool for it in ending.meta.standing) or {(tool, task), (undo, task)} & late
            )
            return made[tool, task] == made[undo, task] or bool(is_named)

        self._counts["writes undone"] = sum(made[undo, task] for undo in _UNDOS.values() for task in endings)
        self._counts["writes left standing"] = sum(len(it.meta.standing) for it in endings.values())
        return {
            "each order takes its signal once, and ends as it should": [
                f"{task}: {it.status} {it.meta.warnings}"
                for task, it in endings.items()
                if it.status != self._meant[task] or any("signal" in text for text in it.meta.warnings)
            ],
            "a failed order's writes are undone once, or named": [
                f"{tool} {task}" for task in endings for tool in _UNDOS if not is_settled(task, tool)
            ],
        }

    def figures(self) -> dict[str, int]:
        return {"orders": len(self._meant), **self._counts}
