"""Sends a request that a code step's function has written, with the step's model and its cap."""

from importlib import import_module
from typing import Any

import httpx2
import orjson
from pydantic_ai import exceptions

from retinue.activities.models.connections import Connection
from retinue.activities.models.replies import BROKEN_OFF, FINISHES, broken_off
from retinue.activities.models.settings import cap_for_dashscope, headers_of
from retinue.functions.wire import CAP_KEYS, HEADERS_KEY, events_in, messages_key, read_response
from retinue.schemas.payloads.calls import ModelReply
from retinue.schemas.payloads.functions import RelayedCall

_FINISHES = FINISHES | {"max_tokens": "cut_off", "max_output_tokens": "cut_off", "refusal": "declined"}


async def relay(connection: Connection, request: RelayedCall, parts: list[Any]) -> tuple[ModelReply, str]:
    """Returns what the workflow needs of the response, and its body for the function."""
    settings, *messages = parts
    body, is_stream = _body_of(connection, request, settings, messages), bool(settings.get("stream"))
    text = await _post(connection, request, body, settings.get(HEADERS_KEY, {}) | headers_of(request))
    response = read_response(request.operation, text, is_stream=is_stream)
    usage = response.usage
    if usage and connection.endpoint.vendor != "openrouter":
        usage = usage.model_copy(update={"cost_usd": None})
    if response.error and not is_stream:
        raise _Refusal(response.error)
    if response.error or response.finish in (None, *BROKEN_OFF):
        why = orjson.dumps(response.error).decode() if response.error else response.finish
        return broken_off(why or "its reply ended early", usage if response.finish else None), ""
    if body.get("stream_options") != settings.get("stream_options"):
        # The function has not asked for the last chunk, which has the usage and no choice.
        text = "".join(event for event, data in events_in(text) if data.get("choices") != [])
    finish: Any = _FINISHES.get(response.finish, "complete")
    return ModelReply(text=response.text, calls=response.calls, finish=finish, usage=usage), text


class _Refusal(Exception):
    """An error in the body of an HTTP 200."""

    def __init__(self, body: Any) -> None:
        self.body = body


def _body_of(
    connection: Connection, request: RelayedCall, settings: dict[str, Any], messages: list[Any]
) -> dict[str, Any]:
    model, operation = request.model, request.operation
    own = {key: value for key, value in settings.items() if key not in (*CAP_KEYS, HEADERS_KEY)}
    body: dict[str, Any] = {messages_key(operation): messages} | own | (model.extra_body or {})
    body["model"] = connection.endpoint.model
    if operation != "chat/completions":
        return body | {"max_output_tokens" if operation == "responses" else "max_tokens": model.max_tokens}
    if body.get("stream"):
        body["stream_options"] = (body.get("stream_options") or {}) | {"include_usage": True}
    if connection.endpoint.vendor == "alibaba":
        capped: dict[str, Any] = {"max_tokens": model.max_tokens}
        cap_for_dashscope(capped, model.model_copy(update={"extra_body": body}), connection.family)
        return dict(capped.pop("extra_body"), **capped)
    # A server that does not know `max_completion_tokens` ignores it, and the budget with it.
    knows_it = connection.model.profile.get("openai_chat_supports_max_completion_tokens", True)
    is_known = knows_it and connection.endpoint.vendor != "google"
    return body | {"max_completion_tokens" if is_known else "max_tokens": model.max_tokens}


async def _post(
    connection: Connection, request: RelayedCall, body: dict[str, Any], headers: dict[str, str]
) -> str:
    """Raises Pydantic AI's errors, as the engine's own requests do."""
    path = "/v1/messages" if request.operation == "messages" else f"/{request.operation}"
    # Each SDK takes a second to import, so only the one in use is.
    sdk = import_module("anthropic" if request.operation == "messages" else "openai")
    options = {"headers": headers, "timeout": request.timeout + 5}
    try:
        response = await connection.client.post(path, body=body, cast_to=httpx2.Response, options=options)
    except sdk.APIStatusError as error:
        raise exceptions.ModelHTTPError(
            error.status_code, request.model.name, error.body, headers=error.response.headers
        ) from error
    except sdk.APIConnectionError as error:
        is_unsent = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        raise exceptions.ModelConnectionError(
            request.model.name, error.message, phase="connect" if is_unsent else None
        ) from error
    return str(response.text)
