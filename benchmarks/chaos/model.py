"""A model server that fails one request in five, and keeps its own log."""

import asyncio
import random
import re
from collections import Counter
from dataclasses import dataclass, field

from aiohttp import web

from retinue.testing import Call, Reply
from retinue.testing.wire import openai_body

FAULTS = ("429", "500", "hang", "cut", "garbage", "prose")
_FAULT_RATE = 0.2


@dataclass
class FaultyModel:
    seed: int
    requests: Counter[str] = field(default_factory=Counter)
    """By the id in `X-Retinue-Request`."""
    billed: Counter[str] = field(default_factory=Counter)
    """Tokens, by task."""
    faults: Counter[str] = field(default_factory=Counter)
    _asked: Counter[str] = field(default_factory=Counter)

    async def start(self) -> tuple[web.AppRunner, str]:
        app = web.Application()
        app.add_routes([web.post("/v1/chat/completions", self._answer)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner, f"http://127.0.0.1:{runner.addresses[0][1]}/v1"

    async def _answer(self, http: web.Request) -> web.Response:
        text = await http.text()
        task = re.findall(r"task-\d+", text)[0]
        self.requests[http.headers["X-Retinue-Request"]] += 1
        self._asked[task] += 1
        dice = random.Random(f"{self.seed} {task} {self._asked[task]}")
        fault = dice.choice(FAULTS) if dice.random() < _FAULT_RATE else ""
        self.faults[fault] += 1
        if fault in ("429", "500"):
            return web.json_response({"error": {"message": "not now"}}, status=int(fault))

        tokens = (len(text) // 8, dice.randint(50, 200))
        self.billed[task] += sum(tokens)
        await asyncio.sleep(3600 if fault == "hang" else dice.random() * 0.3)
        if fault == "cut" and http.transport is not None:
            http.transport.abort()
        if fault == "garbage":
            return web.Response(body=dice.randbytes(200), content_type="application/json")
        # A clerk whose answer was refused books again, as a careless model would.
        last = (await http.json())["messages"][-1]
        books = http.headers["X-Retinue-Agent"] == "clerk" and last["role"] != "tool"
        said = "Let me think about that." if fault == "prose" else '{"ok": true}'
        reply = Reply(calls=[Call("book")], tokens=tokens) if books else Reply(said, tokens=tokens)
        return web.json_response(openai_body(reply, "m", 1))
