"""Verdicts on an agent's work: a validator judges every result, and a review judges a sample."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field

from retinue.schemas.base import Frozen, OrOne, Section, Shorthand, braced
from retinue.schemas.values.value import digest

Risk = Literal["high", "medium", "low"]

VERDICT_SCHEMA = {"passed": "bool", "reason": "string"}
VERDICT_DUTY = "You are shown another agent's `input` and `output`. Say whether the output passes, and why."


def _parse_percentage(rate: Any) -> Any:
    return float(rate.strip()[:-1]) / 100 if isinstance(rate, str) and rate.strip().endswith("%") else rate


Share = Annotated[
    float, Field(ge=0, le=1), Shorthand(_parse_percentage, ({"type": "string", "pattern": r"^[\d. ]+%\s*$"},))
]


class Rates(Section):
    high: Share = 1
    """The share of high-risk results to review, such as 1 or 100%."""
    medium: Share = 0.3
    """The share of medium-risk results to review, such as 0.3 or 30%."""
    low: Share = 0.05
    """The share of low-risk results to review, such as 0.05 or 5%."""


class Review(Section):
    agent: Annotated[list[str], Field(min_length=1), OrOne]
    """The agent that reviews, or several. Any of them can fail the result."""
    risk: Annotated[
        str, BeforeValidator(lambda value: value if value in get_args(Risk) else braced(value))
    ] = Field("high", examples=list(get_args(Risk)))
    """The result's risk: `high`, `medium`, `low`, or an expression over `output` and `args` that gives one."""
    rates: Rates = Field(default_factory=Rates)
    """The share of results to review at each level of risk."""


class Repair(Frozen):
    """The outcome of returning a step's work to the agent that did it."""

    step: str
    reason: str
    status: str
    data: Any = None


def parse_risk(value: Any) -> Risk:
    """Read a level of risk. An unknown one counts as high."""
    level = value.strip().lower() if isinstance(value, str) else ""
    return "low" if level == "low" else "medium" if level == "medium" else "high"


def draw(*position: str) -> float:
    """A number in [0, 1) that depends only on `position`, so a replay or a reset draws the same one."""
    return int(digest(*position)[:13], 16) / 16**13
