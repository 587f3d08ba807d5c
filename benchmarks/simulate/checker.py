"""Holds the results and the ledger up against the logs of the model, the tools and the person."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import orjson

from benchmarks.simulate.functions import FUNCTIONS_CALLS
from benchmarks.simulate.model import ModelLog
from benchmarks.simulate.person import TOP_UP_TOKENS, Person
from benchmarks.simulate.teams import Shape
from benchmarks.simulate.tools import Tools
from benchmarks.simulate.undos import signal_violations, undo_violations
from retinue import Envelope
from retinue.analytics.chains import chains_of, findings_in
from retinue.schemas.ledger.event import Event
from retinue.schemas.stream import StreamEvent
from retinue.simulator.loop import Process

Violation = tuple[str, str]
"""A promise, and what breaks it."""

_WRITES = ("pay", "refund", "unpay")


@dataclass
class Record:
    shape: Shape
    tools: Tools
    model: ModelLog
    person: Person
    tasks: list[str]
    endings: dict[str, Envelope] = field(default_factory=dict)
    messages: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Those that each conversation has taken."""
    streams: list[list[StreamEvent]] = field(default_factory=list)
    signalled: set[str] = field(default_factory=set)
    """The tasks that have said that they have their signal."""
    unapproved: list[str] = field(default_factory=list)
    while_frozen: list[str] = field(default_factory=list)
    after_deploy: dict[str, bool] = field(default_factory=dict)
    """Whether each message was first sent when no worker had the first edition any more."""
    reset_tasks: set[str] = field(default_factory=set)
    """An abandoned run's last events reach the ledger through the sweeper, which needs real histories."""
    ended_workers: set[Process] = field(default_factory=set)
    events: list[Event] = field(default_factory=list)


def violations(record: Record) -> Iterator[Violation]:
    events = defaultdict(list)
    for event in record.events:
        events[event.trace_id].append(event)
    yield from _of_tools(record)
    yield from _of_budgets(record)
    yield from (
        ("a stream ends with the recorded answer", text) for it in record.streams if (text := _misshown(it))
    )
    for message, is_after in record.after_deploy.items():
        if is_after and "1" in record.model.editions[message]:
            yield "a conversation takes up a deploy", message
    for task in record.tasks:
        if (ending := record.endings.get(task)) is None:
            yield "a task survives", f"{task} has not ended"
            continue
        said = [
            event.facts for event in events[task] if event.kind in ("step_ended", "task_ended", "warning")
        ]
        if faulty := [text for text in [*said, str(ending.error)] if "a fault in Retinue itself" in text]:
            yield "a task survives", f"{task}: {faulty[0]}"
        if "`greet` failed" in str(ending.error):
            yield "a task survives", f"{task} met a worker without its tool"
        if len(record.model.editions[task]) > 1 and task not in record.reset_tasks:
            yield "a task keeps its definition", task
        if sum(event.kind == "task_started" for event in events[task]) > 1 and task not in record.reset_tasks:
            yield "an id starts one task", task
        yield from (("the ledger is complete", f"{task}: {gap}") for gap in _gaps(record, task, events[task]))
        yield from undo_violations(record, task, events[task])
        yield from signal_violations(record, task, events[task])


def _misshown(events: list[StreamEvent]) -> str:
    text, result = "", events[-1].result
    for event in events:
        text = "" if event.kind == "discard" else text + event.text * (event.kind == "text")
    assert result is not None
    is_an_answer = isinstance(result.data, str) and getattr(result, "kind", "answer") == "answer"
    return "" if text == (result.data if is_an_answer else "") else f"{text!r} for {result.data!r}"


def _of_tools(record: Record) -> Iterator[Violation]:
    tools, person = record.tools, record.person
    by_agents = {ref for _, ref in record.model.asked}
    asked_anew = _writes_for_earlier_messages(record.events)
    for subject, starts in tools.started.items():
        allowed = 1 + tools.refused[subject] + person.repeats_allowed[subject] + asked_anew[subject]
        # A payment that was undone may be made again, and then undone again.
        if subject[0] == "pay":
            allowed += tools.acted["unpay", subject[1]]
        elif subject[0] == "unpay":
            allowed += tools.acted["pay", subject[1]] - 1
        if subject[0] in _WRITES and starts > allowed:
            yield "no write is repeated silently", f"{subject} began {starts} times"
        # A fallback is told of the flow's writes, and may ask for one that a step has rightly made.
        is_a_steps = (subject[0], subject[1].rpartition("/")[2]) in record.shape.tool_steps | FUNCTIONS_CALLS
        if (
            subject[1] in by_agents
            and subject not in record.model.offered
            and not (is_a_steps or subject[0] == "unpay")
        ):
            yield "no tool runs without a grant", str(subject)
    yield from (("no write runs unapproved", ref) for ref in record.unapproved)
    yield from (("no frozen tool starts", ref) for ref in record.while_frozen)
    for subject, shown in person.currencies.items():
        if not tools.currencies[subject] <= shown:
            yield "what runs is what was approved", f"{subject} ran with {tools.currencies[subject]}"


def _writes_for_earlier_messages(events: list[Event]) -> Counter[tuple[str, str]]:
    """After a summary, the model may take up an earlier message again. In a new round, that is a new write."""
    messages = {
        (event.trace_id, event.path): orjson.loads(event.payload)["input"]
        for event in events
        if event.kind == "round_started"
    }
    found = set()
    for event in (event for event in events if event.kind == "tool_started"):
        facts, place = orjson.loads(event.facts), (event.trace_id, event.path.partition("/")[0])
        if place in messages and facts["arguments"]["ref"].partition("/")[0] != messages[place]:
            found.add((place, facts["tool"], facts["arguments"]["ref"]))
    return Counter((tool, ref) for _, tool, ref in found)


def _of_budgets(record: Record) -> Iterator[Violation]:
    """A reset forgets what the abandoned run has spent."""
    shape, person = record.shape, record.person
    billed = {task: tokens for task, tokens in record.model.billed.items() if task not in record.reset_tasks}
    for task, tokens in billed.items():
        if shape.task_tokens and tokens > shape.task_tokens + person.task_top_ups[task] * TOP_UP_TOKENS:
            yield "no budget is passed", f"{task} was billed {tokens} tokens"
    if (
        shape.monthly_tokens
        and sum(billed.values()) > shape.monthly_tokens + person.team_top_ups * TOP_UP_TOKENS
    ):
        yield "no budget is passed", f"the team was billed {sum(billed.values())} tokens"


def _gaps(record: Record, task: str, events: list[Event]) -> Iterator[str]:
    was_reset = task in record.reset_tasks
    yield from (finding.detail for finding in findings_in(chains_of(events), (), None, unfinished=was_reset))
    if was_reset:
        return
    calls = [orjson.loads(event.facts) for event in events if event.kind == "model_call"]
    recorded = Counter(call["request_id"] for call in calls)
    for (whose, request), times in record.model.requests.items():
        if whose == task and (times, recorded[request]) != (1, 1):
            yield f"the request {request} was made {times} times, and recorded {recorded[request]} times"
    tokens = sum(call["input_tokens"] + call["output_tokens"] for call in calls)
    if not record.model.billed[task] <= tokens == record.endings[task].meta.tokens:
        yield f"billed {record.model.billed[task]}, recorded {tokens}, reported {record.endings[task].meta.tokens}"
    begun = [orjson.loads(event.facts) for event in events if event.kind == "tool_started"]
    noted = Counter((call["tool"], call["arguments"]["ref"]) for call in begun)
    for subject, starts in record.tools.started.items():
        if _is_a_write_of(task, subject) and starts > noted[subject]:
            yield f"{subject} began {starts} times, and is recorded {noted[subject]} times"
    yield from _missing_outcomes(record, task, events)
    rounds = Counter(
        orjson.loads(event.payload)["input"] for event in events if event.kind == "round_started"
    )
    yield from (
        f"{message} made {rounds[message]} rounds"
        for message in record.messages[task]
        if rounds[message] != 1
    )


def _missing_outcomes(record: Record, task: str, events: list[Event]) -> Iterator[str]:
    """A write that ended well is recorded so, however late, if its worker has lived to say so."""
    calls = [orjson.loads(event.facts) for event in events if event.kind == "tool_call"]
    noted = Counter(
        (call["tool"], call["arguments"]["ref"])
        for call in calls
        if call["outcome"] == "ok" and call["tool"] in _WRITES
    )
    returned = Counter(
        subject
        for subject, worker in record.tools.returned
        if _is_a_write_of(task, subject) and worker not in record.ended_workers
    )
    yield from (f"{subject} ended well, and is not recorded so" for subject in returned - noted)


def _is_a_write_of(task: str, subject: tuple[str, str]) -> bool:
    return subject[0] in _WRITES and subject[1].split("/")[0].partition("-m")[0] == task
