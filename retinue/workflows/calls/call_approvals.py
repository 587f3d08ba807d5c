"""Asks a person to approve one call, and takes their correction or their refusal."""

from typing import Any

from retinue.schemas.hold import Answer
from retinue.schemas.team_file.fields import JsonSchema
from retinue.transcripts import wording
from retinue.workflows.calls.journal_entries import OpenEntry
from retinue.workflows.calls.planned_call import Declined, PlannedCall
from retinue.workflows.calls.tool_attempts import fault_message
from retinue.workflows.holds import holds
from retinue.workflows.holds.summaries import describe_input


async def seek_approval(planned: PlannedCall, why_again: str = "") -> None:
    scope, call = planned.scope, planned.call
    sections = {
        "This is a fork": [*filter(None, [planned.fork_warning])],
        "Take care": [*filter(None, [planned.caution])],
        "Why again": [why_again] * bool(why_again),
    }
    if call.approved is not None:
        meant, sections["Why again"] = call.approved, ["The tool has changed since the last approval."]
    else:
        meant = await planned.arguments.normalized_or_given()
        # The secrets in an entry of memory are masked after its approval.
        if scope.state.revision > 1 and not planned.spec.layer:
            call.approved = meant
    sections |= planned.describe(meant)
    if scope.agent:
        ends = "The task ends." if planned.is_for_code else "The task ends, as the step requires this tool."
        sections["If rejected"] = [ends if planned.is_required else "The agent is told, and goes on."]
        sections["It was given"] = describe_input(scope, scope.frames[-1].args)
    again = " AGAIN, with the same arguments as an earlier call" if planned.call.is_repeat else ""
    who = f"`{scope.agent}`" if scope.agent else "the flow"
    holds.open_hold(
        scope,
        "approval",
        f"May {who} call `{planned.spec.name}`{again}?",
        sections,
        arguments=meant.shown,
        correctable=_correctable(planned),
        is_secret=planned.spec.sensitive and scope.state.revision > 1,
        undo="call" if planned.undoes else "",
    )


async def take_correction(planned: PlannedCall, correction: dict[str, Any], entry: OpenEntry) -> bool:
    """Says whether the tool takes the corrected arguments. If it does not, the person is asked again."""
    call, arguments = planned.call, planned.arguments
    await arguments.correct(call.correction | correction)
    if fault := (normalized := await arguments.normalize()).fault:
        await arguments.correct(call.correction)
        call.approved = None
        await seek_approval(
            planned, f"The tool did not take the correction: {fault_message(planned.spec, fault)}"
        )
        return False
    call.correction, call.approved = call.correction | correction, normalized.result
    await entry.note_arguments(arguments.given)
    if entry.write is not None:
        entry.write.key = await planned.idempotency_key()
        entry.write.correction = wording.corrected(call.correction)
    return True


def decline(planned: PlannedCall, answer: Answer) -> None:
    said = (
        "nobody approved this call in time" if answer.decision == "timeout" else "a person refused this call"
    )
    said += f": {answer.note}" if answer.note else ""
    planned.scope.record("tool_call", planned.facts_with(answer) | {"outcome": "denied", "error": said})
    if planned.scope.agent and not planned.is_required:
        raise Declined(f"Denied: {said}")


def _correctable(planned: PlannedCall) -> JsonSchema | None:
    """The parameters that are not bound. An undo, and a call that may have been made, have to stay as they are."""
    spec, call = planned.spec, planned.call
    if (
        planned.scope.state.revision == 1
        or spec.layer
        or planned.undoes
        or call.attempts.made
        or call.may_have_acted
    ):
        return None
    bound = planned.grant.bind if planned.grant else {}
    free = {name: part for name, part in spec.parameters["properties"].items() if name not in bound}
    return spec.parameters | {"properties": free, "required": []}
