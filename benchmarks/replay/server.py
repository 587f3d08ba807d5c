"""A Chat Completions server on loopback that plays recorded replies."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import orjson
from aiohttp import web

from benchmarks.replay.messages import calls_of, canonical_message, canonical_tools, pairing_error
from benchmarks.replay.playback import Playback, Request
from benchmarks.replay.usage import PrefixCache, Usage, count_tokens

MODEL = "gpt-4o"
API_KEY = "none"
"""Given no key, a client would look for one in the environment."""


@dataclass(frozen=True)
class Delays:
    model_seconds: float = 0
    tool_seconds: float = 0


NO_DELAYS = Delays()


class ModelServer:
    """Plays one conversation at a time, so that the cache's hits and the times do not depend on chance."""

    url: str
    playback: Playback

    def __init__(self, delays: Delays) -> None:
        self._delays = delays
        self._cache = PrefixCache()
        self._answered = 0

    async def result_of(self, name: str, arguments: dict[str, Any]) -> str:
        await asyncio.sleep(self._delays.tool_seconds)
        return self.playback.result_of(name, arguments)

    async def complete(self, request: web.Request) -> web.Response:
        body = orjson.loads(await request.read())
        await asyncio.sleep(self._delays.model_seconds)
        if body.get("stream"):
            return self._refuse("this server does not stream")
        if error := pairing_error(body["messages"]):
            return self._refuse(error)
        if (reply := self.playback.next_reply()) is None:
            return self._refuse(
                f"the round has no further reply, after {canonical_message(body['messages'][-1])!r:.120}"
            )
        tools = canonical_tools(body.get("tools") or [])
        messages = [canonical_message(it) for it in body["messages"]]
        prompt = tools + "".join(messages)
        usage = Usage(
            count_tokens(prompt), self._cache.use(prompt), count_tokens(canonical_message(reply.message))
        )
        self.playback.requests.append(logged := Request(tools, messages, reply, usage))
        self._answered += 1
        return web.json_response(_completion(logged, self._answered))

    def _refuse(self, reason: str) -> web.Response:
        self.playback.fault(f"the server refused a request: {reason}")
        error = {"message": reason, "type": "invalid_request_error", "param": "messages", "code": None}
        return web.json_response({"error": error}, status=400)


@asynccontextmanager
async def model_server(delays: Delays = NO_DELAYS) -> AsyncIterator[ModelServer]:
    server, app = ModelServer(delays), web.Application(client_max_size=64 * 2**20)
    app.add_routes([web.post("/v1/chat/completions", server.complete)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        server.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        yield server
    finally:
        await runner.cleanup()


def _completion(request: Request, number: int) -> dict[str, Any]:
    message, usage = {"content": None} | request.reply.message, request.usage
    finish = "tool_calls" if calls_of(message) else "stop"
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": 1,
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        },
    }
