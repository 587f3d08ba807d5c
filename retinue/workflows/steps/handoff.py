"""The `handoff` step: peers pass a task among themselves, until one answers or a cap is reached."""

from typing import Any

from retinue.schemas.errors import Failure
from retinue.schemas.limits import KIB, in_units
from retinue.schemas.payloads.computations import Join
from retinue.schemas.team_file.fields import json_schema
from retinue.schemas.team_file.steps import HandoffStep
from retinue.schemas.values.value import Value, encode
from retinue.workflows.calls.earlier_writes import describe_writes
from retinue.workflows.policy.forms import Form
from retinue.workflows.state.assignments import Assignment
from retinue.workflows.state.frames import Frame, HandoffProgress, Track
from retinue.workflows.state.journal import Work
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import join_values, make_value

_MESSAGE_BYTES = 8 * KIB


async def hand_off(step: HandoffStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    exchange = frame.progress = frame.progress or HandoffProgress(track=Track(previous=frame.args))
    assert isinstance(exchange, HandoffProgress)
    while True:
        trail = exchange.handoffs
        sender, peer = (trail[-1]["from"], trail[-1]["to"]) if trail else ("", step.handoff[0])
        others = [scope.definition.agents[name] for name in step.handoff if name != peer]
        others = [it for it in others if it.takes_from(peer)]
        schema = json_schema({"handoff": [it.name for it in others] or ["-", None], "message?": "string"})
        form = Form(
            "handoff",
            schema,
            _objection if others else lambda _: "no peer takes it from you",
            offered=bool(others),
        )
        duty = (
            'If a peer should take this over, reply only with {"handoff": NAME, "message": TEXT}. Your peers:'
        )
        *earlier, own = [
            Work(f"{scope.path} #{number + 1}", frame.started_at, exchange.writes)
            for number in range(len(trail) + 1)
        ]
        turn = Assignment(
            id=f"{peer} #{len(trail) + 1}",
            agent=peer,
            duty="\n".join([duty, *(f"- {it.name}: {it.description}" for it in others)]) if others else "",
            note=await describe_writes(scope, earlier),
            form=form,
            visible={"args": frame.args, "previous": previous},
            takes_over=earlier,
        ).sent_by(sender)
        result = await scope.run.perform(turn, scope.within(own), exchange.track)
        if not form.used:
            return result
        trail.append(
            {"from": peer, "to": result.data["handoff"], "message": result.data.get("message") or ""}
        )
        _keep_within_caps(step, trail)
        brief = Join(fields={"task": frame.args, "handoffs": await make_value(scope, list(trail))})
        exchange.track = Track(previous=await join_values(scope, brief))


def _objection(handoff: Any) -> str | None:
    too_long = len(encode(handoff)) > _MESSAGE_BYTES
    return f"its `message` is over {in_units(_MESSAGE_BYTES)}" if too_long else None


def _keep_within_caps(step: HandoffStep, trail: list[dict[str, str]]) -> None:
    pairs = [sorted([it["from"], it["to"]]) for it in trail]
    way = " → ".join([trail[0]["from"], *(it["to"] for it in trail)])
    if len(trail) > step.max_exchanges:
        raise Failure(
            "loop_limit", f"nobody answered within {step.max_exchanges} handoffs (`max_exchanges`): {way}"
        )
    if pairs.count(pairs[-1]) > step.max_per_pair:
        between = f"`{pairs[-1][0]}` and `{pairs[-1][1]}`"
        raise Failure(
            "loop_limit", f"{between} have used their {step.max_per_pair} handoffs (`max_per_pair`): {way}"
        )
