"""Somebody's judgement of a task's result, or of one round of a conversation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints

from retinue.schemas.base import Section
from retinue.schemas.errors import Failure
from retinue.schemas.limits import INLINE_BYTES, in_units
from retinue.schemas.values.value import encode_given

Rating = Literal["good", "bad"]

GOOD_SCORE = 0.5
"""The lowest score that counts as `good`."""


class Feedback(Section):
    score: float = Field(ge=0, le=1)
    """From 0, the worst, to 1, the best."""
    by: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
    round: int | None = Field(None, ge=1, lt=2**32)
    note: str = Field("", max_length=4000)
    expected: Any = None
    """The answer that would have been right."""

    def within_limits(self) -> Self:
        if len(encode_given(self.expected)) > INLINE_BYTES:
            raise Failure("too_large", f"`expected` is over {in_units(INLINE_BYTES)}, which is the limit")
        return self
