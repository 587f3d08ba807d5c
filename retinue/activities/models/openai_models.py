"""Pydantic AI's models for OpenAI's two APIs, made to read the replies that other servers really send."""

from collections.abc import AsyncIterable, AsyncIterator
from functools import cached_property
from typing import Any

from pydantic_ai.models.cerebras import CerebrasModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.models.openrouter import OpenRouterModel
from pydantic_ai.models.zai import ZaiModel

from retinue.functions.wire import billed_usd
from retinue.schemas.values.value import as_text

_CHAT_MODELS = {"openrouter": OpenRouterModel, "cerebras": CerebrasModel, "zai": ZaiModel}


def chat_model(vendor: str) -> type:
    class Lenient(_CHAT_MODELS.get(vendor, OpenAIChatModel)):  # type: ignore[misc]
        def validate_completion(self, response: Any) -> Any:
            for choice in response.choices or ():
                _repair(choice)
            return super().validate_completion(response)

        @cached_property
        def streamed_response_cls(self) -> type:
            class LenientStream(super().streamed_response_cls):  # type: ignore[misc]
                def validate_chunks(self) -> AsyncIterator[Any]:
                    return _with_calls_apart(super().validate_chunks())

            return LenientStream

    return Lenient


def responses_model(vendor: str) -> type:
    return _OpenRouterResponses if vendor == "openrouter" else OpenAIResponsesModel


def _repair(choice: Any) -> None:
    choice.finish_reason = choice.finish_reason or "stop"
    choice.index = choice.index or 0
    if choice.message is None:
        return
    choice.message.role = "assistant"
    for call in choice.message.tool_calls or ():
        call.id = as_text(call.id or "")
        if function := getattr(call, "function", None):
            call.type = "function"
            function.name, function.arguments = function.name or "", as_text(function.arguments or "")


async def _with_calls_apart(chunks: AsyncIterable[Any]) -> AsyncIterator[Any]:
    """Number a stream's calls. A server may give them all one index or none, and repeat a name in each chunk."""
    calls: list[dict[str, Any]] = []
    newest: dict[int | None, int] = {}
    async for chunk in chunks:
        for delta in (
            it for choice in chunk.choices or () if choice.delta for it in choice.delta.tool_calls or ()
        ):
            name = delta.function and delta.function.name
            number = newest.get(delta.index)
            if number is None or (name and delta.id and delta.id != calls[number]["id"]):
                number = newest[delta.index] = len(calls)
                calls.append({"id": delta.id, "name": name})
            else:
                delta.id = None if calls[number]["id"] else delta.id
                if name and name == calls[number]["name"]:
                    delta.function.name = None
            delta.index = number
        yield chunk


class _OpenRouterResponses(OpenAIResponsesModel):
    """Pydantic AI reads what OpenRouter has billed only from Chat Completions."""

    def _map_usage(self, response: Any) -> Any:
        return _with_cost(super()._map_usage(response), response)

    async def _process_streamed_response(self, *arguments: Any, **options: Any) -> Any:
        stream: Any = await super()._process_streamed_response(*arguments, **options)
        map_usage = stream._map_usage
        stream._map_usage = lambda response: _with_cost(map_usage(response), response)
        return stream


def _with_cost(usage: Any, response: Any) -> Any:
    given = response.usage.model_dump(warnings=False) if response.usage else {}
    if (cost := billed_usd(given)) is not None:
        usage.cost = cost
    return usage
