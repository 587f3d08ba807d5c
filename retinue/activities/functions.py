"""The activities for code steps. A worker keeps each function's session until the step needs it again."""

import asyncio
import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson
from pydantic import TypeAdapter, ValidationError
from temporalio import activity
from temporalio.client import WorkflowHandle
from temporalio.service import RPCError

from retinue.activities.background import Background
from retinue.activities.heartbeats import heartbeating, keep_trying
from retinue.activities.tools.results import Results
from retinue.activities.transcripts import Transcripts
from retinue.activities.user_code import UserCode
from retinue.activities.values import Values, computing
from retinue.functions.context import Context
from retinue.functions.link import Link, calls_behind
from retinue.functions.loops import on_loop
from retinue.functions.session import Session
from retinue.schemas.envelope import Error
from retinue.schemas.errors import ErrorCode, clip
from retinue.schemas.payloads.calls import Fault, Messages
from retinue.schemas.payloads.functions import (
    SESSION_SECONDS,
    Advance,
    Advanced,
    CloseSession,
    Outcome,
    Start,
    StoreOutcomes,
    ValidateAnswer,
)
from retinue.schemas.payloads.transcript import View
from retinue.schemas.values.instances import as_instance, faults_in
from retinue.schemas.values.value import Value, encode
from retinue.teams.functions import Function
from retinue.teams.load import LoadedTeam
from retinue.temporal.rpc import unless_missing

_OUTCOMES = TypeAdapter(list[Outcome])
_MOST_WAITING_SESSIONS = 2000

log = logging.getLogger("retinue")


@dataclass
class _Kept:
    session: Session
    number: int
    expiry: asyncio.TimerHandle


class Functions:
    def __init__(
        self,
        team: LoadedTeam,
        queue: str,
        values: Values,
        results: Results,
        user_code: UserCode,
        background: Background,
    ) -> None:
        """`queue` is a task queue that only this worker polls."""
        self._team, self.queue, self._values, self._results = team, queue, values, results
        self._user_code, self._background = user_code, background
        self._kept: dict[str, _Kept] = {}
        """The sessions that wait for their next `advance`, the oldest first."""

    @activity.defn
    async def advance(self, request: Advance) -> Advanced:
        kept, start = self._release(request.session), request.start
        if kept and (start or kept.number + 1 != request.number):
            kept.session.close()
            kept = None
        if kept is None and (start is None or start.function not in self._team.functions):
            return Advanced(absence="session" if start is None else "function")
        session = kept.session if kept else None
        try:
            async with heartbeating():
                outcomes = await self._outcomes_in(request)
                if session is None:
                    assert start is not None
                    session = self._begin(request, start, outcomes)
                session.take(outcome for outcome in outcomes if not outcome.is_void)
                advanced = await session.advance(request.open, request.idle_timeout)
        except BaseException:
            if session is not None:
                session.close()
            raise
        if advanced.result is None and advanced.error is None:
            self._keep(request, session)
        else:
            session.close()
        return advanced.model_copy(update={"queue": self.queue})

    @activity.defn
    async def close_session(self, request: CloseSession) -> None:
        self._close(request.session)

    @activity.defn
    async def store_outcomes(self, request: StoreOutcomes) -> Value:
        async with computing():
            return await self._values.seal(_OUTCOMES.dump_python(request.outcomes, mode="json"))

    @activity.defn
    async def validate_answer(self, request: ValidateAnswer) -> str:
        async with computing():
            annotation = self._team.answer_types.get(request.agent, Any)
            answer = await self._values.data_of(request.answer)
            return await asyncio.to_thread(_refusal_of, annotation, answer)

    def close(self) -> None:
        for id in list(self._kept):
            self._close(id)

    def _keep(self, request: Advance, session: Session) -> None:
        self._close(request.session)
        expiry = asyncio.get_running_loop().call_later(SESSION_SECONDS, self._close, request.session)
        self._kept[request.session] = _Kept(session, request.number, expiry)
        if len(self._kept) > _MOST_WAITING_SESSIONS:
            self._close(next(iter(self._kept)))

    def _release(self, id: str) -> _Kept | None:
        if kept := self._kept.pop(id, None):
            kept.expiry.cancel()
        return kept

    def _close(self, id: str) -> None:
        if kept := self._release(id):
            kept.session.close()

    async def _outcomes_in(self, request: Advance) -> list[Outcome]:
        """The newest outcome of each call, in the order in which they came."""
        pages = [_OUTCOMES.validate_python(await self._values.data_of(page)) for page in request.pages]
        newest = {it.key: it for page in [*pages, request.outcomes] for it in page}
        return [it for page in [*pages, request.outcomes] for it in page if newest[it.key] is it]

    def _begin(self, request: Advance, start: Start, outcomes: list[Outcome]) -> Session:
        task = activity.client().get_workflow_handle(str(activity.info().workflow_id))

        def nudge() -> None:
            signal = partial(_nudge, task, request.session)
            self._background.start(keep_trying(signal, waiting_to=None, through=RPCError))

        retried, stale = {it.key for it in outcomes if it.is_void}, set(start.stale)
        made = [*(it.key for it in outcomes if not it.is_void), *request.open]
        session = Session((key for key in made if key not in stale), retried, nudge)
        session.begin(self._run(self._team.functions[start.function], start, session))
        return session

    async def _run(self, function: Function, start: Start, session: Session) -> Advanced:
        link, results = (
            Link(asyncio.get_running_loop(), session, self._values),
            self._results.hiding(start.private),
        )
        try:
            data = orjson.loads(encode(await self._values.data_of(start.input)))
            await self._values.load_files(data)
            earlier = Messages(earlier=start.history, own=[], view=View())
            history = [
                {"role": "assistant" if it.role == "assistant" else "user", "content": it.text}
                for it in await Transcripts(self._values).load(earlier)
            ]
            context = Context(start, self._team, link, history)
            keywords = self._user_code.resources.keywords(function.resources)
            ending = await on_loop(self._user_code.loop(), _call(function, context, data, keywords, results))
            return ending if isinstance(ending, Advanced) else Advanced(result=await link.value_of(ending))
        except Exception as error:
            log.exception("The function `%s` could not be run.", start.function)
            return _failed("function_error", f"it could not be run: {error}")


async def _call(
    function: Function, context: Context, data: Any, keywords: dict[str, Any], results: Results
) -> Any:
    """Runs on the loop of users' code. Returns the function's result as JSON data, or how it has failed."""
    name, task = getattr(function.call, "__name__", ""), asyncio.current_task()
    try:
        try:
            given = as_instance(function.input_type, data)
        except ValidationError as invalid:
            return _failed("invalid_input", f"it does not take its input: {faults_in(invalid)}")
        result = results.of_return(await function.call(context, given, **keywords))
    except BaseException as error:
        if isinstance(error, GeneratorExit) or (task and task.cancelling()):
            raise
        return _failed(
            "function_error", f"it raised {results.of_crash(f'the function {name}', error)}", error
        )
    if isinstance(result, Fault):
        return _failed("too_large" if result.kind == "too_large" else "invalid_output", result.message)
    if refusal := _refusal_of(function.output_type, result):
        return _failed("invalid_output", f"its result does not fit its return annotation: {refusal}")
    return result


def _failed(code: ErrorCode, message: str, cause: BaseException | None = None) -> Advanced:
    return Advanced(
        error=Error(code=code, message=clip(message, 2000)), blamed=list(calls_behind(cause))[:100]
    )


async def _nudge(task: WorkflowHandle[Any, Any], session: str) -> None:
    with unless_missing():
        await task.signal("nudge", session)


def _refusal_of(annotation: Any, answer: Any) -> str:
    try:
        as_instance(annotation, answer)
    except ValidationError as invalid:
        return clip(faults_in(invalid), 2000)
    except Exception as error:
        return clip(f"a validator raised {type(error).__name__}: {error}", 2000)
    return ""
