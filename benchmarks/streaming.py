"""How long the first text of an answer takes from the model to an HTTP caller, with many streams at once."""

import asyncio
import json
import random
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from statistics import median, quantiles

import aiohttp
import typer
from aiohttp import web

from benchmarks.stage import Stage, staged
from retinue.testing import Reply
from retinue.testing.wire import openai_body, openai_stream

_WORDS = 100
_WORD_SECONDS = 0.025
_STREAM = {"Accept": "text/event-stream"}

app = typer.Typer()


@dataclass
class PacedModel:
    """It thinks for half a second, and then writes 40 words a second."""

    first_sent: dict[str, float] = field(default_factory=dict)

    async def answer(self, http: web.Request) -> web.StreamResponse:
        question = re.findall(r"question-[\d-]+", await http.text())[-1]
        body = openai_body(Reply(" ".join(["word"] * _WORDS), tokens=(100, _WORDS)), "m", 1)
        opening, *events = b"".join(openai_stream(body)).split(b"\n\n")[:-1]
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(http)
        await stream.write(opening + b"\n\n")
        await asyncio.sleep(0.5)
        self.first_sent[question] = time.monotonic()
        for event in events:
            await stream.write(event + b"\n\n")
            await asyncio.sleep(_WORD_SECONDS)
        return stream


Ask = Callable[[str], Awaitable[aiohttp.ClientResponse]]


async def measure(name: str, model: PacedModel, askers: list[Ask], rounds: int) -> None:
    delays, gaps = [], []

    async def talk(caller: int, ask: Ask) -> None:
        await asyncio.sleep(random.Random(caller).uniform(0, 3))
        for round in range(rounds + 1):
            question, arrivals, text = f"question-{caller}-{round}", [], ""
            async with await ask(question) as reply:
                async for line in reply.content:
                    if line.startswith(b"data: ") and (event := json.loads(line[6:]))["kind"] == "text":
                        arrivals.append(time.monotonic())
                        text += event["text"]
            assert text.split() == ["word"] * _WORDS, text
            # The first round warms the processes up.
            if round:
                delays.append((arrivals[0] - model.first_sent[question]) * 1000)
                gaps.append((arrivals[-1] - arrivals[0]) / max(len(arrivals) - 1, 1) * 1000)

    await asyncio.gather(*(talk(*it) for it in enumerate(askers)))
    print(
        f"{name}: the first text after {median(delays):.0f} ms at the median, and {quantiles(delays, n=20)[18]:.0f} ms "
        f"at the 95th percentile, in {len(delays)} answers; more text every {median(gaps):.0f} ms"
    )


async def retinue_askers(
    stage: Stage, http: aiohttp.ClientSession, model_url: str, streams: int
) -> list[Ask]:
    (file := stage.folder / "team.yaml").write_text(
        f"{{team: desk, providers: {{p: {{base_url: '{model_url}'}}}}, llm: 'p:m', "
        "agents: [{name: a}], flow: [{agent: a}]}"
    )
    await stage.serve("retinue", "worker", file)
    headers = {"Authorization": f"Bearer {await stage.client.create_token('bench', 'app')}"}
    _, said = await stage.spawn_until(r"is at (\S+)\n", "retinue", "serve", "--port", 0)

    async def conversation() -> Ask:
        async with http.post(f"{said[1]}/api/conversations", json={"team": "desk"}, headers=headers) as reply:
            url = f"{said[1]}/api/conversations/{(await reply.json())['id']}/messages"
        return lambda question: http.post(url, json={"input": question}, headers=headers | _STREAM)

    return [await conversation() for _ in range(streams)]


@app.command()
def peer(model_url: str) -> None:
    """Serve a Pydantic AI agent, which runs in the process that answers HTTP."""
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(OpenAIChatModel("m", provider=OpenAIProvider(base_url=model_url, api_key="none")))

    async def answer(http: web.Request) -> web.StreamResponse:
        question, stream = await http.text(), web.StreamResponse()
        await stream.prepare(http)
        async with agent.run_stream(question) as run:
            async for text in run.stream_text(delta=True, debounce_by=None):
                await stream.write(f"data: {json.dumps({'kind': 'text', 'text': text})}\n\n".encode())
        return stream

    async def serve() -> None:
        print(f"Serving at {await _listen('/', answer)}", flush=True)
        await asyncio.Event().wait()

    asyncio.run(serve())


@app.callback(invoke_without_command=True)
def main(context: typer.Context, streams: int = 20, rounds: int = 10) -> None:
    async def bench() -> None:
        model = PacedModel()
        model_url = f"{await _listen('/v1/chat/completions', model.answer)}/v1"
        async with staged() as stage, aiohttp.ClientSession(raise_for_status=True) as http:
            await measure("Retinue", model, await retinue_askers(stage, http, model_url, streams), rounds)
            _, said = await stage.spawn_until(
                r"Serving at (\S+)\n", "benchmarks.streaming", "peer", model_url
            )
            await measure("Pydantic AI", model, [lambda it: http.post(said[1], data=it)] * streams, rounds)

    if context.invoked_subcommand is None:
        asyncio.run(bench())


async def _listen(path: str, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]) -> str:
    server = web.Application()
    server.router.add_post(path, handler)
    await (runner := web.AppRunner(server, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return f"http://127.0.0.1:{runner.addresses[0][1]}"


app()
