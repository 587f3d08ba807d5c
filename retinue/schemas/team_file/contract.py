"""An agent's role, as far as the engine can hold it to that: rules, states, anchors and signed instructions."""

import re
import unicodedata
from datetime import datetime
from typing import Annotated, Any

from pydantic import Field

from retinue.schemas.base import Expression, Frozen, Name, OrOne, Section
from retinue.schemas.team_file.fields import Schema

USER = "user"
"""The sender of whatever comes from outside."""

ENGINE_FIELDS = ("action", "state", "evidence")

# As models and people write them: in any letter case, full-width, or with another dash.
_DASH = "[-‐‑–—−－]"
# Neither a date nor a file's name is one: `data-2024-05`, `data-sales-1.csv`.
_ANCHOR = re.compile(
    rf"(?<![A-Z0-9])(EVENT|DATA|STATE){_DASH}(?!\d+{_DASH})([\w.]{{1,80}}){_DASH}(\d{{1,9}})"
    r"(?!\d|\.(?:[CT]SV|JSONL?|TXT|MD|XLSX?|PDF|LOG|XML|YA?ML|PARQUET|ZIP|GZ|PNG|JPE?G)\b)"
)
_ENDING = "(?:s|es|d|[a-z]?ed|[a-z]?ing)?(?![A-Za-z0-9])"
_SIGNED = re.compile(rf"{_DASH}\s?\d{{8}}\s?{_DASH}\s?\d{{1,9}}\s?{_DASH}\s?(?:NORMAL|URGENT)", re.IGNORECASE)
_ORDINARY = str.maketrans({chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)})


class Rule(Section):
    rule: str
    example: str
    forbid: str | None = None
    """An RE2 pattern that must not appear in the answer."""
    check: Expression | None = None
    """An expression over `output` and `args` that must hold."""


class Action(Section):
    description: str = ""
    triggers: Annotated[list[Annotated[str, Field(min_length=1)]], OrOne] = Field(default_factory=list)
    output_schema: Schema = None
    to: Annotated[list[Name], OrOne] = Field(default_factory=list)
    """The states that it may lead to. With none, the state stays."""
    anchor: Name | None = None
    """The middle of its events' ids. By default, its name."""


class RoleState(Section):
    actions: dict[Name, Action] = Field(default_factory=dict)


class Dispatch(Frozen):
    """One instruction. Only the engine makes these."""

    id: str
    sender: str
    urgent: bool

    @classmethod
    def signed(cls, sender: str, at: datetime, number: int, *, urgent: bool) -> "Dispatch":
        urgency = "URGENT" if urgent else "NORMAL"
        return cls(id=f"{label(sender)}-{at:%Y%m%d}-{number:03}-{urgency}", sender=sender, urgent=urgent)


class Anchor(Frozen):
    id: str
    text: str
    digest: str = ""
    """Of the value that it stands for."""


def label(name: str) -> str:
    return re.sub(r"\W+", "_", unicodedata.normalize("NFKC", name)).upper()[:60]


def anchors_in(text: str) -> list[str]:
    found = _ANCHOR.findall(unicodedata.normalize("NFKC", text).upper())
    return list(dict.fromkeys(f"{kind}-{topic}-{int(number):03}" for kind, topic, number in found))


def signatures_in(text: str) -> list[str]:
    """Without the sender, since Chinese does not show where a name begins."""
    return [
        re.sub(_DASH, "-", "".join(it.split())).upper() for it in _SIGNED.findall(text.translate(_ORDINARY))
    ]


def unsigned(text: str) -> str:
    """With nothing left in it that looks like a signature."""
    for found in reversed(list(_SIGNED.finditer(text.translate(_ORDINARY)))):
        text = f"{text[: found.start()]} (no signature){text[found.end() :]}"
    return text


def is_triggered(name: str, action: Action, request: str) -> bool:
    """An English trigger is a word with its endings, so `beg` is found in `begging` and not in `begin`."""
    words = unicodedata.normalize("NFKC", request)
    return any(
        re.search(
            f"(?<![A-Za-z0-9]){re.escape(trigger)}{_ENDING}" if trigger.isascii() else re.escape(trigger),
            words,
            re.IGNORECASE,
        )
        for trigger in action.triggers or [name]
    )


def fields_of(spec: Any) -> dict[str, Any] | None:
    """None unless the schema is a mapping of fields."""
    return spec if isinstance(spec, dict) and list(spec) not in (["json_schema"], ["one_of"]) else None
