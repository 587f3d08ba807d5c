"""`Context`: what a code step's function uses to reach models, agents, tools and people."""

from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from pydantic import ValidationError

from retinue.functions.link import Link, raised_for
from retinue.functions.model_requests import ModelRequests, WrittenRequest
from retinue.functions.transport import anthropic_client, openai_client
from retinue.functions.typed_tools import typed_function
from retinue.schemas.base import moment, seconds
from retinue.schemas.bus import check_topic, key_of
from retinue.schemas.envelope import Output
from retinue.schemas.errors import ErrorCode, Failure, clip
from retinue.schemas.limits import SUMMARY_BYTES, VALUE_BYTES, in_units
from retinue.schemas.payloads.functions import (
    AskAgent,
    AskPerson,
    AwaitSignal,
    CallTool,
    ContextCall,
    Outcome,
    ReadClock,
    Start,
)
from retinue.schemas.signal import ENGINE_SIGNALS
from retinue.schemas.values import exact_json
from retinue.schemas.values.instances import as_instance
from retinue.schemas.values.round_trip import has_secret, lost_field, lost_field_in
from retinue.schemas.values.value import as_text, encode
from retinue.teams.load import LoadedTeam
from retinue.teams.python.builder import Agent
from retinue.teams.python.classes import return_type_of
from retinue.teams.tools.decorator import ToolError, tool_in
from retinue.teams.tools.returned import json_of

if TYPE_CHECKING:
    import anthropic
    import openai

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class AgentError(Exception):
    """An agent that the function has asked gave no answer. `code` is one of an envelope's error codes."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code


class Context:
    """The first argument of a code step's function.

    The task's workflow carries out each of these calls, under the task's budget and grants, and records it.
    When the function runs again from the top, a call that it has made before is answered as it was then.
    """

    def __init__(self, start: Start, team: LoadedTeam, link: Link, history: list[dict[str, str]]) -> None:
        self._start, self._team, self._link = start, team, link
        self._requests = ModelRequests(link.store.seal, link.store.try_to_seal)
        self.trace_id: str = start.trace_id
        self.tenant: str = start.tenant
        self.private: Mapping[str, Any] = start.private
        """The values that the task's caller gave as `private`."""
        self.history = history
        """In a conversation, the earlier messages, each with its `role` and its `content`."""

    @property
    def model(self) -> str:
        """The name of the step's model, without its provider."""
        if self._start.model is None:
            raise RuntimeError("this step has no model; give it or its team an `llm`")
        return self._start.model

    def openai(self) -> "openai.AsyncOpenAI":
        """Return an OpenAI SDK client whose Chat Completions and Responses requests go to the step's model."""
        return openai_client(self._ask_model)

    def anthropic(self) -> "anthropic.AsyncAnthropic":
        """Return an Anthropic SDK client whose Messages requests go to the step's model."""
        return anthropic_client(self._ask_model)

    @cached_property
    def tools(self) -> list[Callable[..., Awaitable[Any]]]:
        """The granted tools as typed async functions, for an agent of any framework.

        A call that is denied, or that fails without acting, returns the reason as text for the model.
        """
        return [
            typed_function(offer, partial(self._call_as_chosen, name))
            for name, offer in self._start.tools.items()
        ]

    @overload
    async def call(self, tool: Callable[Arguments, Awaitable[Result]], /, **arguments: Any) -> Result: ...
    @overload
    async def call(self, tool: Callable[Arguments, Result], /, **arguments: Any) -> Result: ...
    @overload
    async def call(self, tool: str, /, **arguments: Any) -> Any: ...
    async def call(self, tool: Callable[..., Any] | str, /, **arguments: Any) -> Any:
        """Call a granted tool, as a `tool` step would. Raises `ToolError` if the call did nothing.

        If a person rejects the call, the task ends.
        """
        declared = self._team.tools.get(tool) if isinstance(tool, str) else tool_in(tool)
        if declared is None and not isinstance(tool, str):
            raise TypeError(f"`{getattr(tool, '__name__', tool)}` is not a tool; declare it with @tool")
        name = declared.spec.name if declared else str(tool)
        return_type = return_type_of(declared) if declared else Any
        if lost := lost_field(return_type):
            raise TypeError(
                f"the result of `{name}` could not be read back, because {lost}; "
                "have the class read that field as it writes it, or have the tool return a dict"
            )
        outcome, result = await self._call_tool(name, arguments, is_chosen=False)
        if outcome.error is not None:
            raise raised_for(outcome, ToolError(outcome.error.message))
        try:
            return as_instance(return_type, result)
        except ValidationError:
            # Nothing holds a tool to its annotation, and to raise would hide that it has acted.
            return result

    @overload
    async def ask(self, agent: Agent[Output], input: Any) -> Output: ...
    @overload
    async def ask(self, agent: str, input: Any) -> Any: ...
    async def ask(self, agent: Agent | str, input: Any) -> Any:
        """Give an input to one of the step's `agents`, and return its answer. Raises `AgentError` if it gives none."""
        name, data = agent if isinstance(agent, str) else agent.keys["name"], _plain(input, "the input")

        async def prepare() -> ContextCall:
            return AskAgent(agent=name, input=await self._link.value_of(data))

        outcome, answer = await self._link.call(["agent", name, data], prepare)
        if outcome.error is not None:
            raise raised_for(outcome, AgentError(outcome.error.code, outcome.error.message))
        return as_instance(self._team.answer_types.get(name, Any), answer)

    async def approval(self, question: str, *, timeout: str | float | None = None) -> dict[str, Any]:
        """Wait for a person to approve, and return who did and their note. A rejection or a timeout ends the task."""
        call = AskPerson(
            question=clip(question, 2 * SUMMARY_BYTES), timeout=None if timeout is None else seconds(timeout)
        )
        _, answer = await self._send(call, question)
        return dict(answer)

    async def wait_for(
        self, signal: str, *, key: str | int | None = None, timeout: str | float | None = None
    ) -> Any:
        """Wait for a signal, as a `wait_for` step would, and return its data. Raises `TimeoutError` after `timeout`."""
        if check_topic(signal) in ENGINE_SIGNALS:
            raise ValueError(f"the engine has a signal `{signal}`; rename yours")
        call = AwaitSignal(
            signal=signal,
            key=None if key is None else key_of(key),
            seconds=None if timeout is None else seconds(timeout),
        )
        outcome, data = await self._send(call)
        if outcome.error is not None:
            raise raised_for(outcome, TimeoutError(outcome.error.message))
        return data

    async def sleep(
        self, duration: str | float | None = None, *, until: datetime | str | None = None
    ) -> None:
        """Wait for a duration such as `"3d"`, or `until` a time. No worker is busy meanwhile."""
        if (duration is None) == (until is None):
            raise TypeError("give `sleep` either a duration or `until`")
        if until is not None:
            await self._send(
                AwaitSignal(until=moment(until if isinstance(until, str) else until.isoformat()))
            )
        elif duration != 0:
            await self._send(AwaitSignal(seconds=seconds(duration)))

    async def now(self) -> datetime:
        """Return the time in UTC. Unlike `datetime.now`, it returns the same time when the function is rerun."""
        _, time = await self._send(ReadClock())
        return datetime.fromisoformat(time)

    async def _send(self, call: ContextCall, content: Any = None) -> tuple[Outcome, Any]:
        async def prepare() -> ContextCall:
            return call

        return await self._link.call([call.model_dump(mode="json"), content], prepare)

    async def _call_tool(self, name: str, given: dict[str, Any], *, is_chosen: bool) -> tuple[Outcome, Any]:
        arguments = _plain(given, f"an argument of `{name}`")

        async def prepare() -> ContextCall:
            return CallTool(tool=name, arguments=await self._link.value_of(arguments), is_chosen=is_chosen)

        return await self._link.call(["tool", name, arguments], prepare, with_files=not is_chosen)

    async def _call_as_chosen(self, name: str, arguments: dict[str, Any]) -> Any:
        try:
            outcome, result = await self._call_tool(name, arguments, is_chosen=True)
        except ValueError as error:
            return f"Error: {error}"
        if outcome.error is not None:
            return outcome.correction + outcome.error.message
        return outcome.correction + as_text(result) if outcome.correction else result

    async def _ask_model(self, request: WrittenRequest) -> tuple[Outcome, Any]:
        outcome, response = await self._link.call(request.content, partial(self._requests.prepare, request))
        if outcome.error is None:
            self._requests.note_answered(request, outcome)
        return outcome, response


def _plain(given: Any, described: str) -> Any:
    """A copy as JSON data, made before the function can change what it has given."""
    try:
        if has_secret(given):
            raise ValueError(
                "pydantic would write its secret as asterisks; let the tool read `context.private`"
            )
        if lost := lost_field_in(given):
            raise ValueError(lost)
        if len(text := json_of(given)) > VALUE_BYTES // 2:
            raise ValueError(f"it is over {in_units(VALUE_BYTES // 2)}")
        encode(data := exact_json.loads(text))
    except (ValueError, TypeError, RecursionError, Failure) as error:
        raise ValueError(f"{described} cannot be sent as JSON: {error}") from None
    return data
