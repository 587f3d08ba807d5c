"""Stops a call at an MCP server's question, and gives the server the answer in a later attempt.

A person may take days, so no call is kept open meanwhile.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from mcp import Client, MCPError, types

from retinue.schemas.base import Frozen
from retinue.schemas.limits import KIB
from retinue.schemas.payloads.calls import Answered, Question
from retinue.teams.tools.decorator import AsksAPerson, ToolError
from retinue.teams.tools.mcp.forms import Form

_MOST_ROUNDS = 50
_RESUME_BYTES = 64 * KIB
_MOST_UNUSED_ANSWERS = 1
# In the protocol of 2025-11-25, the error with which a server wants a URL visited first.
_VISIT_A_URL = -32042


class _Round(Frozen):
    """From the protocol of 2026 on, a server asks by returning its questions and its state."""

    forms: dict[str, Form]
    state: str | None

    @classmethod
    def of(cls, result: types.InputRequiredResult) -> "_Round":
        forms = {}
        for key, request in (result.input_requests or {}).items():
            if not isinstance(request, types.ElicitRequest):
                raise ToolError(f"the server asks for `{request.method}`, which Retinue does not offer")
            forms[key] = Form.of(request.params)
        return cls(forms=forms, state=result.request_state)

    def responses(self, answers: dict[str, Any]) -> Any:
        for form in (it for it in self.forms.values() if it.question.key not in answers):
            resume = text if len(text := self.model_dump_json()) <= _RESUME_BYTES else ""
            raise AsksAPerson(form.question.model_copy(update={"resume": resume}))
        return {key: form.response(answers) for key, form in self.forms.items()} or None


async def call_in_rounds(client: Client, name: str, answered: Answered, **call: Any) -> types.CallToolResult:
    last = _Round.model_validate_json(answered.resume) if answered.resume else None
    is_resumed = last is not None
    for _ in range(_MOST_ROUNDS):
        try:
            result = await client.session.call_tool(
                name,
                input_responses=last.responses(answered.answers) if last else None,
                request_state=last.state if last else None,
                allow_input_required=True,
                **call,
            )
        except MCPError as error:
            # The state has expired, or another process has sealed it. The hold has said that this may happen.
            if not (is_resumed and error.code == types.INVALID_PARAMS):
                raise
            last = None
        else:
            if isinstance(result, types.CallToolResult):
                return result
            last = _Round.of(result)
            await asyncio.sleep(0 if last.forms else 0.25)
        is_resumed = False
    raise MCPError(types.INTERNAL_ERROR, f"the call has not ended after {_MOST_ROUNDS} rounds")


class KeepsAsking(Exception):
    def __str__(self) -> str:
        return "it asks another question each time that it is called, so no answer can reach it"


@dataclass(eq=False)
class OpenCall:
    answers: dict[str, Any]
    is_alone: bool
    has_begun: bool = False
    used: set[str] = field(default_factory=set)
    """The keys of the answers that the server has asked for."""
    heard: dict[str, Question] = field(default_factory=dict)
    """The questions that came while it ran, each by the mark in the error that the server got for it."""
    own: Question | None = None
    """One that came while no other call ran."""

    def raise_if_stopped_by_a_question(self, error: MCPError | str) -> None:
        question = next((it for mark, it in self.heard.items() if mark in str(error)), self.own)
        if isinstance(error, MCPError) and error.code == _VISIT_A_URL:
            wanted = types.ElicitationRequiredErrorData.model_validate(error.data).elicitations
            questions = [Form.of(it).question for it in wanted]
            if any(self.answers.get(it.key) is False for it in questions):
                raise ToolError("a person has declined to visit the server's URL")
            self.used.update(it.key for it in questions)
            question = min(questions, key=lambda it: it.key in self.answers, default=None)
        if question is not None:
            if len(self.answers.keys() - self.used) > _MOST_UNUSED_ANSWERS:
                raise KeepsAsking
            raise AsksAPerson(question)


class OpenCalls:
    """Before the protocol of 2026, a server asks in mid-call, and does not say in which call.

    A question with no answer gets an error. If a call then fails, it has stopped at that question.
    """

    def __init__(self) -> None:
        self._calls: list[OpenCall] = []
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def opened(self, answered: Answered, wait_seconds: float) -> AsyncIterator[OpenCall]:
        """A call that brings answers to such a server runs alone, so that no other call can get them."""
        self._calls.append(call := OpenCall(answered.answers, bool(answered.answers) and not answered.resume))
        try:
            try:
                async with asyncio.timeout(wait_seconds):
                    while self._has_to_wait(call):
                        await self._changed.wait()
            except TimeoutError:
                raise ToolError("it was not called, since other calls kept its server busy") from None
            call.has_begun = True
            yield call
        finally:
            self._calls.remove(call)
            self._changed.set()
            self._changed = asyncio.Event()

    async def on_question(self, context: Any, params: types.ElicitRequestParams) -> Any:
        form, running = Form.of(params), [it for it in self._calls if it.has_begun]
        if len(running) == 1 and (response := form.response(running[0].answers)):
            running[0].used.add(form.question.key)
            return response
        mark = secrets.token_hex(8)
        for call in running:
            call.heard[mark] = form.question
            call.own = call.own or (form.question if len(running) == 1 else None)
        return types.ErrorData(code=types.INVALID_REQUEST, message=f"a person has to be asked first ({mark})")

    def _has_to_wait(self, call: OpenCall) -> bool:
        return any(call.is_alone or it.is_alone for it in self._calls[: self._calls.index(call)])
