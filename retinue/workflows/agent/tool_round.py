"""Runs the tool calls in a model's reply: consecutive reads side by side, and all others in order.

A call runs only if the agent is granted the tool, and the model cannot override a bound argument.
"""

import asyncio
from dataclasses import dataclass, replace
from typing import Literal

from retinue.schemas.errors import Failure, clip
from retinue.schemas.limits import KIB, READS_AT_ONCE
from retinue.schemas.payloads.calls import Round, ToolReply
from retinue.schemas.payloads.journal import WriteSummary
from retinue.schemas.payloads.transcript import RequestedCall
from retinue.schemas.team_file.agent import Agent, Grant
from retinue.schemas.team_file.definition import HUMAN_ASK, ToolSpec
from retinue.schemas.values.value import Value, digest
from retinue.transcripts import wording
from retinue.workflows.agent import feedback
from retinue.workflows.agent.grants import arguments_of, bind, grant_for, is_plain_read, needs_approval
from retinue.workflows.calls import revision1
from retinue.workflows.calls.arguments import Arguments
from retinue.workflows.calls.earlier_writes import find_writes
from retinue.workflows.calls.planned_call import Declined, NothingDone
from retinue.workflows.calls.tool_attempts import call_facts, record_turned_down
from retinue.workflows.calls.tool_calls import NeedsAPerson, ToolCall
from retinue.workflows.context.turn_context import Context, ToolFeedback
from retinue.workflows.policy.repetition import FAILED
from retinue.workflows.policy.writes import Situation, decide_call, reusable
from retinue.workflows.state.frames import Call, EarlyRead, Turn
from retinue.workflows.state.journal import Work
from retinue.workflows.state.scope import Scope

_NOT_AN_OBJECT = "the arguments are not a JSON object"


@dataclass(frozen=True)
class ToolRound:
    scope: Scope
    agent: Agent
    turn: Turn
    context: Context
    visible: dict[str, Value]
    """The step's `args` and `previous`."""
    required: list[str]
    taken_over: list[Work]
    """Earlier tries at this work."""
    work: Work
    """The turn itself."""

    async def finish(self) -> None:
        """Make the rest of the round's calls, and tell the agent their outcomes in the order that it asked."""
        turn, current = self.turn, self.turn.round
        assert current is not None
        for position in range(len(current.results), len(current.calls)):
            requested = current.calls[position]
            await self.scope.checkpoint(len(requested.arguments))
            if self._may_read_side_by_side and turn.call is None:
                await self._read_side_by_side(current, position)
            read = turn.reads.pop(position, None)
            if read is None or read.asks:
                told = await self._call(requested)
            else:
                told = self._tell_of_read(requested, read)
            turn.call = None
            await self.context.add_result(current, told)
        self.context.end_round(current)
        turn.end_round()

    @property
    def _may_read_side_by_side(self) -> bool:
        """One read may quote a secret that only another reveals, and could be recorded before that is known."""
        state = self.scope.state
        has_secrets = state.definition.has_secrets or bool(state.chain.secrets)
        return bool(self.turn.reads) or (state.revision > 1 and not has_secrets)

    async def _read_side_by_side(self, current: Round, start: int) -> None:
        reads = self.turn.reads = self.turn.reads or await self._gather_reads(current, start)
        unfinished = [
            self._read(current.calls[position], read)
            for position, read in reads.items()
            if read.reply is None and read.error is None and not read.asks
        ]
        # Each read is let finish, so that none goes unrecorded when another fails.
        for error in await asyncio.gather(*unfinished, return_exceptions=True):
            if error is not None:
                raise error

    async def _gather_reads(self, current: Round, start: int) -> dict[int, EarlyRead]:
        """The different reads from `start` on that can wait for no person, if there are several."""
        candidates = []
        for requested in current.calls[start : start + READS_AT_ONCE]:
            grant, chosen = grant_for(self.scope.definition, self.agent, requested), arguments_of(requested)
            if grant is None or chosen is None or not is_plain_read(self.scope.definition, grant):
                break
            candidates.append((grant, chosen))
        reads: dict[int, EarlyRead] = {}
        for position, (grant, chosen) in enumerate(candidates if len(candidates) > 1 else (), start):
            arguments = await bind(self.scope, grant, chosen, self.visible)
            signature = arguments.sign_as(arguments.given)
            is_again = any(read.signature == signature for read in reads.values())
            if is_again or self._is_loop(signature, changes_things=False):
                break
            reads[position] = EarlyRead(signature=signature, arguments=arguments.given)
        return reads

    async def _read(self, requested: RequestedCall, read: EarlyRead) -> None:
        spec = self._spec_of(requested)
        arguments = Arguments(self.scope, spec, read.arguments)
        try:
            read.reply = await ToolCall(
                self.scope, read.call, spec, arguments, (read.signature, 0), is_beside_others=True
            ).make()
        except NeedsAPerson:
            read.asks = True
        except NothingDone as nothing:
            read.error = str(nothing)

    def _tell_of_read(self, requested: RequestedCall, read: EarlyRead) -> ToolFeedback:
        if read.reply is None:
            return self._tell_of_failure(read.signature, str(read.error))
        return self._tell_of_reply(self._spec_of(requested), read.signature, read.reply, read.call)

    async def _call(self, requested: RequestedCall) -> ToolFeedback:
        if (grant := grant_for(self.scope.definition, self.agent, requested)) is not None:
            return await self._call_granted(grant, requested)
        if self.context.is_read_again(requested):
            return await self._read_again(requested)
        tools = self.scope.definition.tools
        granted = ", ".join(tools[grant.tool].wire_name for grant in self.agent.tools) or "none"
        return self._turn_down(requested, "denied", f"you are not granted this tool. Your tools: {granted}")

    async def _read_again(self, requested: RequestedCall) -> ToolFeedback:
        """Read a shortened result again. That needs no grant, since the agent was given the result before."""
        if (arguments := arguments_of(requested)) is None:
            return self._turn_down(requested, "error", _NOT_AN_OBJECT)
        signature = digest(requested.name, arguments)[:24]
        self._refuse_a_loop(requested.name, signature, changes_things=False)
        told = await self.context.read_again(arguments)
        self.scope.record("tool_reused", {"tool": requested.name, "effect": "read", "arguments": arguments})
        self.turn.repetition.note(signature, "")
        return told

    async def _call_granted(self, grant: Grant, requested: RequestedCall) -> ToolFeedback:
        scope, turn = self.scope, self.turn
        if (chosen := arguments_of(requested)) is None:
            return self._turn_down(requested, "error", _NOT_AN_OBJECT)
        arguments = await bind(self.scope, grant, chosen, self.visible)
        spec, meant = arguments.spec, arguments.given
        if not is_plain_read(self.scope.definition, grant) and spec.name != HUMAN_ASK:
            if (normalized := await arguments.normalize()).fault:
                return self._turn_down(requested, "error", normalized.fault.message)
            meant = normalized.result
        signature = arguments.sign_as(meant)
        changes_things = spec.effect != "read"
        self._refuse_a_loop(spec.name, signature, changes_things=changes_things)

        made = await self._find_made(spec, signature) if changes_things else []
        asked = turn.occurrences.get(signature, 0)
        summarised = self.context.summarised
        has_been_summarised = changes_things and summarised != turn.summarised_when_asked.get(signature, 0)
        if has_been_summarised:
            turn.summarised_when_asked[signature] = summarised
        situation = Situation(
            times_made=len(made),
            times_asked=asked,
            may_have_forgotten=has_been_summarised,
            was_declined=signature in turn.declined,
        )
        match decide_call(situation):
            case "remind":
                scope.record("tool_reused", call_facts(spec, arguments.given))
                return feedback.as_reminder(scope, turn, spec, made[asked - 1])
            case "reuse":
                scope.record("tool_reused", call_facts(spec, arguments.given))
                return self._count(spec, signature, feedback.of_earlier_write(scope, turn, spec, made[asked]))
            case "declined":
                return self._tell_of_failure(signature, turn.declined[signature])
            case _:
                return await self._make(grant, arguments, meant, asked)

    async def _make(self, grant: Grant, arguments: Arguments, meant: Value, asked: int) -> ToolFeedback:
        scope, turn, spec, signature = self.scope, self.turn, arguments.spec, arguments.signature
        call = turn.call = turn.call or Call()
        if (is_gated := call.needs_approval) is None:
            is_gated = await needs_approval(scope, grant, meant, self.visible)
            call.needs_approval = is_gated if scope.state.revision > 1 else None
        # The person was shown one such call at the `approval` step, so that does not cover two in a row.
        is_in_a_row = asked > 0 and signature in turn.repetition.counts
        is_claimed = (
            scope.state.revision == 1 and spec.effect == "write" and revision1.claim(scope, signature)
        )
        call.is_repeat |= spec.effect == "write" and bool(scope.approval) and (is_in_a_row or is_claimed)
        is_required = spec.name in self.required and spec.name not in turn.ran
        try:
            reply = await ToolCall(
                scope,
                call,
                spec,
                arguments,
                (signature, asked),
                is_gated,
                is_required,
                self.taken_over,
                grant=grant,
            ).make()
        except NothingDone as nothing:
            if isinstance(nothing, Declined):
                turn.declined[signature] = str(nothing)
            return self._tell_of_failure(signature, wording.corrected(call.correction) + str(nothing))
        return self._tell_of_reply(spec, signature, reply, call)

    async def _find_made(self, spec: ToolSpec, signature: str) -> list[WriteSummary]:
        """One summary for each time that this very write has been made."""
        if self._is_kept_in_the_turn(spec):
            results, path = self.turn.record.get(signature, ()), self.scope.path
            return [WriteSummary(signature=signature, call="", told=told, path=path) for told in results]
        return reusable(spec, await find_writes(self.scope, [*self.taken_over, self.work], signature))

    def _tell_of_reply(self, spec: ToolSpec, signature: str, reply: ToolReply, call: Call) -> ToolFeedback:
        told = feedback.of_reply(self.scope, self.turn, spec, reply, call.result_event)
        told = replace(told, label=wording.corrected(call.correction) + told.label)
        if self._is_kept_in_the_turn(spec):
            self.turn.record.setdefault(signature, []).append(told.label + told.text)
        return self._count(spec, signature, told)

    def _tell_of_failure(self, signature: str, reason: str) -> ToolFeedback:
        self.turn.repetition.note(signature, FAILED)
        return ToolFeedback(reason, did_nothing=True)

    def _count(self, spec: ToolSpec, signature: str, told: ToolFeedback) -> ToolFeedback:
        """Count a call that has given the agent a result."""
        turn, changes_things = self.turn, spec.effect != "read"
        if spec.name not in turn.ran:
            turn.ran.append(spec.name)
        if changes_things:
            turn.occurrences[signature] = turn.occurrences.get(signature, 0) + 1
        turn.repetition.note(signature, None if changes_things else digest(told.text)[:12])
        return told

    def _is_kept_in_the_turn(self, spec: ToolSpec) -> bool:
        """A person's answer is no write, but nobody is asked the same question again for a new try."""
        return spec.name == HUMAN_ASK or (self.scope.state.revision == 1 and spec.effect != "read")

    def _spec_of(self, requested: RequestedCall) -> ToolSpec:
        grant = grant_for(self.scope.definition, self.agent, requested)
        assert grant is not None
        return self.scope.definition.tools[grant.tool]

    def _turn_down(
        self, requested: RequestedCall, outcome: Literal["denied", "error"], reason: str
    ) -> ToolFeedback:
        known = self.scope.definition.tool_called(requested.name)
        name = known.name if known else clip(requested.name, 200)
        signature = digest(requested.name, requested.arguments)[:24]
        self._refuse_a_loop(name, signature, changes_things=False)
        self.turn.repetition.note(signature, "")
        arguments = arguments_of(requested) or clip(requested.arguments, 4 * KIB)
        record_turned_down(self.scope, name, known, arguments, outcome, reason)
        return ToolFeedback(f"{outcome.capitalize()}: {reason}", did_nothing=True)

    def _is_loop(self, signature: str, *, changes_things: bool) -> bool:
        return self.turn.repetition.is_loop(
            signature, changes_things=changes_things, revision=self.scope.state.revision
        )

    def _refuse_a_loop(self, name: str, signature: str, *, changes_things: bool) -> None:
        if self._is_loop(signature, changes_things=changes_things):
            message = (
                f"`{self.agent.name}` keeps calling `{name}` with the same arguments, and gets no further"
            )
            raise Failure("loop_limit", message)
