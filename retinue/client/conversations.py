"""The client's handle on a conversation."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from temporalio.client import (
    WorkflowQueryFailedError,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
    WorkflowUpdateStage,
)
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from retinue.analytics.reads.rounds import Round, rounds_of
from retinue.client.core import checked_id
from retinue.client.errors import explaining, refusal_in, validating
from retinue.client.streams.following import follow
from retinue.client.task import TaskHandle
from retinue.schemas.conversation import BUSY, MessageStatus, Response, Utterance
from retinue.schemas.envelope import Envelope, Priority
from retinue.schemas.errors import Conflict, NotFound, RetinueError, Unavailable
from retinue.schemas.stream import StreamEvent
from retinue.schemas.values.instances import as_data
from retinue.schemas.values.value import digest, encode_given
from retinue.temporal import sdk
from retinue.temporal.rpc import unless_missing

Result = TypeVar("Result")

_LONGEST_PAUSE_SECONDS = 2
_QUERY_TIMEOUT = timedelta(seconds=5)
_CROWDED = (
    "too many messages wait behind a hold, so this one was not taken; send it again once that is answered"
)
_NO_MESSAGE: Any = object()


class Crowded(Conflict):
    """So many messages wait in a conversation that it cannot take another."""


class Conversation(TaskHandle):
    """A handle on a conversation. It also has the methods of `TaskHandle`."""

    async def say(
        self, input: Any, *, priority: Priority = "normal", id: str | None = None, **more: Any
    ) -> Response:
        """Send a message and wait for the reply, through any outage and any hold.

        A message whose `id` was sent before is not processed again. It gets its first reply, or an error once ten
        more rounds have passed. `more` takes `stream=True`, which lets `stream(id=...)` show the reply as it is
        written.
        """
        return await self._whole(await self._insist(_message(input, priority, id, **more), self._execute))

    async def send(
        self, input: Any, *, priority: Priority = "normal", id: str | None = None, stream: bool = True
    ) -> str:
        """Send a message without waiting for the reply, and return its id once the conversation has it.

        The message is answered even if nobody waits for it. Pass the id to `response` or `stream` to get the reply.
        Raises `Crowded` if too many messages already wait behind a hold.
        """
        message = _message(input, priority, id, stream=stream)
        with validating():
            encode_given(input)
        await self._insist(message, self._start, waits_for_room=False)
        return message.id

    async def stream(
        self,
        input: Any = _NO_MESSAGE,
        *,
        priority: Priority = "normal",
        id: str | None = None,
        live: bool = True,
    ) -> AsyncGenerator[StreamEvent]:
        """Send a message, and yield the events of its round as they happen. The last has the response.

        With only an `id`, it follows a message that was sent before, from the round's start. Without `live`, the
        answer comes whole, and steps may be missing.
        """
        if input is not _NO_MESSAGE:
            id = await self.send(input, priority=priority, id=id, stream=live)
            result = partial(self._await_reply, _message(input, priority, id, stream=live))
        elif id is not None:
            result = partial(self.response, id)
        else:
            raise RetinueError("give a message, or the `id` of one that was sent")
        followed = replace(
            await self._followed(),
            is_live=live,
            message_id=id,
            result=result,
            message_status=partial(self._status, id),
        )
        async with aclosing(follow(self._services, followed)) as events:
            async for event in events:
                yield event

    async def response(self, id: str) -> Response:
        """Wait for the reply to a message that was sent, through any outage and any hold."""
        status = await self.status_of(id)
        if status.unanswered is not None:
            return await self._await_reply(status.unanswered)
        if status.response is not None:
            return await self._whole(status.response)
        found = await rounds_of(await self._services.database(), self.id, await self.tenant(), status.round)
        if not (found and found[0].response):
            raise NotFound(f"the reply to `{id}`, in round {status.round}, is no longer in the ledger")
        return await self._whole(found[0].response)

    async def status_of(self, id: str) -> MessageStatus:
        """Return the status of the message with this id, such as its round and response. This waits for a worker."""
        while (status := await self._status(id)) is None:  # noqa: ASYNC110  (no event to wait on)
            await asyncio.sleep(0.25)
        return status

    async def rounds(self) -> list[Round]:
        """List each message with its response, from the ledger. Secrets are masked."""
        return await rounds_of(await self._services.database(), self.id, await self.tenant())

    async def end(self) -> Envelope:
        """End the conversation and return its envelope. It first answers its messages, then runs `finally`."""
        await self.close()
        return await self.result()

    async def close(self) -> None:
        """Ask the conversation to end, as `end` does, but do not wait for it."""
        if await self.is_running():
            # It may close by itself at this very moment.
            with explaining(self.id), unless_missing():
                await self._handle.signal("end")

    async def _status(self, id: str) -> MessageStatus | None:
        """None if no worker answers now."""
        with suppress(RPCError, WorkflowQueryFailedError):
            found = await self._handle.query("message_status", id, rpc_timeout=_QUERY_TIMEOUT)
            if isinstance(found, str):
                raise NotFound(found)
            status = None if found is None else MessageStatus.model_validate(found)
            if status and status.refusal:
                raise RetinueError(status.refusal)
            return status
        with suppress(Unavailable):
            await self.is_running()  # It raises if there is no such conversation.
        return None

    async def _await_reply(self, message: Utterance) -> Response:
        """Join the update that `send` has started. Under its id, this does not count as another update in flight."""
        return await self._whole(await self._insist(message, partial(self._execute, is_named=True)))

    async def _execute(self, message: Utterance, *, is_named: bool = False) -> Response:
        id = _update_id(message) if is_named else None
        response: Response = await self._handle.execute_update("say", message, id=id, result_type=Response)
        return response

    async def _start(self, message: Utterance) -> None:
        update = await self._handle.start_update(
            "say", message, id=_update_id(message), wait_for_stage=WorkflowUpdateStage.ACCEPTED
        )
        if sdk.has_ended(update):
            await update.result()  # It raises if the message was refused.

    async def _insist(
        self,
        message: Utterance,
        send: Callable[[Utterance], Awaitable[Result]],
        *,
        waits_for_room: bool = True,
    ) -> Result:
        pause = 0.25
        while True:
            try:
                return await send(message)
            except (RPCError, WorkflowUpdateFailedError, WorkflowUpdateRPCTimeoutOrCancelledError) as error:
                if isinstance(cause := error.__cause__, asyncio.CancelledError):
                    raise cause from None
                if reason := refusal_in(error):
                    raise RetinueError(reason) from None
                if isinstance(cause, ApplicationError) and cause.type == BUSY:
                    if not waits_for_room and await self.holds():
                        raise Crowded(_CROWDED) from None
                    # A round that fails meanwhile has to block this message, like one that was let in.
                    message = message.model_copy(update=cause.details[0] if message.seen is None else {})
                elif await self._has_ended():
                    raise RetinueError(f"the conversation `{self.id}` has ended") from None
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)

    async def _has_ended(self) -> bool:
        try:
            return not await self.is_running()
        except RetinueError as error:
            return isinstance(error, NotFound)


def _message(input: Any, priority: Priority, id: str | None, **more: Any) -> Utterance:
    with validating():
        return Utterance(
            input=as_data(input), priority=priority, id=checked_id(id) if id else uuid.uuid4().hex, **more
        )


def _update_id(message: Utterance) -> str:
    return digest(message.id, message.input)[:32]
