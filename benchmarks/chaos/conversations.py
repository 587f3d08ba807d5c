"""Conversations of a few rounds, whose callers lose patience or lose replies, and so send messages again."""

import asyncio
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from benchmarks.chaos.person import writes_in
from benchmarks.chaos.scene import Scene, Violations, insist
from retinue import Envelope
from retinue.client.conversations import Conversation
from retinue.schemas.conversation import Response
from retinue.testing.replies import Request

_TEAM = "chaos-talk"
_STATES = ("red", "green", "amber")
# A conversation opens no hold when the model has used up its attempts. The round fails, and changes nothing.
_MODEL_FAILURES = ("model_error", "timeout", "invalid_output")


@dataclass(frozen=True)
class _Asked:
    """What the model had before it when it gave an answer."""

    message: str
    state: str
    answers: list[str]
    edition: int


class Conversations:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._replies: dict[str, dict[str, list[Response]]] = {}
        """For each conversation and each of its messages in order, every reply that the caller got."""
        self._asked: dict[str, _Asked] = {}
        """By the answers, which all differ."""
        self._oldest_editions: dict[str, int] = {}
        """By message, the oldest that any worker had when it was first sent."""
        self._resent = 0
        scene.model.parts["keeper"] = self._keeper

    async def run(self, task: str) -> Envelope:
        dice, replies = self._scene.dice(task, "talk"), self._replies.setdefault(task, {})
        chat = await insist(lambda: self._scene.client.converse(_TEAM, id=task))
        for number in range(1, dice.randint(3, 4) + 1):
            message = self._scene.person.subjects[task] = f"{task}/{number}"
            self._oldest_editions[message] = self._scene.workers.oldest_edition
            # Temporal goes on counting an update whose caller has gone, and allows only ten.
            [callers], seconds = dice.choices([0, 1, 10], [5, 4, 1]), dice.uniform(0, 0.3)
            await asyncio.gather(*(self._give_up_on(chat, message, seconds) for _ in range(callers)))
            replies[message] = [await chat.say(message, id=message)]
        # As if one reply had been lost, and that were noticed late.
        message = self._scene.person.subjects[task] = dice.choice(list(replies))
        self._resent += 1
        replies[message].append(await chat.say(message, id=message))
        return await insist(chat.end)

    async def violations(self) -> Violations:
        stamped, recorded = defaultdict(list), defaultdict(list)
        for tool, message, *_ in writes_in(self._scene.person.writes):
            if tool == "stamp":
                stamped[message.partition("/")[0]].append(message)
        for row in await self._scene.client.sql(
            "SELECT trace_id, JSONExtractString(payload, 'input') AS message FROM events "
            "WHERE kind = 'round_started' ORDER BY seq"
        ):
            recorded[row["trace_id"]].append(row["message"])
        ended = {task: replies for task, replies in self._replies.items() if task in self._scene.endings}
        return {
            "each conversation succeeds": self._scene.failures(ended),
            "each message makes one round, in order": [
                f"{task}: stamped {stamped[task]}, recorded {recorded[task]}"
                for task, replies in ended.items()
                if recorded[task] != list(replies)
                or stamped[task] != [message for message, got in replies.items() if not has_failed(got[0])]
            ],
            "each message has one reply, which is its own": [
                f"{message}: {[(it.round, it.kind, it.data or it.error) for it in got]}"
                for replies in ended.values()
                for number, (message, got) in enumerate(replies.items(), 1)
                if not self._is_one_reply(number, message, got)
            ],
            "state is kept across rounds": [
                message for replies in ended.values() for message in self._forgetful(replies)
            ],
            "a round has a definition that is being served": [
                f"{it.message}: edition {it.edition}"
                for it in self._asked.values()
                if it.edition < self._oldest_editions[it.message]
            ],
        }

    def figures(self) -> dict[str, int]:
        firsts = [got[0] for replies in self._replies.values() for got in replies.values()]
        return {
            "conversations": len(self._replies),
            "messages": len(firsts),
            "sent again": self._resent,
            "rounds that the model failed": sum(map(has_failed, firsts)),
        }

    async def _give_up_on(self, chat: Conversation, message: str, after_seconds: float) -> None:
        self._resent += 1
        with suppress(TimeoutError):
            await asyncio.wait_for(chat.say(message, id=message), after_seconds)

    def _is_one_reply(self, number: int, message: str, got: list[Response]) -> bool:
        first, asked = got[0], self._asked.get(got[0].data)
        is_its_own = has_failed(first) or (asked is not None and asked.message == message)
        return is_its_own and first.round == number and all(it == first for it in got)

    def _forgetful(self, replies: dict[str, list[Response]]) -> list[str]:
        """The messages for which the model was not shown its state, or its answer to the one before."""
        found, before, failures = [], [], 0
        for message, (reply, *_) in replies.items():
            failures += has_failed(reply)
            if asked := self._asked.get(reply.data):
                state = _STATES[(reply.round - 1 - failures) % len(_STATES)]
                if asked.state != state or not set(before) <= set(asked.answers):
                    found.append(f"{message}: {asked}")
                before = [reply.data]
        return found

    def _keeper(self, request: Request) -> Any:
        [state] = re.findall(r"Your state is (\w+)", request.input)
        answer, message = f"answer-{len(self._asked)}", re.findall(r"task-\d+/\d+", request.input)[-1]
        [edition] = re.findall(r"Edition (\d+)", request.text)
        self._asked[answer] = _Asked(message, state, re.findall(r"answer-\d+", request.text), int(edition))
        return {"text": answer, "action": "turn", "state": _STATES[(_STATES.index(state) + 1) % len(_STATES)]}


def has_failed(reply: Response) -> bool:
    return reply.error is not None and reply.error.code in _MODEL_FAILURES
