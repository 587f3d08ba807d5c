"""Turns an MCP server's questions into holds.

A person may take days, so no call is kept open. It ends at the question, and a later attempt brings the answer.
"""

import asyncio
import secrets
from dataclasses import dataclass, field
from typing import Any

from mcp import Client, MCPError, types

from retinue.schemas.errors import clip
from retinue.schemas.limits import KIB
from retinue.schemas.payloads.calls import Answered, Question
from retinue.schemas.value import digest, encode
from retinue.teams.tools.decorator import AsksAPerson, ToolError
from retinue.teams.validation import checkable_schema

_MOST_ROUNDS = 50
_KEPT_BYTES = 32 * KIB
_YES_OR_NO: dict[str, Any] = {"type": "boolean", "description": "true to accept, or false to decline"}


async def call_in_rounds(client: Client, name: str, answered: Answered, **call: Any) -> types.CallToolResult:
    """Call a tool. From the protocol of 2026 on, a server asks by returning its questions and its state."""
    asked = types.InputRequiredResult.model_validate_json(answered.resume) if answered.resume else None
    is_resumed = asked is not None
    for _ in range(_MOST_ROUNDS):
        responses = asked and _responses_to(asked, answered)
        try:
            result = await client.session.call_tool(
                name,
                input_responses=responses or None,
                request_state=asked.request_state if asked else None,
                allow_input_required=True,
                **call,
            )
        except MCPError as error:
            # The state has expired, or another process has sealed it. The hold has said that this may happen.
            if not (is_resumed and error.code == types.INVALID_PARAMS):
                raise
            asked = None
        else:
            if isinstance(result, types.CallToolResult):
                return result
            asked = result
            await asyncio.sleep(0 if asked.input_requests else 0.25)
        is_resumed = False
    raise MCPError(types.INTERNAL_ERROR, f"the call has not ended after {_MOST_ROUNDS} rounds")


def _responses_to(asked: types.InputRequiredResult, answered: Answered) -> Any:
    responses = {}
    for key, request in (asked.input_requests or {}).items():
        if not isinstance(request, types.ElicitRequest):
            raise ToolError(f"the server asks for `{request.method}`, which Retinue does not offer")
        if (response := _response_to(request.params, answered)) is None:
            resume = asked.model_dump_json(by_alias=True, exclude_none=True)
            raise AsksAPerson(_question_in(request.params, resume if len(resume) <= _KEPT_BYTES else ""))
        responses[key] = response
    return responses


@dataclass(eq=False)
class OpenCall:
    answered: Answered
    heard: dict[str, Question] = field(default_factory=dict)
    """The questions that came while it ran, each by the mark in the error that the server got for it."""
    own: Question | None = None
    """One that came while no other call ran."""

    def raise_if_stopped_by_a_question(self, error: str) -> None:
        question = next((it for mark, it in self.heard.items() if mark in error), self.own)
        if question is not None:
            raise AsksAPerson(question) from None


@dataclass
class OpenCalls:
    """Before the protocol of 2026, a server asks in mid-call, and does not say in which call.

    A question with no answer gets an error. If a call then fails, it has stopped at that question.
    """

    calls: list[OpenCall] = field(default_factory=list)

    async def on_question(
        self, context: Any, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        if len(self.calls) == 1 and (response := _response_to(params, self.calls[0].answered)):
            return response
        mark, question = secrets.token_hex(8), _question_in(params)
        for call in self.calls:
            call.heard[mark] = question
            call.own = call.own or (question if len(self.calls) == 1 else None)
        return types.ErrorData(code=types.INVALID_REQUEST, message=f"a person has to be asked first ({mark})")


def _fields_of(params: types.ElicitRequestParams) -> dict[str, Any]:
    return dict(params.requested_schema.get("properties") or {}) if params.mode == "form" else {}


def _key_of(params: types.ElicitRequestParams) -> str:
    """An answer counts only for the very question that the person saw."""
    return digest(params.message, params.requested_schema if params.mode == "form" else params.url)[:24]


def _question_in(params: types.ElicitRequestParams, resume: str = "") -> Question:
    """A form of one field takes that field's value, and one of none takes yes or no."""
    fields, text, schema = _fields_of(params), clip(params.message, 4 * KIB), _YES_OR_NO
    if params.mode == "url":
        text = f"{text} Open {clip(params.url, 2 * KIB)}"
    elif len(fields) == 1:
        [schema] = fields.values()
    elif fields:
        schema = params.requested_schema | {"additionalProperties": False}
    is_usable = isinstance(schema, dict) and len(encode(schema)) <= _KEPT_BYTES and checkable_schema(schema)
    if not is_usable:
        raise ToolError("the server asks a question whose form cannot be read")
    return Question(key=_key_of(params), text=text, answer_schema=checkable_schema(schema), resume=resume)


def _response_to(params: types.ElicitRequestParams, answered: Answered) -> types.ElicitResult | None:
    if (key := _key_of(params)) not in answered.answers:
        return None
    answer, fields = answered.answers[key], _fields_of(params)
    if not fields:
        content: Any = {} if answer and params.mode == "form" else None
        return types.ElicitResult(action="accept" if answer else "decline", content=content)
    given = dict.fromkeys(fields, answer) if len(fields) == 1 else answer
    defaults = {name: it["default"] for name, it in fields.items() if "default" in it}
    return types.ElicitResult(action="accept", content=defaults | given)
