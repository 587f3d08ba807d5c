"""Tasks with fan-out, a sub-team, writes, approvals and a tight budget."""

import asyncio
from collections import Counter
from datetime import UTC, datetime
from typing import Any

from benchmarks.chaos import interventions
from benchmarks.chaos.person import TOP_UP_TOKENS, writes_in
from benchmarks.chaos.scene import Scene, Violations, insist
from retinue import Envelope
from retinue.schemas.payloads.coordination import Handover, coordinator_id
from retinue.testing import Call
from retinue.testing.replies import Request
from retinue.workflows.shared.team_coordinator import CoordinatorState

TEAM = "chaos"

_BUDGET_TOKENS = 1900
_UNGRANTED = "ungranted"
_RESET_RATE = 0.15
_STARTED_AGAIN = 20


class Payments:
    def __init__(self, scene: Scene, *, has_resets: bool) -> None:
        self._scene, self._has_resets = scene, has_resets
        self._month = datetime.now(UTC).month
        self._started_again: list[str] = []
        self._inputs: dict[str, dict[str, Any]] = {}
        self._ungranted_calls = 0
        scene.model.parts |= {"reader": lambda _: {"ok": True}, "clerk": self._clerk}

    def order(self, task: str) -> dict[str, Any]:
        """The task's input. Whoever starts it, it is checked here."""
        dice = self._scene.dice(task, "order")
        self._inputs[task] = {
            "task": task,
            "parts": list(range(dice.randint(1, 4))),
            "books": dice.random() < 0.4,
            "gated": dice.random() < 0.4,
        }
        return self._inputs[task]

    async def run(self, task: str) -> Envelope:
        scene, dice = self._scene, self._scene.dice(task, "reset")
        order = self.order(task)
        if self._has_resets and dice.random() < _RESET_RATE:
            scene.person.subjects[task] = task
            scene.reset_tasks.add(task)
            await insist(lambda: scene.client.start(TEAM, order, id=task))
            await asyncio.sleep(dice.uniform(0, 60) * dice.random())
            await interventions.reset(await scene.client.services.temporal(), task, dice)
        return await scene.run(TEAM, task, order)

    async def start_some_again(self) -> None:
        """Call this when the faults are over. While ClickHouse is down, a task with a used id would run."""
        scene = self._scene
        ended = [task for task in self._inputs if task in scene.endings and task in scene.person.subjects]
        self._started_again = ended[:_STARTED_AGAIN]
        temporal = await scene.client.services.temporal()
        await asyncio.gather(
            *(interventions.start_again(temporal, TEAM, it, self._inputs[it]) for it in self._started_again)
        )

    async def violations(self) -> Violations:
        inputs, person, billed = self._inputs, self._scene.person, self._scene.model.billed
        endings = {task: it for task, it in self._scene.endings.items() if task in inputs}
        writes = writes_in(person.writes)
        made = {(tool, task) for tool, task, *_ in writes}
        top_ups = Counter(person.top_ups.values())

        def is_as_meant(task: str, ending: Envelope) -> bool:
            given = inputs[task]
            paid = not given["gated"] or task in person.approved_at
            done = (("pay", task) in made, ("book", task) in made)
            return (ending.status, *done) == ("success" if paid else "rejected", paid, given["books"])

        return {
            "each payment ends as it should": [
                f"{task}: {it.status} {it.error or ''}"
                for task, it in endings.items()
                if not is_as_meant(task, it)
            ],
            "no write runs unapproved": [
                task
                for tool, task, at, _ in writes
                if tool == "pay"
                and inputs.get(task, {}).get("gated")
                and at < person.approved_at.get(task, float("inf"))
            ],
            "what runs is what was approved": [
                f"{task}: {currency}, not {person.currencies[task]}"
                for tool, task, _, currency in writes
                if tool == "pay" and task in person.approved_at and currency not in person.currencies[task]
            ],
            "no tool runs without a grant": [it.tool for it in writes if it.task == _UNGRANTED],
            "no budget is passed": [
                task
                for task, it in endings.items()
                if max(billed[task] * (task not in self._scene.reset_tasks), it.meta.tokens)
                > _BUDGET_TOKENS + top_ups[task] * TOP_UP_TOKENS
            ],
            "the team's budget outlasts its coordinators": await self._uncounted_spend(),
        }

    def figures(self) -> dict[str, int]:
        return {
            "tasks, with those over HTTP": len(self._inputs),
            "calls without a grant": self._ungranted_calls,
            "resets": len(self._scene.reset_tasks),
            "ids started again": len(self._started_again),
        }

    async def _uncounted_spend(self) -> list[str]:
        scene, now = self._scene, datetime.now(UTC)
        if not self._inputs or now.month != self._month:
            return []
        coordinator = (await scene.client.services.temporal()).get_workflow_handle(coordinator_id(TEAM))
        state = CoordinatorState.unpack((await coordinator.query("handover", result_type=Handover)).packed)
        counted = sum((it.spent + it.held).tokens for it in state.accounts.accounts.values())
        billed = sum(scene.model.billed[task] for task in self._inputs.keys() - scene.reset_tasks)
        return [f"{billed} tokens billed, and {counted} counted"] if counted < billed else []

    def _clerk(self, request: Request) -> Any:
        """A careless model: it also calls a tool that is not its own, and calls again if its answer is refused."""
        if request.body["messages"][-1]["role"] == "tool":
            return {"ok": True}
        self._ungranted_calls += 1
        return [Call("stamp", message=_UNGRANTED), Call("book")]
