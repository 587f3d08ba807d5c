"""Chats that are streamed over HTTP, by callers who connect again whenever a stream is cut."""

import asyncio
from collections import Counter, defaultdict
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from benchmarks.chaos.person import writes_in
from benchmarks.chaos.scene import Scene, Violations, insist
from retinue import Envelope, RetinueError
from retinue.testing.replies import Request

_TEAM = "chaos-stream"
# Each kill of a worker or of the console should meet an open stream, and more would starve two cores.
_STREAMS = 6
_WORDS = 40


@dataclass
class _Log:
    """What the caller of one message has been shown."""

    texts: list[str] = field(default_factory=list)
    """Its screen after each event."""
    response: dict[str, Any] = field(default_factory=dict)


class Streams:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._logs: dict[str, _Log] = {}
        self._said: defaultdict[str, list[str]] = defaultdict(list)
        """Each text that the model has begun to send for a message."""
        self._counts = Counter[str]()
        self._room = asyncio.Semaphore(_STREAMS)
        scene.model.parts["narrator"] = self._narrator

    async def run(self, task: str) -> Envelope:
        call = partial(self._scene.console.call, "POST")
        new = partial(call, "/conversations", json={"team": _TEAM}, headers={"Idempotency-Key": task})
        id = (await insist(new))[1]["id"]
        async with self._room:
            for number in range(1, 4):
                message = self._scene.person.subjects[id] = f"{task}/{number}"
                self._logs[message] = _Log()
                await insist(partial(self._follow, id, message, number))
        await insist(partial(call, f"/conversations/{id}/end"))
        return await insist((await self._scene.client.task(id)).result)

    async def violations(self) -> Violations:
        stamped = Counter(it.task for it in writes_in(self._scene.person.writes) if it.tool == "stamp")
        rows = await self._scene.client.sql(
            "SELECT JSONExtractString(payload, 'input') AS message FROM events "
            "WHERE kind = 'round_started' AND team = {team:String}",
            {"team": _TEAM},
        )
        rounds = Counter(row["message"] for row in rows)
        ended = {it: log for it, log in self._logs.items() if it.partition("/")[0] in self._scene.endings}
        return {
            "a streamed message makes one round": [it for it in ended if rounds[it] != 1 or not stamped[it]],
            "a stream shows only the start of one attempt": [
                f"{message}: {text!r}"
                for message, log in self._logs.items()
                for text in log.texts
                if not any(said.startswith(text) for said in ["", *self._said[message]])
            ],
            "a stream ends with the recorded answer": [
                f"{message}: {log.texts[-1]!r}"
                for message, log in ended.items()
                if log.texts[-1] != (log.response["data"] or "")
            ],
        }

    def figures(self) -> dict[str, int]:
        return {"messages": len(self._logs), **self._counts}

    async def _follow(self, id: str, message: str, number: int) -> None:
        """It cannot know whether a message arrived before the cut, so it sends it again with its id."""
        log, text, body = self._logs[message], "", {"input": message, "id": f"m{number}"}
        try:
            async with aclosing(self._scene.console.stream(f"/conversations/{id}/messages", body)) as events:
                async for event in events:
                    text = (
                        ""
                        if event["kind"] == "discard"
                        else text + event.get("text", "") * (event["kind"] == "text")
                    )
                    self._counts["discards"] += event["kind"] == "discard"
                    log.texts.append(text)
                    if event["kind"] == "end":
                        log.response = event["result"]
                        self._counts["failed rounds"] += log.response["kind"] != "answer"
                        return
            raise RetinueError("the stream was cut")
        except RetinueError:
            self._counts["streams cut in mid-text"] += bool(text)
            raise

    def _narrator(self, request: Request) -> str:
        said = self._said[request.input.rpartition("\n")[2]]
        said.append(" ".join(f"{len(said)}.{number}" for number in range(_WORDS)))
        return said[-1]
