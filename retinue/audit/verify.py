"""Verifies tasks: each chain by itself, and then against Temporal's histories."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from pydantic import Field
from temporalio.client import Client

from retinue.analytics.chains import (
    Chains,
    Finding,
    Problem,
    describe_event,
    finding_on,
    findings_in,
    read_chains,
)
from retinue.analytics.database import Database
from retinue.analytics.writer import Writer
from retinue.audit.histories import RunHistory, RunName, read_runs
from retinue.audit.retention import RETENTION_ID, horizon
from retinue.audit.termination import owed_by
from retinue.schemas.base import Mutable
from retinue.schemas.bus import BROADCAST_TYPE
from retinue.schemas.envelope import WORKFLOW_TYPE
from retinue.schemas.errors import RetinueError
from retinue.schemas.ledger.event import Event
from retinue.schemas.payloads.calls import late_delivery_id
from retinue.schemas.payloads.child_protocol import CHILD_MEMO
from retinue.schemas.payloads.coordination import coordinator_id

_TASKS_AT_ONCE = 16
_LISTED_IDS = 50_000
_LISTED_FINDINGS = 1000

_NAMES_A_TASK = "trace_id != '' AND isValidUTF8(trace_id)"
_TRACE_IDS = f"""
SELECT DISTINCT trace_id FROM event_log
WHERE {_NAMES_A_TASK} AND trace_id > {{after:String}} AND ({{since:Int64}} = 0 OR at >= {{since:Int64}})
ORDER BY trace_id LIMIT {{limit:UInt64}}
"""
_INVALID_IDS = f"SELECT trace_id, chain_id, seq FROM event_log FINAL WHERE NOT ({_NAMES_A_TASK}) LIMIT 100"
_ALTERED_VALUES = """
SELECT hash FROM stored_values FINAL WHERE ({id:String} = '' OR hash IN (
    SELECT arrayJoin(extractAll(concat(facts, payload), '"stored":"([0-9a-f]+)"'))
    FROM event_log WHERE trace_id = {id:String}
)) AND lower(hex(SHA256(data))) != hash LIMIT 100
"""


class Verification(Mutable):
    tasks: int = 0
    events: int = 0
    witnessed: int = 0
    """The number of tasks whose histories Temporal still has."""
    signed: bool
    """Whether signatures were checked."""
    restored: int = 0
    findings: list[Finding] = Field(default_factory=list)
    """The first finding of each chain, for up to 1,000 chains."""

    @property
    def ok(self) -> bool:
        return not self.findings


@dataclass
class _TaskHistories:
    """What Temporal's histories hold for one task."""

    runs: list[RunHistory]
    owed: dict[str, Event] = field(default_factory=dict)
    """The events that terminated runs did not deliver, by hash."""
    left_by_reset: set[str] = field(default_factory=set)
    """The chains that a reset has left behind. It is not a fault if the sweeper has not ended them yet."""

    @property
    def confirmed(self) -> dict[str, Event]:
        return {key: run.events[key] for run in self.runs for key in run.confirmed}


async def verify(
    temporal: Client,
    database: Database,
    keys: Sequence[str],
    id: str | None,
    since: datetime | None,
    *,
    repair: bool,
) -> Verification:
    report = Verification(signed=bool(keys))
    async for batch in _batches(temporal, database, id, since or datetime.fromtimestamp(0, UTC)):
        # Temporal is read first, so any event that it shows as delivered is in the rows that are read next.
        all_histories = await asyncio.gather(*(_read_histories(temporal, runs) for runs in batch.values()))
        traces = await read_chains(database, list(batch))
        has_erased = any(
            row.is_erased for chains in traces.values() for rows in chains.values() for row in rows
        )
        expired_before = await horizon(database, keys) if has_erased else None
        for trace_id, histories in zip(batch, all_histories, strict=True):
            chains = traces[trace_id]
            # A worker starts the `Delivery` of an outcome that comes after its task, so no history names it.
            late = [key for key, rows in chains.items() if rows and rows[0].event.kind == "tool_call"]
            if late and histories.runs:
                histories.runs += await read_runs(temporal, [(late_delivery_id(key), None) for key in late])
            if repair and (missing := list(_missing(histories.confirmed | histories.owed, chains))):
                if not keys and any(row.signature for rows in chains.values() for row in rows):
                    raise RetinueError(f"`{trace_id}` is signed; set RETINUE_LEDGER_KEY to repair it")
                await Writer(database, keys).write(missing, at_once=True)
                report.restored += len(missing)
                chains = (await read_chains(database, [trace_id]))[trace_id]
            if id is not None and not (chains or histories.runs):
                raise RetinueError(f"neither the ledger nor Temporal has a task whose trace_id is `{id}`")
            if batch[trace_id]:
                report.tasks += 1
                report.witnessed += bool(histories.runs)
            report.events += sum(map(len, chains.values()))
            report.findings += _findings(chains, histories, keys, expired_before)[
                : _LISTED_FINDINGS - len(report.findings)
            ]
    for row in await database.rows(_INVALID_IDS) if id is None else ():
        report.findings.append(Finding(**row, problem="inserted", detail="no task can have this id"))
    for row in await database.rows(_ALTERED_VALUES, {"id": id or ""}):
        detail = f"the stored value {row['hash']} does not match its hash"
        report.findings.append(
            Finding(trace_id=id or "", chain_id="", seq=0, problem="changed", detail=detail)
        )
    return report


async def _batches(
    temporal: Client, database: Database, id: str | None, since: datetime
) -> AsyncIterator[dict[str, list[RunName]]]:
    """Every task that the ledger or Temporal has, with its runs."""
    query = f"WorkflowType IN ('{WORKFLOW_TYPE}', '{BROADCAST_TYPE}') AND StartTime >= '{since.isoformat()}'"
    if id is not None:
        query += " AND WorkflowId = '" + id.replace("\\", "\\\\").replace("'", "\\'") + "'"
    listed: defaultdict[str, list[RunName]] = defaultdict(list)
    async for run in temporal.list_workflows(query):
        is_part = run.parent_id if run.workflow_type == BROADCAST_TYPE else CHILD_MEMO in await run.memo()
        if not is_part:
            listed[run.id].append((run.id, run.run_id))

    def in_batches(ids: list[str]) -> Iterator[dict[str, list[RunName]]]:
        for start in range(0, len(ids), _TASKS_AT_ONCE):
            # A coordinator's history is endless, and each of its events is a chain of its own.
            yield {
                trace_id: []
                if trace_id.startswith((coordinator_id(""), RETENTION_ID)) and trace_id not in listed
                else [(trace_id, None), *listed.pop(trace_id, ())]
                for trace_id in ids[start : start + _TASKS_AT_ONCE]
            }

    parameters = {"after": "", "since": int(since.timestamp()), "limit": _LISTED_IDS}
    while id is None and (ids := [row["trace_id"] for row in await database.rows(_TRACE_IDS, parameters)]):
        parameters["after"] = ids[-1]
        for batch in in_batches(ids):
            yield batch
    for batch in in_batches(list(listed) if id is None else [id]):
        yield batch


async def _read_histories(temporal: Client, runs: list[RunName]) -> _TaskHistories:
    histories = _TaskHistories(await read_runs(temporal, runs))
    for run in histories.runs:
        if run.state in ("terminated", "reset"):
            owed = await owed_by(run, histories.runs)
            histories.owed |= {event.hash: event for event in owed}
            histories.left_by_reset |= {event.chain_id for event in owed if run.state == "reset"}
    return histories


def _missing(events: dict[str, Event], chains: Chains) -> Iterator[Event]:
    present = {row.event.hash for rows in chains.values() for row in rows}
    return (
        event for event in sorted(events.values(), key=lambda event: event.seq) if event.hash not in present
    )


def _findings(
    chains: Chains, histories: _TaskHistories, keys: Sequence[str], expired_before: datetime | None
) -> list[Finding]:
    unfinished = any(run.state == "running" for run in histories.runs)
    owed = [
        event for event in _missing(histories.owed, chains) if event.chain_id not in histories.left_by_reset
    ]
    open_ended = histories.left_by_reset | {event.chain_id for event in owed}
    found = [
        finding
        for finding in findings_in(chains, keys, expired_before, unfinished=unfinished)
        if not (finding.chain_id in open_ended and finding.problem in ("removed", "cut_off", "deleted"))
    ]
    for event in _missing(histories.confirmed, chains):
        detail = f"Temporal's history has {describe_event(event)}, and the ledger does not"
        found.append(finding_on(event, _how_lost(event, chains), detail))
        if len(found) > _LISTED_FINDINGS:
            break
    found += [
        finding_on(event, "terminated", "its workflow was terminated before it delivered this")
        for event in owed
    ]
    if histories.runs and not unfinished:
        found += _chains_without_history(chains, histories)
    first: dict[str, Finding] = {}
    for finding in sorted(found, key=lambda finding: finding.seq):
        first.setdefault(finding.chain_id, finding)
    return list(first.values())


def _how_lost(event: Event, chains: Chains) -> Problem:
    if not (seqs := [row.event.seq for row in chains.get(event.chain_id, ())]):
        return "deleted"
    return "changed" if event.seq in seqs else "cut_off" if event.seq > seqs[-1] else "removed"


def _chains_without_history(chains: Chains, histories: _TaskHistories) -> Iterator[Finding]:
    """Chains that are in no history, although they began after the oldest run that Temporal still has."""
    in_histories = {event.chain_id for run in histories.runs for event in run.events.values()}
    in_histories |= {event.chain_id for event in histories.owed.values()}
    oldest = min(run.history.events[0].event_time.ToDatetime(UTC) for run in histories.runs)
    # A child that closed long before its parent may have left Temporal first.
    returned_facts = "".join(
        row.event.facts
        for chain_id in in_histories
        for row in chains.get(chain_id, ())
        if row.event.kind == "team_returned"
    )
    for chain_id, (first, *rest) in ((key, rows) for key, rows in chains.items() if rows):
        may_expire = first.event.kind in ("notice", "delivery") or chain_id in returned_facts
        # A client records feedback, so no history has it. Its one event seals its chain.
        is_feedback = first.event.kind == "feedback" and not rest
        if chain_id not in in_histories and first.event.at >= oldest and not (may_expire or is_feedback):
            yield finding_on(first.event, "inserted", "no history in Temporal has this chain")
