"""Tasks whose tool ends the process that it runs in."""

from benchmarks.chaos.scene import Scene, Violations
from retinue import Envelope

_TEAM = "chaos-crash"


class Crashes:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._errors: dict[str, str] = {}

    async def run(self, task: str) -> Envelope:
        ending = await self._scene.run(_TEAM, task, task)
        self._errors[task] = str(ending.error)
        return ending

    async def violations(self) -> Violations:
        unnamed = [f"{task}: {error}" for task, error in self._errors.items() if "`explode`" not in error]
        return {"a tool that ends its worker is stopped and named": unnamed}

    def figures(self) -> dict[str, int]:
        return {"tasks": len(self._errors)}
