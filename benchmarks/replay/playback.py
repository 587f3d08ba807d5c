"""One recording as it is played to one system: what comes next, what was asked, and what went wrong."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks.replay.recordings import Call, Recording, Reply, Round
from benchmarks.replay.usage import Usage


@dataclass(frozen=True)
class Request:
    """A request that the server answered, in canonical form."""

    tools: str
    messages: list[str]
    reply: Reply
    usage: Usage


@dataclass
class Playback:
    recording: Recording
    requests: list[Request] = field(default_factory=list)
    faults: dict[int, str] = field(default_factory=dict)
    """The first thing that went wrong in each round, by its number."""
    seconds: float = 0
    _round_number: int = 0
    _replies: list[Reply] = field(default_factory=list)
    _calls: list[Call] = field(default_factory=list)

    def begin(self, round: Round) -> None:
        """Each round starts at its own first reply, so that one fault does not shift the later rounds."""
        self._round_number += 1
        self._replies, self._calls = list(round.replies), []

    def next_reply(self) -> Reply | None:
        self._note_calls_not_run()
        if not self._replies:
            return None
        reply = self._replies.pop(0)
        self._calls = list(reply.calls)
        return reply

    def result_of(self, name: str, arguments: dict[str, Any]) -> str:
        for call in self._calls:
            if call.name == name and _given(call.arguments) == _given(arguments):
                self._calls.remove(call)
                return call.result
        self.fault(f"`{name}` ran with arguments that the last reply did not ask for, or ran twice")
        return "Error: the recording has no such call"

    def end(self, round: Round, answer: Any) -> None:
        self._note_calls_not_run()
        if self._replies:
            self.fault(f"{len(self._replies)} of the round's replies were not asked for")
        if not isinstance(answer, str) or answer.strip() != round.answer.strip():
            self.fault(f"the answer is not the recorded one: {answer!r:.100}")

    def fault(self, cause: str) -> None:
        self.faults.setdefault(self._round_number, cause)

    def _note_calls_not_run(self) -> None:
        if self._calls:
            self.fault(f"the call of `{self._calls[0].name}` did not run")


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    """A function gets None for an optional argument that was left out."""
    return {key: value for key, value in arguments.items() if value is not None}
