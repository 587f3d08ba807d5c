"""How one agent's work is judged by another: always by a validator, or by chance in a review."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field

from retinue.schemas.base import Frozen, OrOne, Section, Shorthand, braced
from retinue.schemas.value import digest

Risk = Literal["high", "medium", "low"]

VERDICT_SCHEMA = {"passed": "bool", "reason": "string"}
VERDICT_DUTY = "You are shown another agent's `input` and `output`. Say whether the output passes, and why."


def _share(rate: Any) -> Any:
    return float(rate.strip()[:-1]) / 100 if isinstance(rate, str) and rate.strip().endswith("%") else rate


Share = Annotated[
    float, Field(ge=0, le=1), Shorthand(_share, ({"type": "string", "pattern": r"^[\d. ]+%\s*$"},))
]


class Rates(Section):
    high: Share = 1
    medium: Share = 0.3
    low: Share = 0.05


class Review(Section):
    agent: Annotated[list[str], Field(min_length=1), OrOne]
    """One reviewer, or several. Any can fail it."""
    risk: Annotated[str, BeforeValidator(lambda it: it if it in get_args(Risk) else braced(it))] = Field(
        "high", examples=list(get_args(Risk))
    )
    """A level, or an expression over `output` and `args`."""
    rates: Rates = Field(default_factory=Rates)
    """The share that is sampled at each level of risk."""


class Repair(Frozen):
    """What came of returning a step's work to its author."""

    step: str
    reason: str
    status: str
    data: Any = None


def risk_named(value: Any) -> Risk:
    """An unknown risk is high."""
    said = value.strip().lower() if isinstance(value, str) else ""
    return "low" if said == "low" else "medium" if said == "medium" else "high"


def draw(*position: str) -> float:
    """A number from 0 up to 1 that depends on nothing else, so no replay or reset draws again."""
    return int(digest(*position)[:13], 16) / 16**13
