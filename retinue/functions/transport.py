"""The providers' own clients, on a transport that hands each request to the task and opens no connection."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import httpx2

from retinue.functions.link import CALL_HEADER
from retinue.functions.model_requests import Unsupported, WrittenRequest
from retinue.schemas.payloads.functions import Outcome

if TYPE_CHECKING:
    import anthropic
    import openai

AskModel = Callable[[WrittenRequest], Awaitable[tuple[Outcome, Any]]]

_HOST = "http://retinue.invalid"
# The workflow retries, so that each attempt is budgeted.
_NO_RETRY = {"x-should-retry": "false"}


def openai_client(ask: AskModel) -> "openai.AsyncOpenAI":
    import openai

    return openai.AsyncOpenAI(base_url=f"{_HOST}/v1", api_key="none", http_client=_client(ask), max_retries=0)


def anthropic_client(ask: AskModel) -> "anthropic.AsyncAnthropic":
    import anthropic

    # With its default timeout, the SDK refuses a large `max_tokens`. This transport applies none.
    return anthropic.AsyncAnthropic(
        base_url=_HOST, api_key="none", http_client=_client(ask), max_retries=0, timeout=3600
    )


def _client(ask: AskModel) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(transport=_Transport(ask))


class _Transport(httpx2.AsyncBaseTransport):
    def __init__(self, ask: AskModel) -> None:
        self._ask = ask

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            path = request.url.path.removeprefix("/v1/")
            written = WrittenRequest.read(request.method, path, request.headers, await request.aread())
        except Unsupported as refusal:
            return _error(400, str(refusal), {})
        outcome, response = await self._ask(written)
        if outcome.error is not None:
            return _error(outcome.http_status or 500, outcome.error.message, {CALL_HEADER: outcome.key})
        kind = "text/event-stream" if written.settings.get("stream") else "application/json"
        return httpx2.Response(200, headers={"content-type": kind}, content=response.encode())


def _error(status: int, message: str, headers: dict[str, str]) -> httpx2.Response:
    body = {"type": "error", "error": {"type": "retinue_error", "message": message}}
    return httpx2.Response(status, headers=_NO_RETRY | headers, json=body)
