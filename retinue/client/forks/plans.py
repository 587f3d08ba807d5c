"""Works out from the ledger which results a fork can reuse from its original."""

import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from retinue.analytics import store
from retinue.analytics.database import Database
from retinue.analytics.reads import queries
from retinue.client.forks.earlier_acts import earlier_acts
from retinue.schemas.base import Location
from retinue.schemas.errors import RetinueError, suggest
from retinue.schemas.limits import INLINE_BYTES, KIB, MIB, in_units
from retinue.schemas.memory import Draft
from retinue.schemas.payloads.fork import Fork, Reuse
from retinue.schemas.secrets import MASKED
from retinue.schemas.team_file.definition import Definition
from retinue.schemas.team_file.fields import json_schema
from retinue.schemas.team_file.steps import (
    AgentStep,
    ApprovalStep,
    PublishStep,
    Step,
    SupervisorStep,
    ToolStep,
)
from retinue.schemas.values.value import Value, encode
from retinue.teams.validation import mismatch

_KINDS = ["task_started", "task_ended", "step_ended", "tool_call", "hold_closed"]
_REUSED_BYTES = MIB - 256 * KIB

Place = list[str | int]
"""A step's location in the team file, with the number of each item or round that it is in."""


@dataclass
class Plan:
    fork: Fork
    unended: list[str]
    """The other forks that may still be running."""
    notes: list[Draft] = field(default_factory=list)
    """What the reused steps wrote to case memory."""
    lost: list[str] = field(default_factory=list)
    """The steps that have to run again, because their results are masked or have expired."""
    undone: list[str] = field(default_factory=list)
    """The steps that have to run again, with those after them, because a write of theirs was undone."""


async def plan_fork(
    database: Database, definition: Definition, id: str, start: str | None, edits: Mapping[str, Any]
) -> Plan:
    """Plan a fork. With neither `start` nor `edits`, it reuses every step that succeeded."""
    events = await queries.with_payloads(database, id, _KINDS)
    if not any(event["kind"] == "task_ended" for event in events):
        raise RetinueError(
            f"the ledger lacks the end of `{id}`, and so perhaps a write; see `retinue verify`"
        )
    if events[0]["facts"].get("conversation"):
        raise RetinueError(f"`{id}` is a conversation, which cannot be forked")
    if events[0]["facts"].get("undo_of"):
        raise RetinueError(f"`{id}` only undid another task; fork that one")
    flow = _Flow(definition)
    fork_points = [flow.place_of(path) for path in [*([start] if start else []), *edits]]
    first = await queries.start_of(database, id)
    root = first["facts"].get("root") or first["task_id"]
    earlier = earlier_acts(await queries.acts_of_family(database, root))
    acted = sorted(earlier.subjects.union(_possible_acts(definition) if earlier.unended else ()))
    keyed = [spec.name for spec in definition.acting_tools() if spec.key and spec.effect == "idempotent"]
    undone = await queries.undone_in_family(database, root)
    fork = Fork(
        of=id,
        root=root,
        case=uuid.uuid4().hex,
        reuse={},
        acted=acted,
        effects=earlier.effects,
        standing_keys=await queries.keys_in_family(database, root, keyed if definition.has_undo else []),
        undone_keys=sorted({write["idempotency_key"] for write in undone if write["outcome"] == "undone"}),
    )
    plan = Plan(
        fork, earlier.unended, undone=sorted({flow.step_around(write["path"]) for write in undone} - {""})
    )
    fork_points += map(flow.place_of, plan.undone)
    reuse = plan.fork.reuse
    for path, step, recorded in _results(events, flow):
        if all(_is_unaffected_by(flow.place_of(path), fork_point) for fork_point in fork_points):
            if (
                recorded is None
                or MASKED.encode() in encode(recorded)
                or (definition.has_secrets and recorded["stored"])
            ):
                plan.lost.append(path)
            else:
                values = {
                    name: _value(data, name in recorded["stored"])
                    for name, data in recorded["values"].items()
                }
                reuse[path] = Reuse(subject=recorded["subject"], result=values.pop(step.id), names=values)
    for path, data in edits.items():
        full, step = flow.check_edit(path, data)
        reuse[full] = Reuse(
            subject=step.identity, result=await _to_value(database, definition, data), edited=True
        )
    if (size_bytes := len(plan.fork.model_dump_json())) > _REUSED_BYTES:
        await _store_largest(database, definition, reuse, size_bytes)
    plan.notes = list(_notes(events, reuse))
    return plan


def _possible_acts(definition: Definition) -> Iterator[str]:
    yield from (spec.name for spec in definition.acting_tools())
    steps = (step for member in definition.family() for _, step in member.team.steps())
    yield from (step.identity for step in steps if isinstance(step, PublishStep))


class _Flow:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self.steps = {step.id: (at, step) for at, step in definition.team.steps() if at[0] == "flow"}

    def step_at(self, path: str) -> Step | None:
        """The step at a path.

        None inside a supervisor or a sub-team, and if the team no longer has that step there.
        """
        ids = [re.sub(r"\[\d+]$", "", part) for part in path.split("/")]
        is_known = ids[-1] in self.steps and ids == [ancestor.id for ancestor in self._ancestry(ids[-1])]
        return self.steps[ids[-1]][1] if is_known else None

    def step_around(self, path: str) -> str:
        """The path of the innermost of the flow's own steps that a path lies in, or ""."""
        while path and self.step_at(path) is None:
            path = path.rpartition("/")[0]
        return path

    def place_of(self, path: str) -> Place:
        """The place of a step. `path` may be just an id, which means every item and round."""
        *_, last = parts = path.split("/")
        if (step_id := re.sub(r"\[\d+]$", "", last)) not in self.steps:
            raise RetinueError(f"the flow has no step `{step_id}`; {suggest(step_id, self.steps)}")
        numbers = {
            match[1]: int(match[2]) for part in parts if (match := re.fullmatch(r"(.*)\[(\d+)]", part))
        }
        place: Place = []
        reached: Location = ()
        for step in self._ancestry(step_id):
            at, reached = self.steps[step.id][0][len(reached) :], self.steps[step.id][0]
            place += at
            if step.kind in ("for_each", "repeat"):
                place += [step.kind, numbers.get(step.id, -1)]
        return place

    def check_edit(self, path: str, data: Any) -> tuple[str, Step]:
        step = self.steps[path.rpartition("/")[2]][1] if not path.endswith("]") else None
        if step is None or any(step.bodies()) or isinstance(step, ApprovalStep):
            raise RetinueError(f"`{path}` cannot be edited; name an agent's, a tool's or a team's step")
        ancestry = self._ancestry(step.id)
        if "/" not in path and not any(ancestor.kind in ("for_each", "repeat") for ancestor in ancestry):
            path = "/".join(ancestor.id for ancestor in ancestry)
        if self.step_at(path) is None or -1 in self.place_of(path):
            whole = "/".join(
                ancestor.id + "[0]" * (ancestor.kind in ("for_each", "repeat")) for ancestor in ancestry
            )
            raise RetinueError(f"say which `{step.id}` to edit, as in `{whole}`")
        schema = self._definition.tools[step.tool].returns if isinstance(step, ToolStep) else {}
        if isinstance(step, AgentStep | SupervisorStep):
            schema = json_schema(self._definition.agents[step.subject].answer_spec() or "string")
        if reason := mismatch(data, schema):
            raise RetinueError(f"the result given for `{step.id}` does not match its schema: {reason}")
        return path, step

    def _ancestry(self, step_id: str) -> list[Step]:
        """The steps that enclose one, the outermost first, and then the step itself."""
        own = self.steps[step_id][0]
        return [step for at, step in self.steps.values() if own[: len(at)] == at]


def _is_unaffected_by(place: Place, fork_point: Place) -> bool:
    """Whether a step comes before the one at which the fork diverges, or runs beside it."""
    for index, (ours, theirs) in enumerate(zip(place, fork_point, strict=False)):
        around = place[index - 1] if index else ""
        if theirs == -1 and (around == "for_each" or ours == 0):
            continue
        if ours != theirs:
            return around in ("parallel", "for_each") or (
                isinstance(ours, int) and isinstance(theirs, int) and ours < theirs
            )
    return False


def _results(events: list[dict[str, Any]], flow: _Flow) -> Iterator[tuple[str, Step, dict[str, Any] | None]]:
    """Each successful step that has no others inside it, with its result if that is still known."""
    calls: dict[str, dict[str, Any]] = {}
    for event in events:
        path, facts, payload = event["path"], event["facts"], event["payload"]
        if event["kind"] == "tool_call" and facts["outcome"] == "ok":
            calls[path] = {"data": payload["result"]} if "result" in payload else {}
        elif event["kind"] == "hold_closed" and "data" in payload:
            calls[path] = payload
        elif event["kind"] == "step_ended" and facts["status"] == "success":
            if (
                (step := flow.step_at(path)) is None
                or any(step.bodies())
                or facts["subject"] != step.identity
            ):
                continue
            if "data" not in (body := payload or calls.get(path, {})):
                yield path, step, None
            else:
                values = {step.id: body["data"]} | body.get("names", {})
                yield (
                    path,
                    step,
                    {"subject": facts["subject"], "values": values, "stored": facts.get("stored", [])},
                )


def _notes(events: list[dict[str, Any]], reuse: dict[str, Reuse]) -> Iterator[Draft]:
    for event in events:
        facts, parts = event["facts"], event["path"].split("/")
        is_reused = any("/".join(parts[:end]) in reuse for end in range(1, len(parts) + 1))
        if is_reused and event["kind"] == "tool_call" and facts["outcome"] == "ok" and "shelf" in facts:
            given = facts["arguments"]
            if facts["tool"] in ("case.write", "case.retract") and "key" in given:
                state: Any = "live" if "text" in given else "retracted"
                yield Draft(**given, state=state)


def _value(data: Any, is_stored: bool) -> Value:
    return Value(ref=data["stored"], size_bytes=data["bytes"]) if is_stored else Value.of(data)


async def _to_value(
    database: Database, definition: Definition, data: Any, most_bytes: int = INLINE_BYTES
) -> Value:
    value = Value.of(data)
    return (
        await store.put(database, encode(data), seal=definition.has_secrets)
        if value.size_bytes > most_bytes
        else value
    )


async def _store_largest(
    database: Database, definition: Definition, reuse: dict[str, Reuse], size_bytes: int
) -> None:
    for path, reused in sorted(reuse.items(), key=lambda item: -item[1].result.carried_bytes):
        if size_bytes <= _REUSED_BYTES:
            return
        if reused.result.carried_bytes <= KIB:
            break
        reuse[path] = reused.model_copy(
            update={"result": await _to_value(database, definition, reused.result.data, 0)}
        )
        size_bytes -= reused.result.carried_bytes - 256
    raise RetinueError(
        f"the results to reuse come to over {in_units(_REUSED_BYTES)}, which is the limit; fork earlier"
    )
