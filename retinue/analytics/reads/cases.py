"""Reads past tasks and rounds from the ledger as cases for an evaluation."""

import re
from collections import Counter, defaultdict
from typing import Any

import orjson

from retinue.analytics.database import Database
from retinue.schemas.ledger.feedback import GOOD_SCORE, Rating
from retinue.schemas.secrets import MASKED
from retinue.schemas.values.value import as_text

EARLIER_MESSAGES = "earlier_messages"
"""The key under which a case has the messages that came before its input."""

_TASKS_AT_ONCE = 200
_EVENTS = """
SELECT task_id, kind, facts, payload,
    if(kind = 'feedback', JSONExtractUInt(facts, 'round'), toUInt64OrZero(extract(path, '[0-9]+'))) AS round
FROM events WHERE kind IN {kinds:Array(String)} AND trace_id IN {ids:Array(String)} ORDER BY at, seq
"""
# An earlier message has it as text, with its quotes escaped. The reference to an image or a document stays usable.
_LARGE_VALUE = re.compile(r'\{\\?"bytes\\?":\d+,\\?"stored\\?":')
_ANSWERED = ("answer", "chat", "question")

_Events = dict[tuple[str, int], dict[str, Any]]
"""One task's newest event of each kind and round. The task itself is round 0."""


class Cases(list[dict[str, Any]]):
    def __init__(self) -> None:
        super().__init__()
        self.left_out = Counter[str]()


class _NoCase(Exception):
    pass


async def cases_of(database: Database, tasks: list[dict[str, Any]], rating: Rating | None) -> Cases:
    """`tasks` are rows of the view, the newest first. The cases come the oldest first."""
    cases, tasks = Cases(), tasks[::-1]
    kinds = ["task_started", "task_ended", "feedback", *(["round_started", "round_ended"] if rating else [])]
    for start in range(0, len(tasks), _TASKS_AT_ONCE):
        batch, events = tasks[start : start + _TASKS_AT_ONCE], defaultdict[str, _Events](dict)
        for row in await database.rows(_EVENTS, {"kinds": kinds, "ids": [it["trace_id"] for it in batch]}):
            parsed = {name: orjson.loads(row[name] or "{}") for name in ("facts", "payload")}
            own, key = events[row["task_id"]], (row["kind"], row["round"])
            # A later rating replaces the score, and keeps a right answer unless it has one of its own.
            if row["kind"] == "feedback" and "expected" in (earlier := own.get(key, {}).get("payload", {})):
                parsed["payload"].setdefault("expected", earlier["expected"])
            own[key] = parsed
        for task in batch:
            own = events[task["task_id"]]
            for round in _rated(own, rating) if rating else [0]:
                try:
                    if "expected" not in (case := _case_of(task, own, round)) and rating is None:
                        raise _NoCase("rated bad")
                    cases.append(case)
                except _NoCase as reason:
                    cases.left_out[str(reason)] += 1
    return cases


def _rated(events: _Events, rating: Rating) -> list[int]:
    scores = {round: event["facts"]["score"] for (kind, round), event in events.items() if kind == "feedback"}
    return sorted(round for round, score in scores.items() if (score >= GOOD_SCORE) == (rating == "good"))


def _case_of(task: dict[str, Any], events: _Events, round: int) -> dict[str, Any]:
    def body(kind: str, number: int) -> dict[str, Any]:
        if (kind, number) not in events:
            raise _NoCase("not ended")
        if not (payload := events[kind, number]["payload"]):
            raise _NoCase("expired")
        return dict(payload)

    if task["trial"]:
        raise _NoCase("a trial")
    if not round and events.get(("task_started", 0), {}).get("facts", {}).get("conversation"):
        raise _NoCase("a whole conversation")
    unit = "round" if round else "task"
    case, feedback = {"input": body(f"{unit}_started", round)["input"]}, events.get(("feedback", round))
    earlier = list(body("task_started", 0).get("history", ()))
    for number in range(1, round):
        earlier.append({"role": "user", "text": as_text(body("round_started", number)["input"])})
        if (ended := body("round_ended", number))["kind"] in _ANSWERED:
            earlier.append({"role": "assistant", "text": as_text(ended["data"])})
    case |= {EARLIER_MESSAGES: earlier} if earlier else {}
    # A bad answer is never the one to expect.
    if feedback is None or feedback["facts"]["score"] >= GOOD_SCORE:
        case["expected"] = (ended := body(f"{unit}_ended", round))["data"]
        is_answer = ended.get("status") == "success" or ended.get("kind") in _ANSWERED
        if feedback is not None and not (is_answer or "expected" in feedback["payload"]):
            raise _NoCase("no answer")
    if feedback is not None:
        case |= feedback["payload"] | {"trace_id": task["trace_id"]}
    if MASKED in (text := as_text(case)) or _LARGE_VALUE.search(text):
        raise _NoCase("masked" if MASKED in text else "stored apart")
    return case
