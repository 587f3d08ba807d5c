"""The two kinds of error: one that a command reports, and one that ends a step or a task."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, Literal, get_args

ErrorCode = Literal[
    "invalid_input",
    "invalid_output",
    "validation_failed",
    "budget_exceeded",
    "loop_limit",
    "model_error",
    "tool_error",
    "in_doubt",
    "timeout",
    "agent_paused",
    "too_large",
    "expression_error",
    "flow_failed",
    "function_error",
]

_MESSAGE_BYTES = 4000


class RetinueError(Exception):
    """An error that the user can put right. The message says what is wrong and how to fix it."""


class NotFound(RetinueError):
    pass


class Conflict(RetinueError):
    """The request conflicts with the current state."""


class Unavailable(RetinueError):
    """A service or a worker is unreachable, so the request may succeed later."""


class Failure(Exception):
    """Ends a step, and with it the task unless a `tolerate` allows it."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        self.code: ErrorCode = code
        self.message = clip(message, _MESSAGE_BYTES)
        super().__init__(self.message)

    @property
    def is_final(self) -> bool:
        """Whether the failure ends the task, whatever `tolerate` or a fallback says.

        Either the team's author asked for it, or it was unforeseen and nobody knows what was done.
        """
        return self.code == "flow_failed"

    @classmethod
    def of(cls, error: BaseException | None) -> "Failure":
        """Convert an exception to a failure. An unforeseen exception becomes `flow_failed`."""
        if isinstance(error, Failure):
            return error
        code: Any = getattr(error, "type", None)
        if code in get_args(ErrorCode):
            return cls(code, getattr(error, "message", ""))
        return cls("flow_failed", f"a fault in Retinue itself: {type(error).__name__}: {error}")


def clip(text: str, limit_bytes: int) -> str:
    """Cut text to a size in UTF-8, ending in an ellipsis if anything was lost."""
    encoded = text.encode(errors="replace")
    if len(encoded) <= limit_bytes:
        return encoded.decode()
    return encoded[: limit_bytes - 3].decode(errors="ignore") + "…"


def suggest(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """The remedy for an unknown name: the closest known name, or else a list of the known ones."""
    by_lower = {option.lower(): option for option in known}
    if close := get_close_matches(name.lower(), by_lower, n=1):
        return f"did you mean `{by_lower[close[0]]}`?"
    listed = ", ".join(f"`{option}`" for option in list(by_lower.values())[:16])
    choices = listed and f"use one of {listed}{', …' if len(by_lower) > 16 else ''}"
    return ", or ".join(filter(None, [choices, otherwise])) or "remove it"
