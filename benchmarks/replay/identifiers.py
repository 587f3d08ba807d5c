"""Finds the identifiers that a recorded call took from earlier in its conversation."""

import re
from collections.abc import Iterator
from typing import Any

from benchmarks.replay.messages import text_of
from benchmarks.replay.recordings import Call, Recording, Reply

# One word of four or more characters with a digit, or five or more capitals: `ann_17`, `7781`, `QWXZB`.
_IDENTIFIER = re.compile(r"(?=.*\d)[\w#@.-]{4,}|[A-Z]{5,}")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def identifiers_in(value: Any) -> Iterator[str]:
    """The strings and integers in a JSON value that look like identifiers. A date is not one."""
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from identifiers_in(part)
    elif isinstance(value, str | int) and _IDENTIFIER.fullmatch(str(value)) and not _DATE.match(str(value)):
        yield str(value)


def mentions(text: str, identifier: str) -> bool:
    """`A-12` is not mentioned by `A-123`."""
    return any(
        not re.search(
            r"[A-Za-z0-9]", text[max(it.start() - 1, 0) : it.start()] + text[it.end() : it.end() + 1]
        )
        for it in re.finditer(re.escape(identifier), text)
    )


def needed_by(call: Call, reply: Reply, recording: Recording) -> list[str]:
    """Those in its arguments that the policy, the user or a tool had shown. The model made up any others."""
    earlier = recording.messages[: reply.position]
    shown = "\n".join(text_of(it) for it in earlier if it["role"] != "assistant")
    return sorted(it for it in set(identifiers_in(call.arguments)) if mentions(shown, it))
