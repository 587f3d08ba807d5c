"""Classifies a failed request: whether a retry can succeed, and whether it may have been billed."""

import re
from contextlib import suppress
from typing import Any

import orjson
from pydantic_ai import exceptions

from retinue.endpoints import SignInError
from retinue.http_limits import cut_off_in
from retinue.schemas.payloads.calls import Fault
from retinue.schemas.values.value import as_text

_BAD_REQUEST_STATUSES = (400, 413, 422)
_RETRYABLE_STATUSES = (408, 409, 425, 429)
_LIMIT_STATUSES = (429, 529)
_OVERLOADED = re.compile("overloaded|high demand|capacity|too busy", re.IGNORECASE)
_DAILY = re.compile("per[- ]day", re.IGNORECASE)
# A gateway gave up waiting. The model behind it may have answered all the same.
_MAYBE_BILLED_STATUSES = (408, 502, 504, 524)

# Providers' own error codes, which are more specific than the HTTP status.
_MINIMAX_FINAL = ("1004", "1008", "1026", "1027", "1042", "2013", "2049", "2056")
_MINIMAX_RATE_LIMITS = ("1002", "1039", "1041", "2045")
_NO_MONEY_CODES = ("exceeded_current_quota_error", "1113")  # Moonshot's and Zhipu's
_NO_MONEY = re.compile(r"insufficient[ _](balance|quota)", re.IGNORECASE)
_DASHSCOPE_SPENT = re.compile(r"(free|hour|week|month) allocated quota", re.IGNORECASE)
# Groq has refused what the model wrote, and another attempt may do better.
_MODELS_SLIPS = ("tool_use_failed", "json_validate_failed", "output_parse_failed")
_CREDENTIAL_ERRORS = (
    "botocore.exceptions.NoCredentialsError",
    "botocore.exceptions.SSOError",
    "botocore.exceptions.TokenRetrievalError",
    "google.auth.exceptions.GoogleAuthError",
)
# MiniMax ends a message with its code.
_TRAILING_CODE = re.compile(r"\((\d{4})\)$")

# Gemini's `"retryDelay": "7s"`, OpenAI's and Groq's "try again in 1m3.5s", and Azure's "retry after 6 seconds".
_AMOUNT = re.compile(r"(\d{1,9}(?:\.\d{1,12})?) ?(ms|milli|s|m|h)")
_DELAY = re.compile(
    rf'(?:"retryDelay":"|(?:try again|retry) (?:in|after) )((?:{_AMOUNT.pattern})+)', re.IGNORECASE
)
_SECONDS_PER = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600}

# Pydantic AI knows some of the ways in which servers say that a prompt is too long. These are others.
_TOO_LONG = re.compile(
    r"(?:prompt|input) is too long|maximum context length|reduce the length of the (?:messages|prompt)"
    r"|exceed\w* (?:\w+\W+){0,4}?(?:context|token limit|max\w* length)|context (?:window|length) exceed"
    r"|input token(?:s| count \(\d+\)) exceed"
    r"|range of input length|longer than (?:\w+\W+){0,3}?(?:context|model) length|maximum prompt length",
    re.IGNORECASE,
)
_WINDOW = re.compile(
    r"(?:maximum (?:context|prompt|model) length (?:is|of)|context (?:size|length|window)(?: is| of)?"
    r"|configured limit of|token limit:?|tokens allowed|length should be \[1,|> )[ (]*(\d[\d,]{2,})"
    r"|(\d{3,}) maximum context length",
    re.IGNORECASE,
)


class BrokenStream(Exception):
    """A stream has failed after it began, so the request may be billed, whatever the error's cause says."""

    def __init__(self, silent_seconds: float | None) -> None:
        self.silent_seconds = silent_seconds


def fault_of(error: Exception, vendor: str = "") -> Fault:
    if isinstance(error, BrokenStream):
        if error.silent_seconds is not None:
            message = f"the reply fell silent for {error.silent_seconds:g}s"
            return Fault(kind="timeout", message=message, may_have_acted=True)
        assert isinstance(error.__cause__, Exception)
        return fault_of(error.__cause__, vendor).model_copy(update={"may_have_acted": True})
    if cut_off := cut_off_in(error):
        return Fault(kind="too_large", message=str(cut_off), may_have_acted=True)
    if _is_about_credentials(error):
        return Fault(kind="transient", message=f"the worker cannot sign in: {error}", may_have_acted=False)
    body = getattr(error, "body", None)
    server_message, codes = _parse_error_body(body)
    codes += _TRAILING_CODE.findall(server_message)
    if any(code in _MODELS_SLIPS for code in codes):
        return Fault(kind="transient", message=server_message, may_have_acted=True)
    final = _is_out_of_money(error, vendor, server_message, codes) or any(
        it in _MINIMAX_FINAL for it in codes
    )
    # Under HTTP 200, a gateway gives the real status as the error's code.
    status = next((int(code) for code in codes if re.fullmatch("[45][0-9][0-9]", code)), None)

    if isinstance(error, exceptions.ModelHTTPError):
        status, billed = error.status_code, error.in_stream and error.status_code not in _LIMIT_STATUSES
        message = f"HTTP {status}: {server_message or (as_text(body) if body else 'no reason given')}"
    elif isinstance(error, exceptions.ModelConnectionError):
        billed = error.phase not in ("pool", "connect")
        message = "the connection broke" if billed else "cannot connect to the server"
    elif isinstance(error, exceptions.UserError | exceptions.ModelRequestRejectedError):
        message, final, billed = server_message or str(error), True, False
    else:
        # An error in the body of an HTTP 200 is a refusal. Anything else that cannot be read may be a reply.
        message, billed = (
            server_message or f"the reply cannot be read ({type(error).__name__}: {error})",
            not server_message,
        )
    final = final or (status is not None and status < 500 and status not in _RETRYABLE_STATUSES)
    if status in (None, *_BAD_REQUEST_STATUSES) and _is_too_long(error, server_message):
        stated = _WINDOW.search(server_message)
        window = stated and int(stated[stated.lastindex or 0].replace(",", ""))
        return Fault(
            kind="permanent", message=message, may_have_acted=False, refused="length", context_tokens=window
        )
    refused: Any = status in _BAD_REQUEST_STATUSES and (
        "tokens" if "tokens" in server_message.lower() else "content"
    )
    delay = getattr(error, "retry_after", None) or _delay_in(as_text(body))
    is_limited = _is_at_a_limit(error, status, server_message, codes)
    final = final or (is_limited and _outlasts_any_wait(server_message, as_text(body), delay))
    return Fault(
        kind="permanent" if final else "transient",
        message=message,
        may_have_acted=billed or status in _MAYBE_BILLED_STATUSES,
        retry_after=delay,
        refused=refused or None,
        rate_limited=is_limited and not final,
    )


def _is_at_a_limit(error: Exception, status: int | None, server_message: str, codes: list[str]) -> bool:
    return (
        status in _LIMIT_STATUSES
        or isinstance(error, exceptions.ModelRateLimitError | exceptions.ModelOverloadedError)
        or (status == 503 and bool(_OVERLOADED.search(server_message)))
        or any(code in _MINIMAX_RATE_LIMITS for code in codes)
    )


def _outlasts_any_wait(server_message: str, body: str, delay: float | None) -> bool:
    """Whether a limit is a day's, or is smaller than this one request.

    Groq's daily limit frees up bit by bit, and says when. Gemini's names a delay that does not help.
    """
    is_daily = "PerDay" in body or bool(not delay and _DAILY.search(server_message))
    return is_daily or server_message.startswith("Request too large")


def _is_about_credentials(error: Exception) -> bool:
    """The clouds' SDKs are optional, so their errors are known by name."""
    names = {f"{it.__module__}.{it.__name__}" for it in type(error).__mro__}
    return isinstance(error, SignInError) or not names.isdisjoint(_CREDENTIAL_ERRORS)


def _is_out_of_money(error: Exception, vendor: str, server_message: str, codes: list[str]) -> bool:
    """Whether the account has run out of money, or of a quota that no wait of minutes renews."""
    if "insufficient_quota" in codes and (vendor == "alibaba" or "#token-limit" in server_message):
        # That is also what DashScope calls its limit on tokens a minute.
        return bool(_DASHSCOPE_SPENT.search(server_message))
    return (
        isinstance(error, exceptions.ModelQuotaExceededError)
        or any(code in _NO_MONEY_CODES for code in codes)
        or bool(_NO_MONEY.search(server_message))
    )


def _delay_in(body: str) -> float | None:
    """The seconds that a body says to wait."""
    if (stated := _DELAY.search(body)) is None:
        return None
    return sum(float(amount) * _SECONDS_PER[unit] for amount, unit in _AMOUNT.findall(stated[1].lower()))


def _is_too_long(error: Exception, server_message: str) -> bool:
    return isinstance(error, exceptions.ModelContextWindowExceededError) or bool(
        _TOO_LONG.search(server_message)
    )


def _parse_error_body(body: Any) -> tuple[str, list[str]]:
    """The message and the codes in an error body."""
    match body:
        case {"base_resp": {"status_code": int() as code, "status_msg": str() as message}} if code:
            return f"{message} ({code})", []
        case {"error": str() as message}:
            return message, []
        case {"error": dict() as inner} | {"Error": dict() as inner} | [dict() as inner]:
            return _parse_error_body(inner)
        case {"Message": str() as message}:  # Bedrock
            return message, []
        case {"message": str() as message, "metadata": {"raw": raw} as upstream} if raw:  # OpenRouter
            with suppress(ValueError, TypeError):
                raw = orjson.loads(raw)
            reason = _parse_error_body(raw)[0] or as_text(raw)
            return f"{message} ({upstream.get('provider_name')}): {reason}", [str(body.get("code"))]
        case {"message": str() as message}:
            return message, [str(body[key]) for key in ("code", "type") if body.get(key)]
    return "", []
