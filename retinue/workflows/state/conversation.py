"""The state of a conversation, and of the round that is under way."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from retinue.schemas.base import Mutable
from retinue.schemas.conversation import Response, Utterance
from retinue.schemas.envelope import Spend
from retinue.schemas.payloads.journal import WriteSummary
from retinue.schemas.team_file.contract import Anchor
from retinue.schemas.value import NONE, Value
from retinue.workflows.state.frames import Track, new_track
from retinue.workflows.state.journal import Work


class ConversationState(Mutable):
    """The state of a conversation. Nothing in it grows with the number of rounds."""

    inbox: list[Utterance] = Field(default_factory=list)
    responses: dict[str, Response] = Field(default_factory=dict)
    forgotten: list[str] = Field(default_factory=list)
    rounds: int = 0
    since: datetime | None = None
    """When the last round began, or ended."""
    events: list[Anchor] = Field(default_factory=list)
    """The anchors of the last few answers."""
    failed_in: int = 0
    is_ending: bool = False
    may_be_failed: bool = True
    """Whether a message may have its round fail, as some from `retinue stress` do."""
    asked_about: Value = NONE
    """The message about which the user was asked back."""
    options: list[Anchor] = Field(default_factory=list)

    # The round under way.
    message: Utterance | None = None
    stage: Literal["heard", "understood", "working"] = "heard"
    spent: Spend = Field(default_factory=Spend)
    gate: Track = Field(default_factory=new_track)
    refers_to: list[str] = Field(default_factory=list)
    clarification: str = ""
    """The message, if it answers "what should I do?"."""
    writes: list[WriteSummary] = Field(default_factory=list)
    """Under engine revision 1, the round's writes."""
    must_fail: bool = False
    question: str = ""
    is_vague: bool = False
    answer: Anchor | None = None
    response: Response | None = None

    @property
    def rounds_ended(self) -> int:
        return self.rounds - (self.message is not None)

    @property
    def work(self) -> Work:
        """The work of the round under way."""
        return Work("round", listed=self.writes)

    def take_failure(self) -> bool:
        """Whether a trial wants this round's first agent to fail. It is true only once."""
        must_fail, self.must_fail = self.must_fail, False
        return must_fail

    def ask_back(self, question: str, *, is_vague: bool) -> None:
        self.question, self.is_vague = question, is_vague

    def note_answer(self, anchor: Anchor) -> None:
        self.answer = anchor
