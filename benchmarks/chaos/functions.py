"""Tasks whose one step is an agent of another framework, which reads, and then pays if a person approves."""

from collections import Counter
from typing import Any

from benchmarks.chaos.person import TOP_UP_TOKENS, writes_in
from benchmarks.chaos.scene import Scene, Violations
from retinue import Envelope
from retinue.testing import Call
from retinue.testing.replies import Request

_TEAM = "chaos-code"
_BUDGET_TOKENS = 1900


class Functions:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._tasks, self._reruns = scene, list[str](), 0
        scene.model.parts["foreign"] = _reply_to

    async def run(self, task: str) -> Envelope:
        self._tasks.append(task)
        return await self._scene.run(_TEAM, task, task)

    async def violations(self) -> Violations:
        scene, person = self._scene, self._scene.person
        paid_at = {it.task: it.at for it in reversed(writes_in(person.writes)) if it.tool == "pay"}
        top_ups = Counter(person.top_ups.values())
        [found] = await scene.client.sql(
            "SELECT count() AS n FROM events WHERE payload LIKE '%from the top%'"
        )
        self._reruns = found["n"]
        return {
            "a function pays if and only if a person has approved": [
                *scene.failures(self._tasks),
                *(task for task in self._tasks if (task in paid_at) != (task in person.approved_at)),
                *(task for task in self._tasks if paid_at.get(task, 0) < person.approved_at.get(task, 0)),
            ],
            "a function stays within its budget": [
                task
                for task in self._tasks
                if scene.model.billed[task] > _BUDGET_TOKENS + top_ups[task] * TOP_UP_TOKENS
            ],
        }

    def figures(self) -> dict[str, int]:
        return {"tasks": len(self._tasks), "reruns from the top": self._reruns}


def _reply_to(request: Request) -> Any:
    results = sum(message["role"] == "tool" for message in request.body["messages"])
    return [Call("locate"), Call("pay"), "Done."][min(results, 2)]
