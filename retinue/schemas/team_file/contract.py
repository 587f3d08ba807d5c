"""The parts of an agent's role that the engine enforces: rules, states, anchors and signed instructions."""

import re
import unicodedata
from datetime import datetime
from typing import Annotated, Any

from pydantic import Field

from retinue.schemas.base import Expression, Frozen, Name, OrOne, Section
from retinue.schemas.team_file.fields import Schema

USER = "user"
"""The sender of any input that comes from outside the team."""

ENGINE_FIELDS = ("action", "state", "evidence")

# Models and people write anchors and signatures in any letter case, full-width, or with another dash.
_DASH = "[-‐‑–—−－]"
# A date or a file's name is not an anchor: `data-2024-05`, `data-sales-1.csv`.
_ANCHOR = re.compile(
    rf"(?<![A-Z0-9])(EVENT|DATA|STATE){_DASH}(?!\d+{_DASH})([\w.]{{1,80}}){_DASH}(\d{{1,9}})"
    r"(?!\d|\.(?:[CT]SV|JSONL?|TXT|MD|XLSX?|PDF|LOG|XML|YA?ML|PARQUET|ZIP|GZ|PNG|JPE?G)\b)"
)
_ENGLISH_ENDING = "(?:s|es|d|[a-z]?ed|[a-z]?ing)?(?![A-Za-z0-9])"
_SIGNATURE = re.compile(
    rf"{_DASH}\s?\d{{8}}\s?{_DASH}\s?\d{{1,9}}\s?{_DASH}\s?(?:NORMAL|URGENT)", re.IGNORECASE
)
_FULL_WIDTH_TO_ASCII = str.maketrans({chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)})


class Rule(Section):
    rule: str
    """The rule, in words for the agent's prompt."""
    example: str
    """An example of following the rule, which also goes into the prompt."""
    forbid: str | None = None
    """An RE2 pattern that must not appear in the answer."""
    check: Expression | None = None
    """An expression over `output` and `args`. An answer is refused unless it is true."""


class Action(Section):
    description: str = ""
    """What the action does."""
    triggers: Annotated[list[Annotated[str, Field(min_length=1)]], OrOne] = Field(default_factory=list)
    """The words in a request that call for this action. By default, the action's name."""
    output_schema: Schema = None
    """The fields that the answer has with this action, besides those of the agent's `output_schema`."""
    to: Annotated[list[Name], OrOne] = Field(default_factory=list)
    """The states that the action may lead to. With none, the state does not change."""
    anchor: Name | None = None
    """The middle part of the anchors of this action's events. By default, the action's name."""


class RoleState(Section):
    actions: dict[Name, Action] = Field(default_factory=dict)
    """The actions that the agent may take in this state, by name."""


class Dispatch(Frozen):
    """A signed instruction to an agent. Only the engine creates these."""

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
    """The digest of the value that the anchor refers to."""


def label(name: str) -> str:
    return re.sub(r"\W+", "_", unicodedata.normalize("NFKC", name)).upper()[:60]


def anchors_in(text: str) -> list[str]:
    found = _ANCHOR.findall(unicodedata.normalize("NFKC", text).upper())
    return list(dict.fromkeys(f"{kind}-{topic}-{int(number):03}" for kind, topic, number in found))


def signatures_in(text: str) -> list[str]:
    """The signatures in a text, without their senders, since Chinese does not show where a name begins."""
    return [
        re.sub(_DASH, "-", "".join(signature.split())).upper()
        for signature in _SIGNATURE.findall(text.translate(_FULL_WIDTH_TO_ASCII))
    ]


def unsigned(text: str) -> str:
    """The text, with anything that looks like a signature struck out."""
    for found in reversed(list(_SIGNATURE.finditer(text.translate(_FULL_WIDTH_TO_ASCII)))):
        text = f"{text[: found.start()]} (no signature){text[found.end() :]}"
    return text


def is_triggered(name: str, action: Action, request: str) -> bool:
    """Whether a request contains one of the action's triggers.

    An English trigger matches a whole word with its endings, so `beg` is found in `begging` and not in
    `begin`.
    """
    words = unicodedata.normalize("NFKC", request)
    return any(
        re.search(
            f"(?<![A-Za-z0-9]){re.escape(trigger)}{_ENGLISH_ENDING}"
            if trigger.isascii()
            else re.escape(trigger),
            words,
            re.IGNORECASE,
        )
        for trigger in action.triggers or [name]
    )


def fields_of(spec: Any) -> dict[str, Any] | None:
    """The fields of a short schema, or None if it is not a mapping of fields."""
    return spec if isinstance(spec, dict) and list(spec) not in (["json_schema"], ["one_of"]) else None
