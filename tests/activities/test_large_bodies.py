"""Each outside server that a worker reads answers with 600 MiB, and is cut off long before the end."""

import asyncio
import gzip
import tracemalloc
import zlib
from contextlib import nullcontext, suppress

import httpx2
import orjson
import pytest
from aiohttp import web
from rig import until

from retinue.http_limits import BodyTooLarge, limited
from retinue.memory.embedders import Embedder, EmbedderError
from retinue.schemas.limits import MIB
from retinue.schemas.team_file.definition import Embedding
from retinue.schemas.team_file.llm import Provider
from retinue.schemas.team_file.mcp import McpServer
from retinue.teams.tools.mcp.connection import Connection, ServerError

# What the sockets between the two ends can hold, beyond what was read.
IN_TRANSIT_MIB = 40


class Flood:
    def __init__(self):
        self.url, self.status, self.is_compressed = "", 200, False
        self.sent_mib = []
        """For each reply, before compression."""

    async def answer(self, request):
        await request.read()
        response = web.StreamResponse(status=self.status, headers={"Content-Type": "application/json"})
        first = block = b"x" * MIB
        if self.is_compressed:
            response.headers["Content-Encoding"] = "gzip"
            # After a full flush, a block stands alone, so it can be repeated.
            packer = zlib.compressobj(wbits=31)
            first, block = (packer.compress(b"x" * MIB) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
        await response.prepare(request)
        self.sent_mib.append(0)
        number = len(self.sent_mib) - 1
        with suppress(ConnectionError):
            for chunk in [first, *[block] * 599]:
                await response.write(chunk)
                self.sent_mib[number] += 1
        return response

    def was_cut_off(self, limit_mib):
        """A compressed body fits in the sockets whole, so for that one only the reader's error can tell."""
        return self.is_compressed or max(self.sent_mib) < limit_mib + IN_TRANSIT_MIB


@pytest.fixture
async def listen():
    runners = []

    async def start(handler):
        app = web.Application()
        app.router.add_post("/{path:.*}", handler)
        runners.append(runner := web.AppRunner(app, shutdown_timeout=1))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}"

    # The simulator would skip to a timeout whenever a socket is full.
    with getattr(asyncio.get_running_loop(), "real_time", nullcontext)():
        yield start
    await asyncio.gather(*(runner.cleanup() for runner in runners))


@pytest.fixture
async def flood(listen):
    flood = Flood()
    flood.url = await listen(flood.answer)
    return flood


def team_on(api, url):
    return f"providers: {{scripted: {{api: {api}, base_url: '{url}'}}}}\nflow: [{{agent: a}}]"


@pytest.mark.parametrize(
    ("api", "is_compressed"),
    [
        pytest.param("openai", False, marks=pytest.mark.services),
        ("vllm", True),
        ("anthropic", False),
        ("anthropic", True),
    ],
)
async def test_a_models_reply_is_cut_off_charged_and_not_asked_for_again(flood, rig, api, is_compressed):
    flood.is_compressed = is_compressed
    envelope = await rig.run(team_on(api, flood.url))
    assert (envelope.error.code, len(flood.sent_mib), flood.was_cut_off(8)) == ("too_large", 1, True)
    assert "sent over 8 MiB" in envelope.error.message
    assert envelope.meta.tokens > 0


@pytest.mark.parametrize(("api", "status", "tries"), [("openai", 503, 3), ("anthropic", 400, 1)])
async def test_a_models_error_is_cut_off_and_its_status_still_counts(flood, rig, api, status, tries):
    flood.status = status
    envelope = await rig.run(team_on(api, flood.url))
    assert (envelope.error.code, len(flood.sent_mib), flood.was_cut_off(8)) == ("model_error", tries, True)
    assert (f"HTTP {status}" in envelope.error.message, envelope.meta.tokens) == (True, 0)


@pytest.mark.parametrize(("status", "said"), [(200, "sent over 32 MiB"), (400, "code: 400")])
async def test_an_embedder_is_cut_off(flood, tmp_path, status, said):
    flood.status = status
    embedder = Embedder(Embedding(provider=Provider(base_url=flood.url), name="e"), tmp_path)
    with pytest.raises(EmbedderError, match=said):
        await embedder.vectors(["a cat"])
    assert flood.was_cut_off(32)


async def test_an_mcp_server_is_cut_off(flood, listen, tmp_path):
    async def serve(request):
        message = await request.json()
        if message["method"] == "tools/call":
            return await flood.answer(request)
        if message["method"] != "initialize":
            return web.Response(status=400 if "id" in message else 202)
        about = {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "serverInfo": {"name": "s", "version": "1"},
        }
        return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": about})

    connection = Connection("bank", McpServer(url=await listen(serve)), tmp_path)
    with pytest.raises(ServerError, match="sent over 64 MiB"):
        await connection.call("look", "read", arguments={}, meta=None)
    await connection.close()
    assert flood.was_cut_off(64)


async def test_a_webhook_is_cut_off(flood, rig):
    await rig.held(f"holds: {{notify: '{flood.url}'}}\nflow: [{{approval: Go}}]")
    assert await until(lambda: rig.column("notices", "outcome")) == ["sent"]
    assert flood.was_cut_off(0)


async def test_a_compressed_body_is_never_in_memory_whole(flood):
    flood.is_compressed = True
    async with limited(httpx2.AsyncClient(), MIB) as client:
        tracemalloc.start()
        try:
            with pytest.raises(BodyTooLarge):
                await client.post(flood.url)
            assert tracemalloc.get_traced_memory()[1] < 20 * MIB
        finally:
            tracemalloc.stop()


async def test_a_compressed_body_at_the_limit_arrives_whole(listen):
    body = orjson.dumps(list(range(100_000)))

    async def serve(_request):
        return web.Response(body=gzip.compress(body, 1), headers={"Content-Encoding": "gzip"})

    async with limited(httpx2.AsyncClient(), len(body)) as client:
        assert (await client.post(await listen(serve))).content == body
