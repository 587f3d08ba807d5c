"""What became of the writes of work that failed."""

from typing import Literal

from retinue.schemas.base import Frozen
from retinue.schemas.limits import TASK_ID_BYTES
from retinue.schemas.values.value import fitted

UndoOutcome = Literal["undone", "did_nothing", "no_undo", "not_undone", "in_doubt", "undo_in_doubt"]
"""`in_doubt` means that nobody has said whether the write acted, and `undo_in_doubt` whether its undo did."""

GONE: tuple[UndoOutcome, ...] = ("undone", "did_nothing")
"""The outcomes after which nothing of a write is left."""

RESULT = "result"
"""The parameter in which an undo takes the result of the call that it undoes."""


class WriteReport(Frozen):
    """One write in an envelope's `undone` or `standing`."""

    step: str
    tool: str
    call: str
    """The call with its arguments. A sensitive tool's are masked."""
    outcome: UndoOutcome
    reason: str

    def __str__(self) -> str:
        return f"{self.call} at `{self.step}`: {self.reason}"


def undo_id(task_id: str) -> str:
    """The id of the task with which an operator undoes another."""
    return fitted(f"{task_id}-undo", TASK_ID_BYTES)
