"""Keeps what a caller has been shown of an answer true to the newest attempt, and at last to the record."""

from collections.abc import Iterator

from retinue.schemas.stream import Ending, Piece, StreamEvent

_CLOSED = 2**32 - 1


class AnswerText:
    """The text events since the last `discard` always add up to a start of one attempt's text."""

    def __init__(self) -> None:
        self.cursor = (0, 0)
        """The request that is being shown, and the number of its next piece."""
        self._request_id = ""
        self._failed: set[str] = set()
        self._shown: list[str] = []

    def take(self, pieces: list[Piece]) -> Iterator[StreamEvent]:
        """`pieces` are in order. Some may be repeats, and some may be missing."""
        if pieces and self.cursor == (0, 0):
            # Whoever joins late need not see the attempts that are over.
            pieces = [piece for piece in pieces if piece.asked_at == pieces[-1].asked_at]
        for piece in pieces:
            if piece.asked_at > self.cursor[0]:
                yield from self._discard("retry")
                is_void = piece.request_id in self._failed
                self.cursor, self._request_id = (piece.asked_at, _CLOSED if is_void else 0), piece.request_id
            if (piece.asked_at, piece.number) == self.cursor:
                self.cursor = (piece.asked_at, piece.number + 1)
                yield from self._add(piece.text)
            if piece.asked_at == self.cursor[0] and piece.ending:
                self.cursor = (piece.asked_at, _CLOSED)
                yield from self._discard(piece.ending)

    def note_failure(self, request_id: str) -> Iterator[StreamEvent]:
        """The ledger says that a request has failed. A worker that has died could not say so itself."""
        self._failed.add(request_id)
        if request_id == self._request_id:
            self.cursor = (self.cursor[0], _CLOSED)
            yield from self._discard("retry")

    def finish(self, answer: object) -> Iterator[StreamEvent]:
        """Make the text equal to the recorded answer, or to nothing if that is not text."""
        text, shown = answer if isinstance(answer, str) else "", "".join(self._shown)
        if not text.startswith(shown):
            yield from self._discard("retry")
            shown = ""
        yield from self._add(text[len(shown) :])

    def _add(self, text: str) -> Iterator[StreamEvent]:
        if text:
            self._shown.append(text)
            yield StreamEvent(kind="text", text=text)

    def _discard(self, reason: Ending) -> Iterator[StreamEvent]:
        if self._shown:
            self._shown = []
            yield StreamEvent(kind="discard", reason=reason)
