"""Reads events out of Temporal. Each reached the ledger as the input of an activity, so a history has it."""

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
from retinue.schemas.event import Event
from retinue.schemas.payloads.calls import Deliver, ModelRequest, ToolRequest
from retinue.temporal.encryption import ENCODING, NO_KEY

State = Literal["running", "closed", "terminated", "reset"]
RunName = tuple[str, str | None]
"""A workflow's id, and a run's. None is its newest."""

_CARRIERS = (Deliver.activity, ModelRequest.activity, ToolRequest.activity)
_ENDINGS: dict[str, State] = {
    **dict.fromkeys(["completed", "failed", "canceled", "continued_as_new"], "closed"),
    **dict.fromkeys(["terminated", "timed_out"], "terminated"),
}


@dataclass
class Witness:
    """What one run's history says."""

    history: WorkflowHistory
    run_id: str
    state: State
    converter: DataConverter
    events: dict[str, Event] = field(default_factory=dict)
    confirmed: set[str] = field(default_factory=set)
    """The hashes of those that ClickHouse has acknowledged."""
    relatives: list[RunName] = field(default_factory=list)

    @property
    def workflow_type(self) -> str:
        return self.history.events[0].workflow_execution_started_event_attributes.workflow_type.name


@dataclass
class _Rides:
    """Each ride is the hashes of its events, and is named by the last."""

    by_name: dict[str, list[str]] = field(default_factory=dict)
    by_activity: dict[int, list[list[str]]] = field(default_factory=dict)


async def witnesses(client: Client, runs: Iterable[RunName]) -> list[Witness]:
    """These runs, those before and after each, and every workflow that worked for them."""
    found: dict[str, Witness] = {}
    queue, asked = list(runs), set[RunName]()
    while queue:
        if (name := queue.pop()) in asked or name[1] in found:
            continue
        asked.add(name)
        try:
            witness = await _witness(client, *name)
        except RPCError as error:
            if error.status not in (RPCStatusCode.NOT_FOUND, RPCStatusCode.INVALID_ARGUMENT):
                raise
        else:
            found[witness.run_id] = witness
            queue += witness.relatives
    return list(found.values())


async def _witness(client: Client, workflow_id: str, run_id: str | None) -> Witness:
    run_id = run_id or (await client.get_workflow_handle(workflow_id).describe()).run_id
    handle = client.get_workflow_handle(workflow_id, run_id=run_id)
    history = await handle.fetch_history()
    ending = str(history.events[-1].WhichOneof("attributes"))
    state = _ENDINGS.get(
        ending.removeprefix("workflow_execution_").removesuffix("_event_attributes"), "running"
    )
    witness = Witness(history, run_id, state, client.data_converter)
    if state == "terminated":
        successor = (await handle.describe()).raw_description.workflow_extended_info.reset_run_id
        witness.state = "reset" if successor else state
        witness.relatives += [(workflow_id, successor)] if successor else []
    rides = _Rides()
    for event in history.events:
        await _read(witness, event, rides)
    return witness


async def _read(witness: Witness, event: HistoryEvent, rides: _Rides) -> None:
    workflow_id = witness.history.workflow_id
    kind = str(event.WhichOneof("attributes"))
    said = getattr(event, kind, None)
    if said is None:
        return
    match kind.removesuffix("_event_attributes"):
        case "activity_task_scheduled" if said.activity_type.name in _CARRIERS:
            request = await _first_of(witness, said.input)
            own, awaited = [it.hash for it in _events_in(witness, request)], request.get("awaited", ())
            rides.by_activity[event.event_id] = [*(rides.by_name[name] for name in awaited), own]
            rides.by_name |= dict.fromkeys(own[-1:], own)
        case "activity_task_completed" if asked := rides.by_activity.get(said.scheduled_event_id):
            # `deliver` returns nothing, and fails unless its one ride is in.
            reply = await _first_of(witness, said.result)
            for index in reply.get("delivered", ()) if reply else [0]:
                witness.confirmed.update(asked[index])
        case "workflow_execution_started":
            if said.workflow_type.name == "Delivery":
                _events_in(witness, await _first_of(witness, said.input))
            if said.continued_execution_run_id:
                witness.relatives.append((workflow_id, said.continued_execution_run_id))
        case "workflow_execution_continued_as_new":
            witness.relatives.append((workflow_id, said.new_execution_run_id))
        case "child_workflow_execution_started":
            # A subscriber is a task of its own.
            if (witness.workflow_type, said.workflow_type.name) != (BROADCAST_TYPE, WORKFLOW_TYPE):
                witness.relatives.append(
                    (said.workflow_execution.workflow_id, said.workflow_execution.run_id)
                )


async def _first_of(witness: Witness, given: Payloads) -> Any:
    codec, payloads = witness.converter.payload_codec, list(given.payloads[:1])
    payloads = await codec.decode(payloads) if codec else payloads
    if payloads and payloads[0].metadata.get("encoding") == ENCODING:
        raise RetinueError(NO_KEY)
    return orjson.loads(payloads[0].data) if payloads and payloads[0].data else None


def _events_in(witness: Witness, request: Any) -> list[Event]:
    events = [Event.model_validate(it) for it in request.get("events", ())]
    witness.events |= {event.hash: event for event in events}
    return events
