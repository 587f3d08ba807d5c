"""What an agent is told of a tool's result, whether the call was made now or earlier."""

from dataclasses import replace

from retinue.schemas.errors import clip
from retinue.schemas.limits import EXCERPT_BYTES, in_units
from retinue.schemas.payloads.calls import ToolReply
from retinue.schemas.payloads.journal import WriteSummary
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.values.value import as_text
from retinue.transcripts import wording
from retinue.workflows.agent import citations
from retinue.workflows.context.turn_context import ToolFeedback
from retinue.workflows.state.frames import Turn
from retinue.workflows.state.scope import Scope


def of_reply(scope: Scope, turn: Turn, spec: ToolSpec, reply: ToolReply, event: str) -> ToolFeedback:
    excerpt = _excerpt(reply.excerpt or as_text(reply.result.data), reply.result.size_bytes)
    return ToolFeedback(excerpt, reply.result, citations.add_result(scope, turn, spec, reply, excerpt), event)


def of_earlier_write(scope: Scope, turn: Turn, spec: ToolSpec, write: WriteSummary) -> ToolFeedback:
    if write.result is None:
        told = ToolFeedback(write.told)
    else:
        reply = ToolReply(result=write.result, excerpt=write.told if write.result.ref else "")
        told = of_reply(scope, turn, spec, reply, write.event)
    told = replace(told, label=write.correction + told.label)
    return told if write.path == scope.path else replace(told, label=wording.MADE_BY_ANOTHER + told.label)


def as_reminder(scope: Scope, turn: Turn, spec: ToolSpec, write: WriteSummary) -> ToolFeedback:
    """A summary may have left the write out, so the agent may not know that it is repeating one."""
    told = of_earlier_write(scope, turn, spec, write)
    return replace(told, label=wording.ALREADY_MADE + told.label)


def _excerpt(text: str, size_bytes: int) -> str:
    if len(text.encode()) <= EXCERPT_BYTES - 100:
        return text
    return (
        f"{clip(text, EXCERPT_BYTES - 100)}\n[This is only the start of a result of {in_units(size_bytes)}.]"
    )
