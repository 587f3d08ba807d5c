"""A call's arguments, as they were given and as the tool would take them."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from temporalio import workflow

from retinue.schemas.errors import Failure
from retinue.schemas.payloads.calls import Fault, Pinning, ToolReply
from retinue.schemas.payloads.computations import Adapt, Join, NormalizeArguments
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.values.value import Value, digest
from retinue.workflows.budget.leases import give_back
from retinue.workflows.memory.access import access_for
from retinue.workflows.policy.retry import next_poll_time
from retinue.workflows.policy.writes import signature_of
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import join_values

_LONGEST_WAIT_IN_FINALLY = timedelta(minutes=10)


@dataclass
class Arguments:
    """Normalizing lets a call be recognised, and judged the same, however a model words it.

    Only the tool's own code can do that, so it takes a local activity. Arguments that are stored, or that
    have images or documents, take an ordinary one, which can wait out an outage of ClickHouse.
    """

    scope: Scope
    spec: ToolSpec
    given: Value
    signature: str = ""
    asked: Value | None = None
    """What was given before an approver corrected it."""
    _reply: ToolReply | None = None

    @property
    def pinning(self) -> Pinning | None:
        is_sent = self.scope.state.revision > 1
        return Pinning(effect=self.spec.effect, parameters=self.spec.parameters) if is_sent else None

    async def normalize(self) -> ToolReply:
        """The arguments as the tool would get them, or why it would not take them."""
        scope, spec = self.scope, self.spec
        is_revision_1 = scope.state.revision == 1
        if self._reply is None or is_revision_1:
            request = NormalizeArguments(tool=spec.name, arguments=self.given, pinning=self.pinning)
            if is_revision_1 or self.given.ref or spec.takes_files or scope.sub_team:
                self._reply = await scope.compute(request, ToolReply, f"read the arguments of {spec.name}")
            else:
                self._reply = await scope.compute_locally(request, ToolReply)
            if self._reply and (fault := self._reply.fault) and fault.kind == "unserved":
                await self.await_worker(fault)
        assert self._reply is not None
        return self._reply

    async def await_worker(self, fault: Fault) -> None:
        """Wait until some worker has the tool as the task has pinned it."""
        scope, name = self.scope, self.spec.name
        scope.record_wait("worker", f"`{name}` needs a worker that has it as pinned: {fault.message}")
        await give_back(scope)
        # Nothing stops an undo or `finally`, neither a cancel nor the deadline, so its wait needs an end of its own.
        is_bounded, since = scope.is_undo or scope.state.outcome is not None, workflow.now()
        request = NormalizeArguments(
            tool=name, arguments=self.given, pinning=self.pinning, waits=not is_bounded
        )
        summary = f"wait for a worker that has {name}"
        while True:
            if is_bounded:
                await scope.sleep_until(
                    next_poll_time(since, workflow.now(), 30, 0), f"{scope.path}: {summary}"
                )
            self._reply = reply = await scope.compute(request, ToolReply, summary, is_stoppable=True)
            if reply.fault is None or reply.fault.kind != "unserved":
                return
            if workflow.now() - since >= _LONGEST_WAIT_IN_FINALLY:
                raise Failure("tool_error", f"no worker has `{name}` as pinned: {reply.fault.message}")

    async def correct(self, correction: dict[str, Any]) -> None:
        """The signature stays, so whoever asks for the same call again gets the result of the corrected one."""
        self.asked = self.given if self.asked is None else self.asked
        self.given = await join_values(self.scope, Join(mappings=[self.asked, Value.of(correction)]))
        self._reply = None

    async def normalized_or_given(self) -> Value:
        reply = await self.normalize()
        return self.given if reply.fault else reply.result

    async def sign(self) -> str:
        return self.signature or self.sign_as(await self.normalized_or_given())

    def sign_as(self, meant: Value) -> str:
        self.signature = signature_of(self.spec, meant)
        if self.scope.state.revision > 1 and (access := access_for(self.scope, self.spec)):
            # Two agents who write the same entry to shelves of their own make two different writes.
            self.signature = digest(self.signature, access.shelf.owner)[:24]
        return self.signature


async def arguments_for(scope: Scope, spec: ToolSpec, given: Value) -> Value:
    """The part of a value that a tool takes."""
    if given.ref is None:
        return Value.of(spec.arguments_from(given.data))
    adapted: Value = await scope.compute(Adapt(value=given, spec=spec), Value)
    return adapted
