"""The state of a conversation, and of the round that is under way."""

from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import Field

from retinue.schemas.base import Mutable, omitted
from retinue.schemas.conversation import Response, Utterance
from retinue.schemas.envelope import Spend
from retinue.schemas.payloads.journal import WriteSummary
from retinue.schemas.team_file.contract import Anchor
from retinue.schemas.values.value import NONE, Value, digest
from retinue.workflows.state.frames import Track, new_track
from retinue.workflows.state.journal import Work


class Taken(NamedTuple):
    """What is kept of each message for as long as the conversation lasts."""

    round: int
    input_digest: str
    """Empty for a message that engine revision 1 took."""


class ConversationState(Mutable):
    """The state of a conversation. Only `taken` grows with the number of rounds, by about 40 bytes for each."""

    inbox: list[Utterance] = Field(default_factory=list)
    responses: dict[str, Response] = Field(default_factory=dict)
    forgotten: list[str] = Field(default_factory=list)
    """Under engine revision 1, the newest ids that `responses` has dropped."""
    taken: dict[str, Taken] = omitted({})
    """By the digest of the message's id. The ledger may be down or behind, so it could not stand in for this."""
    turned_away: dict[str, str] = omitted({})
    """The id of the last message that was refused when its turn came, and the reason."""
    model: str | None = omitted(None)
    """The model that replaces every agent's own."""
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

    @property
    def unanswered(self) -> list[Utterance]:
        return [*filter(None, [self.message]), *self.inbox]

    @property
    def warnings_told(self) -> list[str]:
        """Those of the last response. Any other has come up between rounds, and goes into the next."""
        return next(reversed(self.responses.values())).meta.warnings if self.responses else []

    def note_taken(self, message: Utterance) -> None:
        self.taken[_key(message.id)] = Taken(self.rounds, _input_digest(message.input))

    def note_taken_by_revision_1(self) -> None:
        ids = [*self.forgotten, *self.responses]
        first_round = self.rounds - len(ids) + 1
        self.taken = {_key(id): Taken(number, "") for number, id in enumerate(ids, first_round)}
        self.forgotten = []

    def round_of(self, id: str) -> int | None:
        return taken.round if (taken := self.taken.get(_key(id))) else None

    def had_another_input(self, id: str, input: Any) -> bool:
        known = [_input_digest(it.input) for it in self.unanswered if it.id == id]
        if (taken := self.taken.get(_key(id))) and taken.input_digest:
            known.append(taken.input_digest)
        return any(it != _input_digest(input) for it in known)

    def take_failure(self) -> bool:
        """Whether a trial wants this round's first agent to fail. It is true only once."""
        must_fail, self.must_fail = self.must_fail, False
        return must_fail

    def ask_back(self, question: str, *, is_vague: bool) -> None:
        self.question, self.is_vague = question, is_vague

    def note_answer(self, anchor: Anchor) -> None:
        self.answer = anchor


def _key(id: str) -> str:
    return digest(id)[:16]


def _input_digest(input: Any) -> str:
    return digest(input)[:8]
