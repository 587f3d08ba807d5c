"""Keeps callers of `say` from using up the updates that Temporal allows a run, so that holds can be answered."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from retinue.schemas.conversation import BUSY, Utterance
from retinue.workflows.state.conversation import ConversationState

# Temporal allows a run 10 updates in flight, and 2,000 in all. One that a validator refuses leaves no trace.
_WAITING = 8
_PER_RUN = 1500


@dataclass
class Callers:
    waiting: int = 0
    accepted: int = 0

    @contextmanager
    def counting(self) -> Iterator[None]:
        self.waiting, self.accepted = self.waiting + 1, self.accepted + 1
        try:
            yield
        finally:
            self.waiting -= 1

    def check_room(self, conversation: ConversationState, message: Utterance) -> None:
        """Raise an error of the type `busy` unless one more caller fits."""
        has_to_wait = message.id not in conversation.responses
        is_crowded = has_to_wait and self.waiting >= _WAITING + (message.priority == "urgent")
        # The count starts again when the task continues as new, which it does once it has no message.
        is_used_up = self.accepted >= _PER_RUN and bool(conversation.message or conversation.inbox)
        if is_crowded or is_used_up:
            raise _busy(conversation.rounds_ended)

    def check_room_before_start(self) -> None:
        """The same, while the run has no state yet."""
        if self.waiting >= _WAITING:
            raise _busy(None)


def _busy(seen: int | None) -> ApplicationError:
    message = "too many messages wait in the conversation; send this one again, with the same id"
    return ApplicationError(message, {"seen": seen}, type=BUSY, category=ApplicationErrorCategory.BENIGN)
