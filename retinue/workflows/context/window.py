"""Measures a transcript against its model's window, and learns from a server that refuses it."""

from dataclasses import dataclass

from retinue.schemas.limits import EXCERPT_BYTES, SHORT_REPLY_TOKENS
from retinue.schemas.payloads.calls import Fault
from retinue.schemas.payloads.history import Transcript
from retinue.schemas.team_file.budget import Budget
from retinue.schemas.team_file.definition import Model
from retinue.workflows.state.parts import ServerLimits

# Prose takes about four, and Chinese, figures and JSON about three. A server's refusal corrects the rest.
_BYTES_PER_NEW_TOKEN = 3
_SMALLEST_TOKENS = 512


@dataclass(frozen=True)
class Window:
    model: Model
    budget: Budget
    """The smallest budget that a call counts against."""
    limits: ServerLimits
    transcript: Transcript

    @property
    def tokens(self) -> int:
        known = [self.limits.context_tokens, self.transcript.window_guesses.get(str(self.model))]
        return min(filter(None, [self.model.window, *known]))

    @property
    def max_tokens(self) -> int:
        cap = self.model.reply_cap(self.budget, self.tokens)
        return min(cap, self.limits.max_tokens or cap)

    @property
    def room_tokens(self) -> int:
        """The tokens of the window that are left for the prompt."""
        return max(self.tokens - self.max_tokens, self.tokens // 4)

    @property
    def most_tokens(self) -> int:
        """An upper bound on the prompt: what the server last counted, and a token for each byte added."""
        counted_tokens, added_bytes = self._counted or (0, self.transcript.size_bytes)
        return counted_tokens + added_bytes

    @property
    def likely_tokens(self) -> int:
        if self._counted is None:
            return round(self.transcript.size_bytes / self.transcript.bytes_per_token)
        counted_tokens, added_bytes = self._counted
        return counted_tokens + added_bytes // _BYTES_PER_NEW_TOKEN

    @property
    def bytes_per_token(self) -> float:
        return min(max(self.transcript.size_bytes / max(self.likely_tokens, 1), 1), 4)

    @property
    def room_bytes(self) -> int | None:
        """The size to which the prompt has to be compacted, or None if it fits as it is."""
        rooms = [self.room_tokens * self.bytes_per_token] if self.likely_tokens > self.room_tokens else []
        # No thrift would pay for such a result, so a part of it serves the task better than a hold.
        affordable = self.model.tokens_within(self.budget, "input") - self.max_tokens
        if self.transcript.new_result_bytes > EXCERPT_BYTES and self.most_tokens > affordable:
            rooms.append(max(affordable / 2, EXCERPT_BYTES))
        return int(min(rooms)) if rooms else None

    def learn_from(self, fault: Fault) -> bool:
        """Adjust the limits after a server's refusal. Returns False if another request would be no different."""
        transcript, cap = self.transcript, self.max_tokens
        if fault.refused == "tokens":
            # Servers word this in too many ways to read, but all take the shorter cap.
            self.limits.max_tokens = None if self.model.max_tokens else SHORT_REPLY_TOKENS
            return self.max_tokens < cap
        if fault.refused != "length":
            return False
        if fault.context_tokens is None:
            guess = (min(self.likely_tokens, self.room_tokens) + cap) // 2
            transcript.window_guesses[str(self.model)] = max(guess, _SMALLEST_TOKENS)
        else:
            self.limits.context_tokens = min(fault.context_tokens, self.tokens)
        if self.max_tokens == cap and self.likely_tokens <= self.room_tokens:
            # So the estimate was too low.
            transcript.counted = None
            transcript.bytes_per_token = transcript.size_bytes / (self.room_tokens * 1.5)
        return True

    @property
    def _counted(self) -> tuple[int, int] | None:
        """The last count, and the bytes added since. One model's count says nothing of another's."""
        counted = self.transcript.counted
        if counted is None or counted.model != str(self.model):
            return None
        return counted.tokens, self.transcript.size_bytes - counted.size_bytes
