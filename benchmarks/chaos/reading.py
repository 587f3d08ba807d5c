"""Conversations that outgrow their model's window, so that transcripts are stored, shortened and summarised."""

import re
from collections import defaultdict
from typing import Any

from benchmarks.chaos.conversations import has_failed
from benchmarks.chaos.scene import Scene, Violations, insist
from retinue import Envelope
from retinue.testing import Call, Reply
from retinue.testing.replies import Request

_TEAM = "chaos-read"
_ROUNDS = 4
_DOCUMENT = r"task-\d+/document-\d+"


class Reading:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._messages: defaultdict[str, list[str]] = defaultdict(list)
        self._documents: defaultdict[str, set[str]] = defaultdict(set)
        """By task, those that the model has been shown."""
        self._forgotten: list[str] = []
        self._unanswered: list[str] = []
        self._summaries = 0
        scene.model.parts["scholar"] = self._scholar

    async def run(self, task: str) -> Envelope:
        self._scene.person.subjects[task] = task
        chat = await insist(lambda: self._scene.client.converse(_TEAM, id=task))
        for number in range(_ROUNDS):
            self._messages[task].append(message := f"{task}/message-{number}")
            response = await chat.say(message, id=message)
            # Only the server's own faults may fail a round, and none of those is a refusal of the request.
            if response.kind != "answer" and (not has_failed(response) or "HTTP 400" in str(response.error)):
                self._unanswered.append(f"{message}: {response.kind} {response.error}")
        return await insist(chat.end)

    async def violations(self) -> Violations:
        return {
            "a conversation goes on past its window": self._scene.failures(self._messages) + self._unanswered,
            "no compaction loses a message or a result": self._forgotten,
        }

    def figures(self) -> dict[str, int]:
        return {"conversations": len(self._messages), "summaries written": self._summaries}

    def _scholar(self, request: Request) -> Any:
        """It reads a document for each message, and is wordy. Its summaries name every document."""
        task, documents = re.findall(r"task-\d+", request.text)[0], set(re.findall(_DOCUMENT, request.text))
        if request.is_summary:
            self._summaries += 1
            return " ".join([task, *sorted(documents)])
        expected = [*self._messages[task], *self._documents[task]]
        self._forgotten += [it for it in expected if it not in request.text]
        self._documents[task] |= documents
        if request.body["messages"][-1]["role"] == "tool":
            return "Well. " * 120
        name = self._messages[task][-1].replace("message", "document")
        return Reply("Hm. " * 180, calls=[Call("locate"), Call("fetch", name=name)])
