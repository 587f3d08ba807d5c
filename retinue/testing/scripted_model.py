"""A model server on loopback that says what a test tells it to."""

import asyncio
import threading
from collections import defaultdict, deque
from dataclasses import replace
from math import ceil
from typing import TYPE_CHECKING, Any, Self

from retinue.testing.replies import Gate, HttpReply, Reply, Request, Scripted, reply_to
from retinue.testing.responses_api import as_chat_request, responses_body, responses_stream
from retinue.testing.wire import (
    anthropic_body,
    anthropic_stream,
    openai_body,
    openai_stream,
    ordering_fault,
    too_long,
)

if TYPE_CHECKING:
    from aiohttp import web

    from retinue.teams.load import LoadedTeam

_SPOKEN = ("anthropic", "deepseek", "minimax", "ollama", "vllm")
_WRITERS = {
    "/v1/chat/completions": (openai_body, openai_stream),
    "/v1/responses": (responses_body, responses_stream),
    "/v1/messages": (anthropic_body, anthropic_stream),
}


class ScriptedModel:
    """A local model server for tests, which gives each agent the replies that you script for it.

    It speaks OpenAI's and Anthropic's APIs. Use it as `with ScriptedModel() as model`.
    """

    def __init__(self) -> None:
        self.url = ""
        self.requests: list[Request] = []
        self.input_tokens = self.output_tokens = 0
        """The tokens that this server has counted."""
        self.context_tokens: int | None = None
        """If set, the server refuses a request whose prompt and `max_tokens` add up to more."""
        self.summary: Scripted = "A summary of the earlier work."
        """The reply when the engine asks for a summary of any agent's transcript."""
        self._queued: defaultdict[str, deque[Scripted]] = defaultdict(deque)
        self._defaults: dict[str, Scripted] = {}
        self._faults: list[str] = []

    def script(self, agent: str, *replies: Scripted) -> None:
        """Queue an agent's next replies, in order.

        Each is a text, data to send as JSON, a `Call` or a list of them, a `Reply`, an `HttpReply`, or a function
        that takes the `Request` and returns one of those.
        """
        self._queued[agent].extend(replies)

    def always(self, agent: str, reply: Scripted) -> None:
        """Set the reply that an agent gets whenever `script` has none queued for it."""
        self._defaults[agent] = reply

    def requests_of(self, agent: str) -> list[Request]:
        """List the requests that an agent has made, the oldest first."""
        return [request for request in self.requests if request.agent == agent]

    @property
    def tokens(self) -> int:
        """The input and output tokens that this server has counted, together."""
        return self.input_tokens + self.output_tokens

    def assert_finished(self) -> None:
        """Assert that every request had a reply, and that every scripted reply was used."""
        unused = [f"`{agent}` never asked for {left[0]!r}" for agent, left in self._queued.items() if left]
        if faults := self._faults + unused:
            raise AssertionError("the script does not fit what happened: " + "; ".join(faults[:5]))

    def serving(self, team: "LoadedTeam") -> "LoadedTeam":
        """The team with this server in place of each provider. Models, settings and prices stay.

        An API that this server does not speak becomes Chat Completions, so a test reads every request alike.
        """
        from retinue.schemas.team_file.definition import Model
        from retinue.schemas.team_file.llm import Provider

        def redirected(model: Model) -> Model:
            own = model.provider or Provider()
            kept = own.model_dump(exclude={"base_url", "api_key_env", "headers", "stream"})
            kept["api"] = own.api if own.api in _SPOKEN else "openai"
            return model.model_copy(update={"provider": Provider(base_url=self.url, **kept)})

        teams = {path: self.serving(below) for path, below in team.teams.items()}
        definition = team.definition.with_team(
            team.definition.team,
            models={agent: list(map(redirected, models)) for agent, models in team.definition.models.items()},
            teams={path: below.definition for path, below in teams.items()},
        )
        return replace(team, definition=definition, teams=teams, defaulted=[])

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="scripted model", daemon=True)
        self._thread.start()
        self._runner = asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_error: object) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self) -> "web.AppRunner":
        from aiohttp import web

        app = web.Application(client_max_size=2**28)
        app.add_routes([web.post(path, self._answer) for path in _WRITERS])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        return runner

    async def _answer(self, http: "web.Request") -> "web.StreamResponse":
        from aiohttp import web

        agent = http.headers.get("X-Retinue-Agent", "").encode().decode("unicode_escape")
        sent = as_chat_request(await http.json()) if http.path.endswith("responses") else await http.json()
        write_body, write_stream = _WRITERS[http.path]
        request = Request(agent, sent, {key.lower(): text for key, text in http.headers.items()})
        self.requests.append(request)
        is_anthropic = http.path.endswith("messages")
        number, reply = len(self.requests), self._refusal(request, is_anthropic) or self._next(request)
        if isinstance(reply, HttpReply):
            body = {"error": {"message": reply.body}} if isinstance(reply.body, str) else reply.body
            return web.json_response(body, status=reply.status, headers=reply.headers)
        reply = self._bill(request, reply)
        await _pass(reply.gate)
        body = write_body(reply, request.body["model"], number)
        if not request.body.get("stream"):
            return web.json_response(body)
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(http)
        first, second = write_stream(body)
        await stream.write(first)
        await _pass(reply.midway)
        await stream.write_eof(second)
        return stream

    def _refusal(self, request: Request, is_anthropic: bool) -> HttpReply | None:
        """The refusal that a real server would give, if any. It uses up no scripted reply."""
        if fault := ordering_fault(request.body["messages"]):
            self._faults.append(f"a request of `{request.agent}` is malformed: {fault}")
            return HttpReply(400, fault)
        tokens = _input_tokens(request) + (_cap(request) or 0)
        if self.context_tokens is not None and tokens > self.context_tokens:
            return HttpReply(400, too_long(tokens, self.context_tokens, is_anthropic=is_anthropic))
        return None

    def _next(self, request: Request) -> Reply | HttpReply:
        if request.is_summary:
            return reply_to(request, self.summary)
        agent = request.agent
        fault = f"no reply is scripted for request {len(self.requests_of(agent))} of `{agent}`"
        if self._queued[agent] or agent in self._defaults:
            try:
                return reply_to(
                    request, self._queued[agent].popleft() if self._queued[agent] else self._defaults[agent]
                )
            except Exception as error:
                fault = f"the script of `{agent}` raised {error!r}"
        self._faults.append(fault)
        return HttpReply(400, fault)

    def _bill(self, request: Request, reply: Reply) -> Reply:
        """Count a reply's tokens.

        Like a real server, this stops at the request's cap, and bills a reply that nobody waits for.
        """
        said = reply.text + reply.reasoning + "".join(call.tool + call.arguments for call in reply.calls)
        tokens = reply.tokens or (_input_tokens(request), len(said.encode()) // 4 + 1)
        cap = _cap(request)
        if reply.tokens is None and cap and tokens[1] > cap:
            reply, tokens = replace(reply, text=reply.text[: 4 * cap], finish="cut_off"), (tokens[0], cap)
        self.input_tokens += tokens[0]
        self.output_tokens += tokens[1]
        return replace(reply, tokens=tokens)


async def _pass(gate: Gate | None) -> None:
    if gate is not None:
        gate.waiting += 1
        try:
            while not gate.is_open:  # noqa: ASYNC110  (another thread opens it)
                await asyncio.sleep(0.01)
        finally:
            gate.waiting -= 1


def _input_tokens(request: Request) -> int:
    return ceil(len(request.text.encode()) / 4)


def _cap(request: Request) -> Any:
    return request.body.get("max_tokens") or request.body.get("max_completion_tokens")
