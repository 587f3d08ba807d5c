"""Finds what is wrong with a task's chains, from the ledger alone."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Literal

import orjson

from retinue.analytics.database import Database
from retinue.analytics.signing import is_signed
from retinue.schemas.base import Frozen
from retinue.schemas.ledger.event import Event

Problem = Literal[
    "changed", "removed", "inserted", "reordered", "cut_off", "deleted", "unsigned", "terminated"
]

# The server hashes the payloads, so that they need not be sent. The salt's length is checked, since a longer
# one could hide a part of a payload.
_ROWS = """
SELECT * EXCEPT (payload),
    length(salt) = 32 AND lower(hex(SHA256(concat(salt, payload)))) = payload_hash AS payload_is_whole,
    payload = '' AND salt = '' AS is_erased,
    (spent_input, spent_output, ifNull(spent_usd, -1)) = (
        JSONExtractUInt(facts, 'input_tokens'), JSONExtractUInt(facts, 'output_tokens'),
        ifNull(JSONExtract(facts, 'cost_usd', 'Nullable(Float64)'), -1)
    ) AS spend_is_true
FROM event_log FINAL WHERE trace_id IN {ids:Array(String)}
"""


class Finding(Frozen):
    """The first problem found in one chain."""

    trace_id: str
    chain_id: str
    seq: int
    problem: Problem
    detail: str


@dataclass(frozen=True)
class Row:
    event: Event
    """The event, without its payload."""
    payload_is_whole: bool
    is_erased: bool
    spend_is_true: bool
    signature: str


Chains = dict[str, list[Row]]


def chains_of(events: Iterable[Event]) -> Chains:
    """Group one trace's events, which have their payloads, into chains."""
    chains: Chains = defaultdict(list)
    for event in sorted(events, key=lambda event: event.seq):
        is_whole = event.own_payload_hash() == event.payload_hash
        chains[event.chain_id].append(Row(event, is_whole, is_erased=False, spend_is_true=True, signature=""))
    return chains


async def read_chains(database: Database, trace_ids: Sequence[str]) -> dict[str, Chains]:
    """The rows of each trace and chain, in the order of `seq`."""
    traces: dict[str, Chains] = {trace_id: defaultdict(list) for trace_id in trace_ids}
    for row in sorted(await database.rows(_ROWS, {"ids": trace_ids}), key=lambda row: row["seq"]):
        # An unknown `kind` is tampering to report, so it must not fail validation.
        event = Event(**row | {"at": row["at"] + "Z", "kind": "warning", "payload": ""})
        found = Row(
            event.model_copy(update={"kind": row["kind"]}),
            row["payload_is_whole"],
            row["is_erased"],
            row["spend_is_true"],
            row["signature"],
        )
        traces.setdefault(event.trace_id, defaultdict(list))[event.chain_id].append(found)
    return traces


def findings_in(
    chains: Chains, keys: Sequence[str], expired_before: datetime | None, *, unfinished: bool
) -> Iterator[Finding]:
    """The first problem of each chain. In an `unfinished` task, events may still arrive, in any order."""
    for rows in chains.values():
        faults = list(_find_altered(rows, keys, expired_before))
        # An altered event also makes the one before it seem misplaced.
        faults += [fault for fault in _find_misplaced(rows) if not faults or fault[0] + 1 < faults[0][0]]
        faults += [] if unfinished else _find_absent(rows)
        if faults:
            seq, problem, detail = min(faults, key=lambda fault: fault[0])
            yield finding_on(rows[0].event, problem, detail, seq=seq)
        if not (faults or unfinished):
            yield from _broken_references(rows, chains)


def finding_on(event: Event, problem: Problem, detail: str, **place: str | int) -> Finding:
    known = event.model_dump(include={"trace_id", "chain_id", "seq"})
    return Finding(**known | place, problem=problem, detail=detail)


def describe_event(event: Event) -> str:
    return f"`{event.kind}`" + (event.path and f" at `{event.path}`")


_Fault = tuple[int, Problem, str]


def _find_altered(rows: list[Row], keys: Sequence[str], expired_before: datetime | None) -> Iterator[_Fault]:
    places = {row.event.hash: place for place, row in enumerate(rows, 1)}
    linked = {row.event.prev_hash for row in rows}
    taken = [row.event.seq for row in rows]
    shared = {seq for seq, following in pairwise(taken) if seq == following}
    for row in rows:
        event = row.event
        if event.seq in shared and event.hash not in linked:
            yield event.seq, "inserted", f"a second event has this number: {describe_event(event)}"
        elif event.own_hash() != event.hash:
            nearby = {places.get(event.prev_hash, 0) + 1, *range(max(event.seq - 100, 1), event.seq + 100)}
            was = next(
                (seq for seq in nearby if event.model_copy(update={"seq": seq}).own_hash() == event.hash),
                None,
            )
            if was is None:
                yield event.seq, "changed", f"{describe_event(event)} does not match its hash"
            else:
                yield (
                    min(was, event.seq),
                    "reordered",
                    f"{describe_event(event)} was event {was}, and is now {event.seq}",
                )
            return
        elif not (row.payload_is_whole or (row.is_erased and expired_before and event.at < expired_before)):
            yield event.seq, "changed", f"the payload of {describe_event(event)} does not match its hash"
        elif not row.spend_is_true:
            yield event.seq, "changed", f"the spend of {describe_event(event)} does not match its facts"
        elif keys and not is_signed(event.hash, row.signature, keys):
            yield event.seq, "unsigned", f"{describe_event(event)} is not signed with any of the keys"


def _find_misplaced(rows: list[Row]) -> Iterator[_Fault]:
    hashes = {(row.event.seq, row.event.hash) for row in rows}
    for before, row in pairwise(rows):
        event = row.event
        if before.event.is_seal and event.seq > before.event.seq:
            yield event.seq, "inserted", f"{describe_event(event)} comes after the chain's end"
        elif event.seq == before.event.seq + 1 and (before.event.seq, event.prev_hash) not in hashes:
            yield (
                before.event.seq,
                "changed",
                f"{describe_event(before.event)} is not what the next event followed",
            )


def _find_absent(rows: list[Row]) -> Iterator[_Fault]:
    present, last = {row.event.seq for row in rows}, rows[-1].event
    if (gap := next((seq for seq in range(1, len(present) + 1) if seq not in present), None)) is not None:
        yield gap, "removed", "the chain has a gap here"
    elif not last.is_seal:
        yield last.seq + 1, "cut_off", f"the chain stops after {describe_event(last)}, and has no end"


def _broken_references(rows: list[Row], chains: Chains) -> Iterator[Finding]:
    """Check the references between chains.

    A parent names the end of each child's chain, and a reset names the chain that it left.
    """
    for event in (row.event for row in rows if row.event.kind in ("team_returned", "task_reset")):
        try:
            facts = orjson.loads(event.facts)
            chain_id = str(facts.get("chain_id") or facts.get("from_chain_id") or "")
            seq = int(facts.get("seq") or facts.get("from_seq") or 0)
        except (ValueError, TypeError, AttributeError):
            yield finding_on(event, "changed", f"the facts of {describe_event(event)} make no sense")
            continue
        if not (chain_id and seq):
            continue
        if not chains.get(chain_id):
            yield finding_on(
                event,
                "deleted",
                f"{describe_event(event)} names a chain that is gone",
                chain_id=chain_id,
                seq=1,
            )
        elif any(row.event.seq == seq for row in chains[chain_id]) and facts.get(
            "head", event.prev_hash
        ) not in (row.event.hash for row in chains[chain_id]):
            yield finding_on(
                event, "changed", f"it is not what {describe_event(event)} saw", chain_id=chain_id, seq=seq
            )
