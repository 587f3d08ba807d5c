"""How a run gets its state: from the caller's request, from its parent, or from the run before."""

import base64
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import pydantic_core
from pydantic import Field, ValidationError
from temporalio import workflow
from temporalio.common import RawValue

from retinue.schemas.base import Frozen, first_fault
from retinue.schemas.bus import Header
from retinue.schemas.envelope import NEW_ID_MEMO, EarlierMessage, Priority, TaskRequest
from retinue.schemas.errors import Failure
from retinue.schemas.limits import DEFAULT_TASK_TOKENS, KIB, MIB, in_units
from retinue.schemas.payloads.calls import Identify, Pin, Pinned
from retinue.schemas.payloads.child_protocol import ChildInput, RunMode
from retinue.schemas.payloads.computations import Fetch
from retinue.schemas.payloads.fork import STRESS_TRIALS
from retinue.schemas.payloads.history import History
from retinue.schemas.payloads.journal import Writes
from retinue.schemas.secrets import Secrets
from retinue.schemas.team_file.budget import Budget
from retinue.schemas.team_file.definition import Definition
from retinue.schemas.values.value import NONE, Value
from retinue.workflows.context import history, revision1
from retinue.workflows.policy.budget import BudgetAccount
from retinue.workflows.runtime.chain import Chain
from retinue.workflows.runtime.scheduler import Scheduler, execute_locally
from retinue.workflows.state.conversation import ConversationState
from retinue.workflows.state.frames import Track
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.task_state import TaskState
from retinue.workflows.state.values import store_value
from retinue.workflows.undo import leftovers

_PART_BYTES = 768 * KIB
_STATE_BYTES = 32 * MIB
_USAGE = 'start a task with one argument, {"input": ...}'


class Resume(Frozen):
    """The second argument of a continued run: the state, or the stored parts of a large one."""

    state: TaskState | None = None
    parts: list[Value] = Field(default_factory=list)


class NewTask(NamedTuple):
    state: TaskState
    input: Any
    refusal: Failure | None
    """What is wrong with the request. A refused task is recorded too."""
    pinned: Pinned
    history: list[EarlierMessage]
    operator: str
    """Who has asked for it, if it is an undo."""


async def create_state(arguments: Sequence[RawValue]) -> NewTask:
    try:
        request, refusal = _parse_request(arguments), None
    except Failure as failure:
        request, refusal = TaskRequest(input=None), failure
    pin = Pin(
        input=request.input,
        model=request.model,
        is_conversation=bool(request.conversation or request.undo),
        asks_for_a_permit=request.is_a_test,
        checks_id=_may_repeat_a_task(),
    )
    pinned = await execute_locally(pin, Pinned)
    definition = parse_definition(pinned.definition, pinned.revision)
    if refusal is None and pinned.input_error:
        refusal = Failure(pinned.input_error.code, pinned.input_error.message)
    if request.trial in STRESS_TRIALS and not pinned.has_permit:
        refusal = Failure("invalid_input", f"only `retinue stress` can start the trial `{request.trial}`")
        request = request.model_copy(update={"trial": "dry"})
    info = workflow.info()
    chain = Chain(
        trace_id=info.workflow_id,
        task_id=info.original_execution_run_id,
        team=definition.team.name,
        tenant=request.tenant,
        chain_id=pinned.run_id,
        secret=pinned.secret,
    )
    state = _new_state(
        definition, pinned.version, chain, request.priority, request.header, DEFAULT_TASK_TOKENS
    )
    state.revision = pinned.revision
    if request.conversation:
        state.conversation = ConversationState(may_be_failed=pinned.has_permit, model=request.model)
        state.history = History() if state.revision > 1 else None
    elif request.history and state.revision > 1:
        state.history = history.of_earlier_messages(request.history, definition)
    state.streams, state.private = request.stream, request.private
    chain.secrets.adopt(request.secrets or Secrets())
    state.mode, state.batch = RunMode(trial=request.trial), request.batch
    if (fork := request.fork) is not None:
        state.mode = RunMode(
            trial=request.trial, fork_of=fork.of, root=fork.root, case=fork.case, acted=fork.acted
        )
        state.reuse, state.journal.effects = fork.reuse, fork.effects
        state.journal.undone = dict.fromkeys(fork.undone_keys, "undone")
        state.journal.sharers = {key: [fork.of] for key in fork.standing_keys}
    if request.undo is not None:
        state.mode = RunMode(trial=request.trial, undo_of=request.undo.of, root=request.undo.root)
        state.private = request.undo.private | request.private
        leftovers.take_over(state, request.undo)
    if refusal is None and (seconds := state.seconds_allowed) is not None and seconds <= 0:
        refusal = Failure("timeout", "the deadline of its message passed before a worker saw it")
    return NewTask(
        state, request.input, refusal, pinned, request.history, request.undo.by if request.undo else ""
    )


async def create_child_state(argument: RawValue) -> TaskState:
    """A child task's state. Its parent has already pinned its definition and checked its input."""
    given = ChildInput.model_validate_json(argument.payload.data)
    definition, rework = given.definition, given.context.rework
    ids = given.model_dump(include={"trace_id", "task_id", "tenant", "secret"})
    chain = Chain(**ids, team=definition.team.name, chain_id=await execute_locally(Identify(), str))
    state = _new_state(definition, given.version, chain, given.priority, given.header, None)
    state.parent, state.track.previous = given.context, given.input
    state.names |= rework.names if rework else {"input": given.input}
    state.revision, state.history = given.revision, given.history
    state.journal.inherited = given.earlier_writes or Writes()
    state.journal.undone, state.journal.sharers = given.undone, given.sharers
    # The parent asks about a reset of its own.
    state.reset_confirmed_in = chain.chain_id if definition.has_undo and not state.was_reset else ""
    parent = workflow.info().parent
    assert parent is not None
    state.was_reset |= given.was_reset or given.parent_run_id not in ("", parent.run_id)
    state.private = given.private
    state.as_of, state.tool_use, state.mode = given.as_of, given.tool_use, given.mode
    chain.secrets.adopt(given.secrets)
    return state


def _new_state(
    definition: Definition,
    version: str,
    chain: Chain,
    priority: Priority,
    header: Header | None,
    default_tokens: int | None,
) -> TaskState:
    team = definition.team
    chain.secrets.fields = list(definition.secret_fields)
    return TaskState(
        definition=definition,
        version=version,
        priority=priority,
        created_at=workflow.info().workflow_start_time,
        started_at=workflow.now(),
        header=header,
        chain=chain,
        account=BudgetAccount(
            owner="the task" if default_tokens else f"the sub-team `{team.name}`",
            budget=Budget(tokens=team.budget.tokens or default_tokens, usd=team.budget.usd),
        ),
        agent_accounts={
            agent.name: BudgetAccount(owner=f"`{agent.name}`", budget=agent.budget)
            for agent in definition.agents.values()
        },
        names={"header": Value.of(header.model_dump(mode="json"))} if header else {},
        track=Track(previous=NONE),
        was_reset=_is_rerun(chain.chain_id),
    )


async def restore_state(argument: RawValue) -> TaskState:
    resume = Resume.model_validate_json(argument.payload.data)
    state = resume.state
    if state is None:
        scheduler = Scheduler(urgent=False)
        parts = [
            await scheduler.execute(Fetch(value=part), Value, seconds=60, summary="restore the task's state")
            for part in resume.parts
        ]
        state = TaskState.model_validate_json(b"".join(base64.b64decode(part.data) for part in parts))
    if _is_rerun(run_id := await execute_locally(Identify(), str)):
        state.was_reset = True
        state.chain.branch(run_id, workflow.now())
    return state


async def pack_state(scope: Scope, snapshot: bytes) -> Resume:
    """The argument for the next run, given the state as JSON."""
    if len(snapshot) <= MIB:
        return Resume(state=scope.state)
    limit = revision1.STATE_BYTES if scope.state.revision == 1 else _STATE_BYTES
    if len(snapshot) > limit:
        raise Failure("too_large", f"the task's state is over {in_units(limit)}, which is the limit")
    pieces = (snapshot[start : start + _PART_BYTES] for start in range(0, len(snapshot), _PART_BYTES))
    return Resume(
        parts=[
            await store_value(scope, base64.b64encode(piece).decode(), seals=bool(scope.state.private))
            for piece in pieces
        ]
    )


@lru_cache(maxsize=32)
def parse_definition(definition: str, revision: int) -> Definition:
    """Parse a pinned definition. The result is immutable, so a worker's tasks share one."""
    parsed = Definition.model_validate_json(definition)
    return revision1.apply_defaults(parsed) if revision == 1 else parsed


def _may_repeat_a_task() -> bool:
    """Whether the id may be an earlier task's. A run that Temporal starts for a reset, a retry or a cron is meant."""
    info = workflow.info()
    is_temporals = bool(info.continued_run_id) or info.run_id != info.original_execution_run_id
    return not (is_temporals or NEW_ID_MEMO in info.raw_memo)


def _is_rerun(run_id: str) -> bool:
    """Whether the run was reset to its very start, or started again by a client's retry policy."""
    info = workflow.info()
    return run_id != info.original_execution_run_id or info.attempt > 1


def _parse_request(arguments: Sequence[RawValue]) -> TaskRequest:
    if len(arguments) != 1:
        raise Failure("invalid_input", f"the workflow was given {len(arguments)} arguments; {_USAGE}")
    try:
        data = pydantic_core.from_json(arguments[0].payload.data, allow_inf_nan=False)
        request = TaskRequest.model_validate(data)
    except ValidationError as invalid:
        raise Failure("invalid_input", f"the argument is wrong ({first_fault(invalid)}); {_USAGE}") from None
    except ValueError as error:
        raise Failure("invalid_input", f"the argument is not usable JSON ({error}); {_USAGE}") from None
    return request.within_limits()
