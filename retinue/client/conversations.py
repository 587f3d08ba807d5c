"""The client's handle on a conversation."""

import asyncio
import uuid
from typing import Any

from temporalio.client import WorkflowUpdateFailedError, WorkflowUpdateRPCTimeoutOrCancelledError
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from retinue.client.core import checked_id
from retinue.client.errors import explaining, validating
from retinue.client.task import TaskHandle
from retinue.schemas.conversation import BUSY, Response, Utterance
from retinue.schemas.envelope import Envelope, Priority
from retinue.schemas.errors import NotFound, RetinueError
from retinue.schemas.hold import REFUSED
from retinue.temporal.rpc import unless_missing

_LONGEST_PAUSE_SECONDS = 2


class Conversation(TaskHandle):
    """A handle on a conversation, which `Client.converse` returns."""

    async def say(
        self, input: Any, *, priority: Priority = "normal", id: str | None = None, **more: Any
    ) -> Response:
        """Send a message and wait for the reply, through any outage and any hold.

        A message with a known `id` is not processed again. It gets its first reply, or after ten more rounds an error.
        """
        id = uuid.uuid4().hex if id is None else checked_id(id)
        with validating():
            message = Utterance(input=input, priority=priority, id=id, **more)
        pause = 0.25
        while True:
            try:
                response: Response = await self._handle.execute_update("say", message, result_type=Response)
            except (RPCError, WorkflowUpdateFailedError, WorkflowUpdateRPCTimeoutOrCancelledError) as error:
                if isinstance(cause := error.__cause__, asyncio.CancelledError):
                    raise cause from None
                if isinstance(cause, ApplicationError) and cause.type == REFUSED:
                    raise RetinueError(cause.message) from None
                if isinstance(cause, ApplicationError) and cause.type == BUSY:
                    # A round that fails meanwhile has to block this message, like one that was let in.
                    message = message.model_copy(update=cause.details[0] if message.seen is None else {})
                elif await self._has_ended():
                    raise RetinueError(f"the conversation `{self.id}` has ended") from None
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
            else:
                return response

    async def end(self) -> Envelope:
        """End the conversation. It first answers the messages that it has, and then `finally` runs."""
        if await self.is_running():
            # It may close by itself at this very moment.
            with explaining(self.id), unless_missing():
                await self._handle.signal("end")
        return await self.result()

    async def _has_ended(self) -> bool:
        try:
            return not await self.is_running()
        except RetinueError as error:
            return isinstance(error, NotFound)
