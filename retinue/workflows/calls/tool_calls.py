"""Makes one tool call: gets its approval, retries it as far as its effect allows, and opens its holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from retinue.schemas.errors import ErrorCode, Failure
from retinue.schemas.facts import ToolCalled
from retinue.schemas.hold import Answer, HoldKind
from retinue.schemas.payloads.calls import Fault, ToolReply, ToolRequest
from retinue.schemas.payloads.journal import Write
from retinue.schemas.secrets import MASKED
from retinue.schemas.team_file.agent import Grant
from retinue.schemas.team_file.definition import HUMAN_ASK, ToolSpec
from retinue.schemas.value import Value, as_text, digest
from retinue.teams.tools.samples import sample_of
from retinue.workflows.calls import breakers, corrections, questions, resets, revision1, suspects
from retinue.workflows.calls.arguments import Arguments
from retinue.workflows.calls.journal_entries import OpenEntry, open_entry
from retinue.workflows.calls.tool_attempts import STILL_RUNNING, attempt, call_facts, fault_message, record
from retinue.workflows.calls.wait_tools import wait_as_asked
from retinue.workflows.holds import holds
from retinue.workflows.holds.summaries import describe_call, describe_input
from retinue.workflows.memory import anchors
from retinue.workflows.memory.access import access_for
from retinue.workflows.policy.attribution import cause_of
from retinue.workflows.policy.writes import Situation, Verdict, decide_call, leaves_in_doubt
from retinue.workflows.state.frames import Call
from retinue.workflows.state.journal import Work
from retinue.workflows.state.parts import HoldState
from retinue.workflows.state.scope import Scope, Stopped, load_of
from retinue.workflows.state.values import evaluate, load_data

_RESOLVE_MEANS_DONE = "`resolve` only if this was done some other way. The task then counts it as done."


class NothingDone(Exception):
    """An agent's call is known to have changed nothing, so the agent is told why and goes on."""


class Declined(NothingDone):
    pass


class NeedsAPerson(Exception):
    """A read that runs beside others has met a question. A step has one hold at a time."""


@dataclass(frozen=True)
class ToolCall:
    scope: Scope
    call: Call
    spec: ToolSpec
    arguments: Arguments
    position: tuple[str, int] | None = None
    """For an agent's call, its signature and occurrence. They stay the same over retries."""
    needs_approval: bool = False
    is_required: bool = False
    """True if the step `requires` the tool. A refused approval then ends the task, as for a `tool` step."""
    taken_over: Sequence[Work] = ()
    is_beside_others: bool = False
    grant: Grant | None = None
    undoes: Write | None = None

    async def make(self) -> ToolReply:
        scope, spec = self.scope, self.spec
        if self.call.correction:
            await self.arguments.correct(self.call.correction)
        request = await self._build_request()
        scope.state.note_use("memory" if spec.layer else "write" if spec.acts else "live")
        async with open_entry(
            scope, self.call, self.arguments, request.idempotency_key, self.taken_over, self._undo
        ) as entry:
            reply, given = None, self.arguments.given
            while reply is None:
                if self.arguments.given is not given:
                    request, given = await self._build_request(), self.arguments.given
                if entry.write is not None:
                    request = request.model_copy(update={"idempotency_key": entry.write.key})
                reply = await self._advance(request, entry)
            entry.note_result(reply)
        return reply

    @property
    def _undo(self) -> str | None:
        """Nothing undoes an undo, or what `finally` does."""
        is_last = self.scope.is_undo or self.scope.state.outcome is not None
        return None if is_last else (self.grant and self.grant.undo) or self.spec.undo

    async def _advance(self, request: ToolRequest, entry: OpenEntry) -> ToolReply | None:
        """Take the call one step on. Returns its result, or None if a hold or a retry comes next."""
        scope, spec = self.scope, self.spec
        if scope.hold is not None:
            return await self._act_on_hold(scope.hold, entry)
        if spec.name == HUMAN_ASK:
            await self._ask()
        elif (verdict := self._decide()) == "ask":
            await self._seek_approval()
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
        reply, attempt_id = await attempt(
            scope, call, spec, request, self._more_facts, is_in_doubt=is_in_doubt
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
    def _more_facts(self) -> dict[str, Any]:
        asked = (
            None
            if (given := self.arguments.asked) is None
            else MASKED
            if self.spec.sensitive
            else given.shown
        )
        facts = {"undo": self._undo, "undoes": self.undoes and self.undoes.path, "asked": asked}
        return {name: fact for name, fact in facts.items() if fact is not None}

    @property
    def _late_result(self) -> ToolReply | None:
        """What an earlier attempt has reported since it was given up."""
        return self.scope.state.journal.late_results.get(self.scope.path)

    def _decide(self) -> Verdict:
        state, call, spec = self.scope.state, self.call, self.spec
        situation = Situation(
            needs_approval=self.needs_approval or spec.approval or bool(self._fork_warning or call.approved),
            is_repeat=call.is_repeat,
            is_approved=bool(call.hold_id),
            is_dry=state.mode.skips(spec),
            is_idempotent=spec.effect != "write",
            may_have_acted=state.was_reset or call.may_have_acted,
            is_cleared=call.cleared_in == state.chain.chain_id,
        )
        return decide_call(situation)

    async def _build_request(self) -> ToolRequest:
        scope, spec, arguments = self.scope, self.spec, self.arguments.given
        scope.learn_from("", arguments, is_secret=spec.sensitive)
        if spec.layer == "case":
            await anchors.store(scope)
        if spec.layer and spec.effect != "read" and (secrets := scope.state.chain.secrets):
            arguments = Value.of(secrets.masked_fields(await load_data(scope, arguments, "the entry")))
        return ToolRequest(
            tool=spec.name,
            effect=spec.effect,
            arguments=arguments,
            timeout=spec.timeout,
            trace_id=scope.state.chain.trace_id,
            tenant=scope.state.chain.tenant,
            idempotency_key=await self._idempotency_key(),
            # Once a task has changed something, it has to see the change.
            cache=spec.cache and (0 if "write" in scope.state.tool_use else spec.cache),
            access=access_for(scope, spec),
            embedding=scope.definition.embedding if spec.layer else None,
            pinning=self.arguments.pinning,
            is_for_an_agent=bool(scope.agent) and scope.state.revision > 1,
            is_covered=bool(scope.approval) and spec.acts and not spec.layer and scope.state.revision > 1,
        )

    @property
    def _fork_warning(self) -> str:
        """Why a fork needs an approval for this call, or "" if it needs none."""
        if (mode := self.scope.state.mode).skips(self.spec) or self.undoes:
            return ""
        if self.spec.acts and self.spec.name in mode.acted:
            return f"`{mode.fork_of}`, or another fork, has called this tool, so this may do the same AGAIN."
        if self.spec.acts and self.scope.approval in mode.acted:
            return f"The approval before this call was given for `{mode.fork_of}`."
        return ""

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
        sections = sections | self._describe(arguments) | {"Attempts": self.call.attempts.log}
        details |= {
            "arguments": arguments.shown,
            "data_schema": None if self.undoes else self.spec.returns,
            "is_secret": self.spec.sensitive,
            "undo": "call" if self.undoes else "",
        }
        holds.open_hold(self.scope, kind, headline, sections, **details)

    def _describe(self, arguments: Value) -> dict[str, list[str]]:
        sections = describe_call(self.scope, self.spec, arguments, self._undo)
        if (write := self.undoes) is None:
            return sections
        undone = [f"{write.summarize().call} at `{write.path}`", "`reject` leaves that standing."]
        return {"This call is the undo of": undone} | sections

    async def _seek_approval(self, why_again: str = "") -> None:
        scope, call = self.scope, self.call
        sections = {
            "This is a fork": [*filter(None, [self._fork_warning])],
            "Why again": [why_again] * bool(why_again),
        }
        if call.approved is not None:
            meant, sections["Why again"] = call.approved, ["The tool has changed since the last approval."]
        else:
            meant = await self.arguments.normalized_or_given()
            # The secrets in an entry of memory are masked after its approval.
            if scope.state.revision > 1 and not self.spec.layer:
                call.approved = meant
        sections |= self._describe(meant)
        if scope.agent:
            ends = "The task ends, as the step requires this tool."
            sections["If rejected"] = [ends if self.is_required else "The agent is told, and goes on."]
            sections["It was given"] = describe_input(scope, scope.frames[-1].args)
        again = " AGAIN, with the same arguments as an earlier call" if self.call.is_repeat else ""
        who = f"`{scope.agent}`" if scope.agent else "the flow"
        holds.open_hold(
            scope,
            "approval",
            f"May {who} call `{self.spec.name}`{again}?",
            sections,
            arguments=meant.shown,
            correctable=corrections.schema_for(scope, call, self.spec, self.grant),
            is_secret=self.spec.sensitive and scope.state.revision > 1,
            undo="call" if self.undoes else "",
        )

    async def _take_correction(self, correction: dict[str, Any], entry: OpenEntry) -> bool:
        """Says whether the tool takes the corrected arguments. If it does not, the person is asked again."""
        call, arguments = self.call, self.arguments
        await arguments.correct(call.correction | correction)
        if fault := (normalized := await arguments.normalize()).fault:
            await arguments.correct(call.correction)
            call.approved = None
            await self._seek_approval(
                f"The tool did not take the correction: {fault_message(self.spec, fault)}"
            )
            return False
        call.correction, call.approved = call.correction | correction, normalized.result
        await entry.note_arguments(arguments.given)
        if entry.write is not None:
            entry.write.key = await self._idempotency_key()
            entry.write.correction = corrections.as_told(call.correction)
        return True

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
                self._decline(answer)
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
                record(scope, self.spec, self._facts(answer), reply)
            return reply
        if answer.arguments and not await self._take_correction(answer.arguments, entry):
            return None
        call.hold_id = answer.hold_id
        if answer.decision == "retry":
            call.attempts = call.attempts.renewed()
        if kind == "in_doubt":
            # The attempt's chain, since after a reset this may be an answer that the run before has acted on.
            call.cleared_in = call.attempted_in or revision1.chain_of(waiting.subject)
            entry.note_nothing_done()
        return None

    def _decline(self, answer: Answer) -> None:
        said = (
            "nobody approved this call in time"
            if answer.decision == "timeout"
            else "a person refused this call"
        )
        said += f": {answer.note}" if answer.note else ""
        self.scope.record("tool_call", self._facts(answer) | {"outcome": "denied", "error": said})
        if self.scope.agent and not self.is_required:
            raise Declined(f"Denied: {said}")

    def _facts(self, answer: Answer) -> ToolCalled:
        return call_facts(self.spec, self.arguments.given) | {"attempt": 1, "hold_id": answer.hold_id}

    async def _idempotency_key(self) -> str:
        scope, spec = self.scope, self.spec
        if self.undoes is not None:
            return digest("undo", self.undoes.identity)[:32]
        if spec.key is None:
            return digest(scope.state.chain.task_id, scope.path, self.position)[:32]
        meant = await self.arguments.normalized_or_given()
        value = await evaluate(scope, "{{ args[key] | default(none) }}", args=meant, key=Value.of(spec.key))
        # A model may write an id as a number one time and as text the next.
        return scope.state.journal.fresh_key(
            digest(scope.state.chain.tenant, spec.name, str(value.shown))[:32]
        )
