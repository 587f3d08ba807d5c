"""A model server that fails one request in five, and keeps its own log."""

import asyncio
import json
import random
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from aiohttp import web

from retinue.testing import Reply
from retinue.testing.replies import Request, reply_to
from retinue.testing.wire import openai_body, openai_stream, ordering_fault, too_long

FAULTS = ("429", "529", "500", "hang", "cut", "garbage", "prose", "odd")
_FAULT_RATE = 0.2
_DIMENSIONS = 64
_WINDOWS = {"scholar": 1000}


@dataclass
class FaultyModel:
    seed: int
    parts: dict[str, Callable[[Request], Any]] = field(default_factory=dict)
    """What each agent replies, when there is no fault."""
    requests: Counter[str] = field(default_factory=Counter)
    """By the id in `X-Retinue-Request`."""
    requests_of: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """Those ids, by task."""
    billed: Counter[str] = field(default_factory=Counter)
    """Tokens, by task."""
    faults: Counter[str] = field(default_factory=Counter)
    _asked: Counter[str] = field(default_factory=Counter)

    async def start(self) -> tuple[web.AppRunner, str]:
        app = web.Application()
        app.add_routes([web.post("/v1/chat/completions", self._answer), web.post("/v1/embeddings", _embed)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner, f"http://127.0.0.1:{runner.addresses[0][1]}/v1"

    async def _answer(self, http: web.Request) -> web.StreamResponse:
        text = await http.text()
        task = re.findall(r"task-\d+", text)[0]
        self.requests[http.headers["X-Retinue-Request"]] += 1
        self.requests_of[task].add(http.headers["X-Retinue-Request"])
        self._asked[task] += 1
        headers = {name.lower(): value for name, value in http.headers.items()}
        request = Request(http.headers["X-Retinue-Agent"], json.loads(text), headers)
        if disorder := ordering_fault(request.body["messages"]):
            return web.json_response({"error": {"message": disorder}}, status=400)
        needed = len(text) // 8 + request.body["max_tokens"]
        if needed > (window := _WINDOWS.get(request.agent, needed)):
            return web.json_response(too_long(needed, window, is_anthropic=False), status=400)
        dice = random.Random(f"{self.seed} {task} {self._asked[task]}")
        fault = dice.choice(FAULTS) if dice.random() < _FAULT_RATE else ""
        self.faults[fault] += 1
        if fault in ("429", "529", "500"):
            return web.json_response({"error": {"message": "not now"}}, status=int(fault))

        tokens = (len(text) // 8, dice.randint(50, 200))
        self.billed[task] += sum(tokens)
        if request.body.get("stream"):
            reply = reply_to(request, self.parts[request.agent])
            assert isinstance(reply, Reply)
            return await _stream(http, openai_body(replace(reply, tokens=tokens), "m", 1), fault)
        await asyncio.sleep(3600 if fault == "hang" else dice.random() * 0.3)
        if fault == "cut" and http.transport is not None:
            http.transport.abort()
        if fault == "garbage":
            return web.Response(body=dice.randbytes(200), content_type="application/json")
        reply = reply_to(request, self.parts[request.agent])
        assert isinstance(reply, Reply)
        if fault == "prose" and not (reply.calls or request.is_summary):
            reply = Reply("Let me think about that.")
        body = openai_body(replace(reply, tokens=tokens), "m", 1)
        if fault == "odd":
            [choice] = body["choices"]
            choice["finish_reason"] = ""
            for call in choice["message"].get("tool_calls", ()):
                call["id"], call["function"]["arguments"] = None, json.loads(call["function"]["arguments"])
        return web.json_response(body)


async def _stream(http: web.Request, body: dict[str, Any], fault: str) -> web.StreamResponse:
    """It takes two seconds, so that kills meet it. A fault strikes in the middle of the text."""
    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    first, second = openai_stream(body)
    with suppress(ConnectionError):
        await stream.prepare(http)
        await stream.write(first)
        await asyncio.sleep(3600 if fault == "hang" else 2)
        if fault == "cut" and http.transport is not None:
            http.transport.abort()
        # An `odd` stream ends as if all were well, but early.
        await stream.write_eof({"garbage": b"data: {]\n\n", "odd": b""}.get(fault, second))
    return stream


async def _embed(http: web.Request) -> web.Response:
    """Texts are alike as far as they share words."""
    data = []
    for index, text in enumerate((await http.json())["input"]):
        counts = Counter(zlib.crc32(word.encode()) % _DIMENSIONS for word in re.findall(r"\w+", text))
        data.append({"index": index, "embedding": [float(counts[it]) for it in range(_DIMENSIONS)]})
    return web.json_response({"data": data})
