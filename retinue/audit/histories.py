"""Reads events from Temporal's histories. Each reached the ledger as an activity's input, so a history has it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import orjson
from temporalio.api.common.v1 import Payloads
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowHistory
from temporalio.converter import DataConverter
from temporalio.service import RPCError, RPCStatusCode

from retinue.schemas.bus import BROADCAST_TYPE
from retinue.schemas.envelope import WORKFLOW_TYPE
from retinue.schemas.errors import RetinueError
from retinue.schemas.ledger.event import Event
from retinue.schemas.payloads.calls import Deliver, ModelRequest, ToolRequest
from retinue.schemas.payloads.functions import RelayedCall
from retinue.temporal.encryption import ENCODING, NO_KEY

State = Literal["running", "closed", "terminated", "reset"]
RunName = tuple[str, str | None]
"""A workflow's id and a run's id. None means the newest run."""

_ACTIVITIES_WITH_EVENTS = (
    Deliver.activity,
    ModelRequest.activity,
    RelayedCall.activity,
    ToolRequest.activity,
)
_ENDINGS: dict[str, State] = {
    **dict.fromkeys(["completed", "failed", "canceled", "continued_as_new"], "closed"),
    **dict.fromkeys(["terminated", "timed_out"], "terminated"),
}


@dataclass
class RunHistory:
    """One run's history, and the events found in it."""

    history: WorkflowHistory
    run_id: str
    state: State
    converter: DataConverter
    events: dict[str, Event] = field(default_factory=dict)
    confirmed: set[str] = field(default_factory=set)
    """The hashes of the events that ClickHouse has acknowledged."""
    relatives: list[RunName] = field(default_factory=list)

    @property
    def workflow_type(self) -> str:
        return self.history.events[0].workflow_execution_started_event_attributes.workflow_type.name


@dataclass
class _Batches:
    """The batches of events that a run sent with its activities.

    A batch is a list of hashes, and is named by the last.
    """

    by_name: dict[str, list[str]] = field(default_factory=dict)
    by_activity: dict[int, list[list[str]]] = field(default_factory=dict)


async def read_runs(client: Client, runs: Iterable[RunName]) -> list[RunHistory]:
    """Read these runs, the runs before and after each, and those of every workflow that worked for them."""
    found: dict[str, RunHistory] = {}
    queue, requested = list(runs), set[RunName]()
    while queue:
        if (name := queue.pop()) in requested or name[1] in found:
            continue
        requested.add(name)
        try:
            run = await _read_run(client, *name)
        except RPCError as error:
            if error.status not in (RPCStatusCode.NOT_FOUND, RPCStatusCode.INVALID_ARGUMENT):
                raise
        else:
            found[run.run_id] = run
            queue += run.relatives
    return list(found.values())


async def _read_run(client: Client, workflow_id: str, run_id: str | None) -> RunHistory:
    run_id = run_id or (await client.get_workflow_handle(workflow_id).describe()).run_id
    handle = client.get_workflow_handle(workflow_id, run_id=run_id)
    history = await handle.fetch_history()
    ending = str(history.events[-1].WhichOneof("attributes"))
    state = _ENDINGS.get(
        ending.removeprefix("workflow_execution_").removesuffix("_event_attributes"), "running"
    )
    run = RunHistory(history, run_id, state, client.data_converter)
    if state == "terminated":
        successor = (await handle.describe()).raw_description.workflow_extended_info.reset_run_id
        run.state = "reset" if successor else state
        run.relatives += [(workflow_id, successor)] if successor else []
    batches = _Batches()
    for event in history.events:
        await _read_history_event(run, event, batches)
    return run


async def _read_history_event(run: RunHistory, event: HistoryEvent, batches: _Batches) -> None:
    workflow_id = run.history.workflow_id
    kind = str(event.WhichOneof("attributes"))
    attributes = getattr(event, kind, None)
    if attributes is None:
        return
    match kind.removesuffix("_event_attributes"):
        case "activity_task_scheduled" if attributes.activity_type.name in _ACTIVITIES_WITH_EVENTS:
            request = await _first_payload(run, attributes.input)
            own, awaited = [event.hash for event in _collect_events(run, request)], request.get("awaited", ())
            batches.by_activity[event.event_id] = [*(batches.by_name[name] for name in awaited), own]
            batches.by_name |= dict.fromkeys(own[-1:], own)
        case "activity_task_completed" if requested := batches.by_activity.get(attributes.scheduled_event_id):
            # `deliver` returns nothing, and fails unless its one batch was inserted.
            reply = await _first_payload(run, attributes.result)
            for index in reply.get("delivered", ()) if reply else [0]:
                run.confirmed.update(requested[index])
        case "workflow_execution_started":
            if attributes.workflow_type.name == "Delivery":
                _collect_events(run, await _first_payload(run, attributes.input))
            if attributes.continued_execution_run_id:
                run.relatives.append((workflow_id, attributes.continued_execution_run_id))
        case "workflow_execution_continued_as_new":
            run.relatives.append((workflow_id, attributes.new_execution_run_id))
        case "child_workflow_execution_started":
            # A subscriber is a task of its own.
            if (run.workflow_type, attributes.workflow_type.name) != (BROADCAST_TYPE, WORKFLOW_TYPE):
                run.relatives.append(
                    (attributes.workflow_execution.workflow_id, attributes.workflow_execution.run_id)
                )


async def _first_payload(run: RunHistory, given: Payloads) -> Any:
    codec, payloads = run.converter.payload_codec, list(given.payloads[:1])
    payloads = await codec.decode(payloads) if codec else payloads
    if payloads and payloads[0].metadata.get("encoding") == ENCODING:
        raise RetinueError(NO_KEY)
    return orjson.loads(payloads[0].data) if payloads and payloads[0].data else None


def _collect_events(run: RunHistory, request: Any) -> list[Event]:
    events = [Event.model_validate(data) for data in request.get("events", ())]
    run.events |= {event.hash: event for event in events}
    return events
