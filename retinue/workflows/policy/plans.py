"""Validates a supervisor's plan, and orders its subtasks."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from retinue.schemas.base import Frozen
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values.value import as_text
from retinue.teams.validation import mismatch


class Subtask(Frozen):
    id: str
    worker: str
    input: Any
    after: list[str]

    def given(self, results: Any) -> Any:
        """The subtask's input, with the results of the subtasks that it waited for."""
        if not self.after:
            return self.input
        return (self.input if isinstance(self.input, dict) else {"input": self.input}) | {"after": results}


@dataclass(frozen=True)
class PlanRules:
    workers: Mapping[str, JsonSchema | None]
    """The input schema of each worker, by name. None for a worker that has none."""
    most: int
    earlier: Collection[str]
    """The ids of the subtasks of earlier plans."""
    succeeded: Collection[str]

    @property
    def schema(self) -> JsonSchema:
        name = {"type": ["string", "integer"]}
        fields = {
            "id": name,
            "worker": {"type": "string", "enum": list(self.workers)},
            "input": {"type": ["string", "object", "array", "number", "boolean"]},
            "after": {"type": ["array", "null"], "items": name},
        }
        subtask = {"type": "object", "properties": fields, "required": ["id", "worker", "input"]}
        subtasks = {"type": "array", "items": subtask | {"additionalProperties": False}, "minItems": 1}
        return {
            "type": "object",
            "properties": {"subtasks": subtasks | {"maxItems": self.most}},
            "required": ["subtasks"],
        }

    def objection(self, plan: Any) -> str | None:
        """Why a plan that fits the schema cannot run, or None if it can."""
        subtasks = _read(plan)
        ids = [it.id for it in subtasks]
        for index, it in enumerate(subtasks):
            if not re.fullmatch(r"\w[\w .-]{0,63}", it.id):
                return f"`{it.id[:70]}` cannot be an id; use up to 64 letters, digits, `_` and `-`"
            if it.id in (*self.earlier, *ids[:index]):
                return f"the id `{it.id}` is taken; give each subtask a new one"
            if unknown := [name for name in it.after if name not in (*self.succeeded, *ids)]:
                what = "has failed" if unknown[0] in self.earlier else "is no subtask"
                return f"`{it.id}` comes after `{unknown[0][:70]}`, which {what}"
            if (schema := self.workers[it.worker]) and (reason := mismatch(it.given({}), schema)):
                return f"`{it.worker}` cannot take the input of `{it.id}`: {reason}"
        try:
            sort_subtasks(plan)
        except CycleError as cycle:
            return f"its subtasks wait for one another in a cycle: {' → '.join(cycle.args[1])}"
        return None


def sort_subtasks(plan: Any) -> list[Subtask]:
    """The plan's subtasks, sorted so that each comes after those that it waits for."""
    by_id = {it.id: it for it in _read(plan)}
    order = TopologicalSorter({it.id: it.after for it in by_id.values()}).static_order()
    return [by_id[name] for name in order if name in by_id]


def _read(plan: Any) -> list[Subtask]:
    return [
        Subtask(**it | {"id": as_text(it["id"]), "after": [as_text(name) for name in it.get("after") or ()]})
        for it in plan["subtasks"]
    ]
