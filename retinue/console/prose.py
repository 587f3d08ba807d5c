"""Adapts the engine's sentences to a page. They were written for a terminal."""

import re
from decimal import Decimal

from markupsafe import Markup

TYPES = {
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "boolean": "yes or no",
    "array": "a list",
    "object": "a JSON object",
    "null": "blank",
}

_WRONG_TYPE = re.compile(f" is not of type '({'|'.join(TYPES)})'(?!,)")
_UNEXPECTED = re.compile(r"Additional properties are not allowed \((.{1,200}?) w(?:as|ere) unexpected\)")
# Only the engine's own phrases, since a text may quote a model or a user.
_COMMAND_ADVICE = re.compile(
    r"; (?:`retinue (?:holds|tasks)` lists (?:the open ones|the tasks|those that it has)"
    r"|(?:see|look at) `retinue (?:status|holds)`"
    r"|start one with `retinue worker PATH`(?:, and (?:answer|send it) again)?"
    r"|`retinue (?:agents|tools) release [^`]+` ends that"
    r"|`retinue trace` shows (?:them|what it did))"
)
_EXPONENT = re.compile(r"(?<=\$)\d(?:\.\d+)?e[-+]\d\d\b")
_QUOTED = re.compile(r"`([^`\n]+)`")


def html(text: str) -> Markup:
    """The text, escaped, with what stands between backticks as code."""
    parts = _QUOTED.split(_adapted(text))
    return Markup().join(Markup("<code>%s</code>") % part if n % 2 else part for n, part in enumerate(parts))


def plain(text: str) -> str:
    """The same, for where a page can have no markup."""
    return _QUOTED.sub(r"\1", _adapted(text))


def sentence(text: str) -> str:
    text = _adapted(text)
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?", "!")) else ".")


def decimal(number: float | str) -> str:
    return format(Decimal(str(number)), "f")


def _adapted(text: str) -> str:
    text = _WRONG_TYPE.sub(lambda found: f" is not {TYPES[found[1]]}", text)
    text = _UNEXPECTED.sub(
        r"there is no place for \1", text.replace("' is a required property", "' is missing")
    )
    return _EXPONENT.sub(lambda found: decimal(found[0]), _COMMAND_ADVICE.sub("", text))
