"""Runs the tool calls in a model's reply.

A call runs only if the agent is granted the tool, and the model cannot override a bound argument.
"""

from dataclasses import dataclass
from typing import Any

import orjson

from retinue.schemas.errors import Failure, clip
from retinue.schemas.image import images_in
from retinue.schemas.limits import EXCERPT_BYTES, KIB, NESTING_LEVELS, in_units
from retinue.schemas.payloads.calls import ToolReply
from retinue.schemas.payloads.computations import Join
from retinue.schemas.payloads.transcript import RequestedCall, ToolOffer
from retinue.schemas.secrets import MASKED
from retinue.schemas.team_file.agent import Agent, Grant
from retinue.schemas.team_file.contract import anchors_in
from retinue.schemas.team_file.definition import HUMAN_ASK, Definition, ToolSpec
from retinue.schemas.value import Value, as_text, digest, encode
from retinue.transcripts import wording
from retinue.workflows.calls.tool_attempts import call_facts
from retinue.workflows.calls.tool_calls import (
    Declined,
    NothingDone,
    ToolCall,
    normalize_arguments,
    signature_of,
)
from retinue.workflows.context.turn_context import Context, ToolFeedback
from retinue.workflows.memory import anchors
from retinue.workflows.policy.repetition import FAILED
from retinue.workflows.state.frames import Call, Turn
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import decide, evaluate, join_values, make_value


@dataclass(frozen=True)
class ToolRound:
    scope: Scope
    agent: Agent
    turn: Turn
    context: Context
    visible: dict[str, Value]
    """The step's `args` and `previous`."""
    required: list[str]

    async def finish_round(self) -> None:
        """Make the calls of the current round one after another, as the model ordered them."""
        current = self.turn.round
        assert current is not None
        for requested in current.calls[len(current.results) :]:
            await self.scope.checkpoint(len(requested.arguments))
            told = await self._call(requested)
            self.turn.call = None
            await self.context.add_result(current, told)
        self.context.end_round(current)
        self.turn.round = None

    async def _call(self, requested: RequestedCall) -> ToolFeedback:
        tools = self.scope.definition.tools
        for grant in self.agent.tools:
            if requested.name in (grant.tool, tools[grant.tool].wire_name):
                return await self._call_granted(grant, tools[grant.tool], requested)
        if self.context.is_read_again(requested):
            return await self._read_again(requested)
        granted = ", ".join(tools[grant.tool].wire_name for grant in self.agent.tools) or "none"
        return self._turn_down(requested, "denied", f"you are not granted this tool. Your tools: {granted}")

    async def _read_again(self, requested: RequestedCall) -> ToolFeedback:
        """Read a shortened result again. That needs no grant, since the agent was given the result before."""
        if (arguments := _arguments_of(requested)) is None:
            return self._turn_down(requested, "error", "the arguments are not a JSON object")
        signature = digest(requested.name, arguments)[:24]
        self._refuse_a_loop(requested.name, signature, changes_things=False)
        told = await self.context.read_again(arguments)
        self.scope.record("tool_reused", {"tool": requested.name, "effect": "read", "arguments": arguments})
        self.turn.repetition.note(signature, "")
        return told

    async def _call_granted(self, grant: Grant, spec: ToolSpec, requested: RequestedCall) -> ToolFeedback:
        scope, turn = self.scope, self.turn
        if (chosen := _arguments_of(requested)) is None:
            return self._turn_down(requested, "error", "the arguments are not a JSON object")
        bound = await evaluate(scope, grant.bind, **self.visible)
        arguments = await join_values(scope, Join(mappings=[await make_value(scope, chosen), bound]))
        scope.learn_from("", arguments, is_secret=spec.sensitive)
        changes_things = spec.effect != "read"
        meant = arguments
        if (changes_things or grant.approval or spec.approval) and spec.name != HUMAN_ASK:
            # So that a call is known again, and judged the same, however the model words it.
            reading = await normalize_arguments(scope, spec, arguments)
            if reading.fault:
                return self._turn_down(requested, "error", reading.fault.message)
            meant = reading.result
        signature = signature_of(spec, meant)
        self._refuse_a_loop(spec.name, signature, changes_things=changes_things)

        occurrence = turn.occurrences.get(signature, 0)
        if changes_things and self._note_summary_since(signature) and occurrence:
            # A summary may have left the write out, so the agent may not know that it is repeating one.
            scope.record("tool_reused", call_facts(spec, arguments))
            return ToolFeedback(turn.record[signature][occurrence - 1] + wording.ALREADY_MADE)
        if occurrence < len(turn.record.get(signature, ())):
            scope.record("tool_reused", call_facts(spec, arguments))
            told = ToolFeedback(turn.record[signature][occurrence])
        elif signature in turn.declined:
            turn.repetition.note(signature, FAILED)
            return ToolFeedback(turn.declined[signature], did_nothing=True)
        else:
            turn.call = turn.call or Call()
            if (gated := turn.call.needs_approval) is None:
                gated = await self._needs_approval(grant, meant)
                turn.call.needs_approval = gated if scope.state.revision > 1 else None
            turn.call.is_repeat |= spec.effect == "write" and self._repeats_approved(signature, occurrence)
            try:
                is_required = spec.name in self.required and spec.name not in turn.ran
                reply = await ToolCall(
                    scope, turn.call, spec, arguments, (signature, occurrence), gated, is_required
                ).make()
            except NothingDone as nothing:
                if isinstance(nothing, Declined):
                    turn.declined[signature] = str(nothing)
                turn.repetition.note(signature, FAILED)
                return ToolFeedback(str(nothing), did_nothing=True)
            excerpt = _excerpt(reply.excerpt or as_text(reply.result.data), reply.result.size_bytes)
            told = ToolFeedback(
                excerpt, reply.result, self._add_anchor(spec, reply, excerpt), turn.call.result_event
            )
            if changes_things:
                turn.record.setdefault(signature, []).append(told.label + excerpt)
        if spec.name not in turn.ran:
            turn.ran.append(spec.name)
        if changes_things:
            turn.occurrences[signature] = occurrence + 1
        turn.repetition.note(signature, None if changes_things else digest(told.text)[:12])
        return told

    def _note_summary_since(self, signature: str) -> bool:
        """Whether a summary has been written since the agent last asked for this write."""
        summarised, noted = self.context.summarised, self.turn.summarised_when_asked
        if is_new := summarised != noted.get(signature, 0):
            noted[signature] = summarised
        return is_new

    def _add_anchor(self, spec: ToolSpec, reply: ToolReply, excerpt: str) -> str:
        """Note a result's anchor and images, which the agent may then cite and pass on. Returns its label."""
        turn = self.turn
        if self.agent.deals_in_images:
            turn.images = list(dict.fromkeys([*turn.images, *images_in(excerpt)]))
        if not self.scope.state.has_anchors:
            return ""
        anchor = anchors.add(self.scope, "DATA", spec.name, reply.result, spec.name)
        read = [it.key for it in reply.saw if spec.layer == "case" and anchors_in(it.key) == [it.key]]
        turn.shown = list(dict.fromkeys([*turn.shown, *read, anchor.id]))
        return f"[{anchor.id}] "

    def _repeats_approved(self, signature: str, occurrence: int) -> bool:
        """Whether this write repeats one that an `approval` step covered.

        The person was shown one such call, so the approval covers neither two in a row nor one for each
        subtask.
        """
        scope = self.scope
        is_claimed = scope.claims is not None and scope.claims.setdefault(signature, scope.path) != scope.path
        return bool(scope.approval) and (
            is_claimed or (occurrence > 0 and signature in self.turn.repetition.counts)
        )

    async def _needs_approval(self, grant: Grant, call: Value) -> bool:
        """Whether the grant's `approval` condition holds. One that cannot be evaluated counts as true."""
        try:
            return bool(
                grant.approval
                and await decide(self.scope, "approval", grant.approval, call=call, **self.visible)
            )
        except Failure:
            return True

    def _turn_down(self, requested: RequestedCall, outcome: str, reason: str) -> ToolFeedback:
        known = self.scope.definition.tool_called(requested.name)
        name = known.name if known else clip(requested.name, 200)
        signature = digest(requested.name, requested.arguments)[:24]
        self._refuse_a_loop(name, signature, changes_things=False)
        self.turn.repetition.note(signature, "")
        sensitive = bool(known and known.sensitive)
        arguments = MASKED if sensitive else _arguments_of(requested) or clip(requested.arguments, 4 * KIB)
        facts = {"tool": name, "arguments": arguments, "sensitive": sensitive, "attempt": 1}
        self.scope.record("tool_call", facts | {"outcome": outcome, "error": MASKED if sensitive else reason})
        return ToolFeedback(f"{outcome.capitalize()}: {reason}", did_nothing=True)

    def _refuse_a_loop(self, name: str, signature: str, *, changes_things: bool) -> None:
        if self.turn.repetition.is_loop(
            signature, changes_things=changes_things, revision=self.scope.state.revision
        ):
            message = (
                f"`{self.agent.name}` keeps calling `{name}` with the same arguments, and gets no further"
            )
            raise Failure("loop_limit", message)


def tool_offers(definition: Definition, agent: Agent) -> list[ToolOffer]:
    return [_offer(definition.tools[grant.tool], grant) for grant in agent.tools]


def _offer(spec: ToolSpec, grant: Grant) -> ToolOffer:
    properties = {
        name: part for name, part in spec.parameters["properties"].items() if name not in grant.bind
    }
    required = [name for name in spec.required if name not in grant.bind]
    parameters = spec.parameters | {"properties": properties, "required": required}
    return ToolOffer(name=spec.wire_name, description=spec.description, parameters=parameters)


def _arguments_of(requested: RequestedCall) -> dict[str, Any] | None:
    try:
        arguments = orjson.loads(requested.arguments.strip() or "{}")
        encode(arguments, NESTING_LEVELS)
    except (orjson.JSONDecodeError, Failure):
        return None
    return arguments if isinstance(arguments, dict) else None


def _excerpt(text: str, size_bytes: int) -> str:
    if len(text.encode()) <= EXCERPT_BYTES - 100:
        return text
    return (
        f"{clip(text, EXCERPT_BYTES - 100)}\n[This is only the start of a result of {in_units(size_bytes)}.]"
    )
