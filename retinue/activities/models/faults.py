"""Sorts a failed request: whether waiting can heal it, and whether it may have been billed."""

import re
from typing import Any

from pydantic_ai import exceptions

from retinue.schemas.calls import Fault
from retinue.schemas.value import as_text

_HEALING_STATUSES = (408, 409, 425, 429)
# A gateway gave up waiting. The model behind it may have answered all the same.
_MAYBE_BILLED_STATUSES = (408, 502, 504, 524)

# MiniMax sends these under HTTP 200, 402, 429 or 500, in `base_resp` or at the end of the message.
_MINIMAX_PERMANENT = (1004, 1008, 1026, 1039, 2013, 2049)
_MINIMAX_RATE_LIMIT = 1002
_NO_MONEY = re.compile(r"insufficient[ _](balance|quota)|\(1008\)", re.IGNORECASE)


def fault_of(error: Exception) -> Fault:
    body = getattr(error, "body", None)
    said, code = _providers_words(body)
    retry_after = getattr(error, "retry_after", None)
    final = isinstance(error, exceptions.ModelQuotaExceededError) or code in _MINIMAX_PERMANENT
    final = final or bool(_NO_MONEY.search(said))

    if isinstance(error, exceptions.ModelHTTPError):
        status = error.status_code
        message = f"HTTP {status}: {said or (as_text(body) if body else 'no reason given')}"
        final = final or (status < 500 and status not in _HEALING_STATUSES)
        billed = status in _MAYBE_BILLED_STATUSES
    elif isinstance(error, exceptions.ModelConnectionError):
        billed = error.phase not in ("pool", "connect")
        message = "the connection broke" if billed else "cannot connect to the server"
    elif isinstance(error, exceptions.UserError | exceptions.ModelRequestRejectedError):
        message, final, billed = said or str(error), True, False
    else:
        # An error in the body of an HTTP 200 is a refusal. Anything else that cannot be read may be a reply.
        message, billed = said or f"the reply cannot be read ({type(error).__name__}: {error})", not said
    return Fault(
        kind="permanent" if final else "transient",
        message=message,
        may_have_acted=billed,
        retry_after=retry_after,
        rate_limited=not final
        and (getattr(error, "status_code", None) == 429 or code == _MINIMAX_RATE_LIMIT),
    )


def _providers_words(body: Any) -> tuple[str, Any]:
    """The message and the code in an error body."""
    match body:
        case {"base_resp": {"status_code": int() as code, "status_msg": str() as message}} if code:
            return f"{message} ({code})", code
        case {"error": str() as message}:
            return message, None
        case {"error": dict() as inner}:
            return _providers_words(inner)
        case {"message": str() as message}:
            return message, None
    return "", None
