"""Makes one tool call: gets its approval, retries it as far as its effect allows, and opens its holds."""

from dataclasses import dataclass
from typing import Any

from retinue.schemas.errors import ErrorCode, Failure
from retinue.schemas.hold import HoldKind
from retinue.schemas.payloads.calls import Fault, ToolReply, ToolRequest
from retinue.schemas.team_file.definition import HUMAN_ASK
from retinue.schemas.values.value import Value, as_text
from retinue.teams.tools.samples import sample_of
from retinue.workflows.calls import breakers, questions, resets, revision1, suspects
from retinue.workflows.calls.call_approvals import decline, seek_approval, take_correction
from retinue.workflows.calls.journal_entries import OpenEntry, open_entry
from retinue.workflows.calls.planned_call import NothingDone, PlannedCall
from retinue.workflows.calls.tool_attempts import STILL_RUNNING, attempt, call_facts, fault_message, record
from retinue.workflows.calls.wait_tools import wait_as_asked
from retinue.workflows.holds import holds
from retinue.workflows.holds.summaries import describe_input
from retinue.workflows.policy.attribution import cause_of
from retinue.workflows.policy.writes import Situation, Verdict, decide_call, leaves_in_doubt
from retinue.workflows.state.parts import HoldState
from retinue.workflows.state.scope import Stopped, load_of
from retinue.workflows.state.values import load_data

_RESOLVE_MEANS_DONE = "`resolve` only if this was done some other way. The task then counts it as done."


class NeedsAPerson(Exception):
    """A read that runs beside others has met a question. A step has one hold at a time."""


@dataclass(frozen=True)
class ToolCall(PlannedCall):
    async def make(self) -> ToolReply:
        scope, spec = self.scope, self.spec
        if self.call.correction:
            await self.arguments.correct(self.call.correction)
        request = await self.build_request()
        scope.state.note_use("memory" if spec.layer else "write" if spec.acts else "live")
        async with open_entry(
            scope, self.call, self.arguments, request.idempotency_key, self.taken_over, self.undo
        ) as entry:
            reply, given = None, self.arguments.given
            while reply is None:
                if self.arguments.given is not given:
                    request, given = await self.build_request(), self.arguments.given
                reply = await self._advance(request, entry)
            entry.note_result(reply)
        return reply

    async def _advance(self, request: ToolRequest, entry: OpenEntry) -> ToolReply | None:
        """Take the call one step on. Returns its result, or None if a hold or a retry comes next."""
        scope, spec = self.scope, self.spec
        if scope.hold is not None:
            return await self._act_on_hold(scope.hold, entry)
        if spec.name == HUMAN_ASK:
            await self._ask()
        elif (verdict := self._decide()) == "ask":
            await seek_approval(self)
        elif spec.waits:
            return await self._wait()
        elif verdict == "skip":
            scope.record("tool_skipped", call_facts(spec, self.arguments.given))
            return ToolReply(result=Value.of(sample_of(spec.returns)))
        else:
            return await self._attempt(request, entry)
        return None

    async def _attempt(self, request: ToolRequest, entry: OpenEntry) -> ToolReply | None:
        scope, call, spec = self.scope, self.call, self.spec
        await scope.sleep_until(call.attempts.not_before, f"{scope.path}: waiting to retry {spec.name}")
        request = request.model_copy(
            update={"approved": call.approved, "answered": call.answered}
            | suspects.precautions(scope, call, spec)
        )
        await scope.checkpoint(load_of(request, f"the arguments of `{spec.name}`"))
        if self._late_result is not None:
            return self._late_result
        # The workflow may have been reset during those waits.
        if spec.acts and resets.must_confirm(scope):
            await resets.confirm(scope)
            return None
        is_in_doubt = self._decide() == "in_doubt"
        if key := entry.key_for_attempt():
            request = request.model_copy(update={"idempotency_key": key})
        reply, attempt_id = await attempt(
            scope, call, spec, request, self.more_facts, is_in_doubt=is_in_doubt
        )
        if reply.fault and reply.fault.kind == "unserved":
            await self.arguments.await_worker(reply.fault)
        elif reply.fault and reply.fault.kind == "changed":
            call.hold_id, call.approved = "", reply.result
        elif not await breakers.wait_for_release(scope, reply):
            return self._handle_reply(reply, attempt_id, entry)
        return None

    async def _wait(self) -> ToolReply:
        scope, spec = self.scope, self.spec
        assert self.grant is not None and self.grant.max is not None
        arguments = await load_data(scope, self.arguments.given, "the arguments")
        reply = await wait_as_asked(scope, spec, arguments, self.grant.max)
        self.call.result_event = record(
            scope, spec, call_facts(spec, self.arguments.given) | {"attempt": 1}, reply
        )
        if reply.fault is not None:
            raise NothingDone(f"Error: {reply.fault.message}")
        return reply

    @property
    def _late_result(self) -> ToolReply | None:
        """What an earlier attempt has reported since it was given up."""
        return self.scope.state.journal.late_results.get(self.scope.path)

    def _decide(self) -> Verdict:
        state, call, spec = self.scope.state, self.call, self.spec
        situation = Situation(
            needs_approval=self.needs_approval
            or spec.approval
            or bool(self.fork_warning or self.caution or call.approved),
            is_repeat=call.is_repeat,
            is_approved=bool(call.hold_id),
            is_dry=state.mode.skips(spec),
            is_idempotent=spec.effect != "write",
            may_have_acted=state.was_reset or call.may_have_acted,
            is_cleared=call.cleared_in == state.chain.chain_id,
        )
        return decide_call(situation)

    def _handle_reply(self, reply: ToolReply, attempt_id: str, entry: OpenEntry) -> ToolReply | None:
        """Handle an attempt's reply. Returns it if it is the result, or None if a retry or a hold comes next."""
        scope, spec, attempts = self.scope, self.spec, self.call.attempts
        if (fault := reply.fault) is None:
            return reply
        attempts.note(fault_message(spec, fault))
        entry.note_fault(fault)
        if leaves_in_doubt(spec, fault):
            advice = [STILL_RUNNING] if attempt_id in scope.state.journal.unconfirmed else []
            advice.append(
                "Look at the other system. If it acted, `resolve` with its result; if not, `retry`."
            )
            headline = f"`{spec.name}` may or may not have acted: {fault_message(spec, fault)}."
            self._open("in_doubt", headline, {"What to do": advice}, subject=attempt_id)
        elif self._late_result is not None:
            return self._late_result
        elif scope.stopped:
            raise Stopped
        elif fault.question is not None:
            if self.is_beside_others:
                raise NeedsAPerson
            questions.open_question(
                scope, self.call, spec, self.call.approved or self.arguments.given, fault.question
            )
        elif suspects.may_retry(scope, self.call, spec, fault):
            scope.attribute(cause_of(fault), "retry", fault_message(spec, fault))
            suspects.name_once(scope, self.call, spec, fault)
        else:
            self._give_up(fault, entry)
        return None

    def _give_up(self, fault: Fault, entry: OpenEntry) -> None:
        scope, spec = self.scope, self.spec
        repeated = spec.effect == "idempotent" and self.call.attempts.made > 1 and not spec.layer
        if scope.agent and (spec.effect == "read" or not (fault.may_have_acted or repeated)):
            raise NothingDone(f"Error: `{spec.name}` failed: {fault.message}")
        code: ErrorCode = fault.kind if fault.kind in ("timeout", "too_large") else "tool_error"
        message = f"`{spec.name}` failed: {fault_message(spec, fault)}"
        scope.attribute(cause_of(fault), "hold" if scope.holds_failures else "fail", message)
        if not scope.holds_failures:
            if fault.completed:
                entry.note_result(None)
            raise Failure(code, message)
        # It ran to its end, so a retry would be a second write.
        once = {"decisions": ["resolve", "reject"]} if fault.completed and spec.effect == "write" else {}
        advice = [_RESOLVE_MEANS_DONE] if spec.acts and not fault.completed else []
        self._open("failure", f"{code}: {message}", {"What to do": advice}, **once)

    def _open(self, kind: HoldKind, headline: str, sections: dict[str, list[str]], **details: Any) -> None:
        arguments = self.call.approved or self.arguments.given
        sections = sections | self.describe(arguments) | {"Attempts": self.call.attempts.log}
        details |= {
            "arguments": arguments.shown,
            "data_schema": None if self.undoes else self.spec.returns,
            "is_secret": self.spec.sensitive,
            "undo": "call" if self.undoes else "",
        }
        holds.open_hold(self.scope, kind, headline, sections, **details)

    async def _ask(self) -> None:
        scope = self.scope
        question = as_text(
            (await load_data(scope, self.arguments.given, "the question")).get("question") or ""
        )
        if not question.strip() and scope.agent:
            raise NothingDone("Error: give a `question`")
        headline = f"`{scope.agent or scope.state.chain.team}` asks: {question}"
        sections = {"It was given": describe_input(scope, scope.frames[-1].args) if scope.agent else []}
        holds.open_hold(
            scope,
            "question",
            headline,
            sections,
            arguments=self.arguments.given.shown,
            data_schema=holds.ANY_ANSWER,
        )

    async def _act_on_hold(self, waiting: HoldState, entry: OpenEntry) -> ToolReply | None:
        """Wait for the answer to the call's hold, and do as it says."""
        scope, call, kind = self.scope, self.call, waiting.hold.kind
        try:
            answer = await holds.await_answer(scope)
            if kind == "approval" and answer.decision != "approve":
                decline(self, answer)
            holds.raise_if_rejected(scope, answer)
        except Stopped:
            if kind == "in_doubt":
                scope.warn(f"`{self.spec.name}` at `{scope.path}` may or may not have acted")
            raise
        if kind == "question" and call.answered is not None:
            questions.keep_answer(call, waiting.subject, answer)
            return None
        if waiting.late is not None:
            if waiting.late.fault and not waiting.late.fault.may_have_acted:
                entry.note_nothing_done()
            return self._handle_reply(waiting.late, "", entry)
        if kind == "in_doubt" and (unconfirmed := scope.state.journal.unconfirmed.get(waiting.subject)):
            unconfirmed.note_decision(answer.decision)
        if self.spec.acts and (kind == "in_doubt" or answer.decision == "resolve"):
            scope.state.journal.effects.note(self.spec.name, scope.path, answer.decision == "resolve")
        if answer.decision == "resolve":
            reply = ToolReply(result=Value.of(answer.data))
            if kind == "question":
                record(scope, self.spec, self.facts_with(answer), reply)
            return reply
        if answer.arguments and not await take_correction(self, answer.arguments, entry):
            return None
        call.hold_id = answer.hold_id
        if answer.decision == "retry":
            call.attempts = call.attempts.renewed()
        if kind == "in_doubt":
            # The attempt's chain, since after a reset this may be an answer that the run before has acted on.
            call.cleared_in = call.attempted_in or revision1.chain_of(waiting.subject)
            entry.note_nothing_done()
        return None
