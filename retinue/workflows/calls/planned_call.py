"""What is known of a tool call before its first attempt, and the request that follows from that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from retinue.schemas.hold import Answer
from retinue.schemas.ledger.facts import ToolCalled
from retinue.schemas.payloads.calls import ToolRequest
from retinue.schemas.payloads.journal import Write
from retinue.schemas.secrets import MASKED
from retinue.schemas.team_file.agent import Grant
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.values.value import Value, digest
from retinue.workflows.calls.arguments import Arguments
from retinue.workflows.calls.tool_attempts import call_facts
from retinue.workflows.holds.summaries import describe_call
from retinue.workflows.memory import anchors
from retinue.workflows.memory.access import access_for
from retinue.workflows.state.frames import Call
from retinue.workflows.state.journal import Work
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import evaluate, load_data


class NothingDone(Exception):
    """An agent's call is known to have changed nothing, so the agent is told why and goes on."""


class Declined(NothingDone):
    pass


@dataclass(frozen=True)
class PlannedCall:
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
    """Set if the call is this write's undo."""
    is_for_code: bool = False
    """A function takes the result as data, as a `tool` step does, and not as a model would be shown it."""

    @property
    def undo(self) -> str | None:
        """Nothing undoes an undo, or what `finally` does."""
        is_last = self.scope.is_undo or self.scope.state.outcome is not None
        return None if is_last else (self.grant and self.grant.undo) or self.spec.undo

    @property
    def fork_warning(self) -> str:
        """Why a fork needs an approval for this call, or "" if it needs none."""
        if (mode := self.scope.state.mode).skips(self.spec) or self.undoes:
            return ""
        if self.spec.acts and self.spec.name in mode.acted:
            return f"`{mode.fork_of}`, or another fork, has called this tool, so this may do the same AGAIN."
        if self.spec.acts and self.scope.approval in mode.acted:
            return f"The approval before this call was given for `{mode.fork_of}`."
        return ""

    @property
    def caution(self) -> str:
        return self.scope.caution if self.spec.acts and not self.undoes else ""

    @property
    def more_facts(self) -> dict[str, Any]:
        facts = {"undo": self.undo, "undoes": self.undoes and self.undoes.path}
        if (asked := self.arguments.asked) is not None:
            facts["asked"] = MASKED if self.spec.sensitive else asked.shown
        return {name: fact for name, fact in facts.items() if fact is not None}

    def facts_with(self, answer: Answer) -> ToolCalled:
        return call_facts(self.spec, self.arguments.given) | {"attempt": 1, "hold_id": answer.hold_id}

    def describe(self, arguments: Value) -> dict[str, list[str]]:
        sections = describe_call(self.scope, self.spec, arguments, self.undo)
        if (write := self.undoes) is None:
            return sections
        undone = [f"{write.summarize().call} at `{write.path}`", "`reject` leaves that standing."]
        return {"This call is the undo of": undone} | sections

    async def build_request(self) -> ToolRequest:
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
            idempotency_key=await self.idempotency_key(),
            # Once a task has changed something, it has to see the change.
            cache=spec.cache and (0 if "write" in scope.state.tool_use else spec.cache),
            access=access_for(scope, spec),
            embedding=scope.definition.embedding if spec.layer else None,
            pinning=self.arguments.pinning,
            is_for_an_agent=bool(scope.agent) and not self.is_for_code and scope.state.revision > 1,
            private=scope.state.private,
            is_covered=bool(scope.approval) and spec.acts and not spec.layer and scope.state.revision > 1,
        )

    async def idempotency_key(self) -> str:
        scope, spec = self.scope, self.spec
        if self.undoes is not None:
            return digest("undo", self.undoes.identity)[:32]
        if spec.key is None:
            return digest(scope.state.chain.task_id, scope.path, self.position)[:32]
        meant = await self.arguments.normalized_or_given()
        value = await evaluate(scope, "{{ args[key] | default(none) }}", args=meant, key=Value.of(spec.key))
        # A model may write an id as a number one time and as text the next.
        return digest(scope.state.chain.tenant, spec.name, str(value.shown))[:32]
