"""The base classes of all records, and the types that the sections of a team file share."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache, partial
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from retinue.schemas.errors import suggest

Location = tuple[str | int, ...]
"""A path of keys and list indexes into a team file."""


class Mistake(ValueError):
    """A fault in something that an author wrote, with its remedy and where it is below the value checked."""

    def __init__(self, problem: str, remedy: str, at: Location = ()) -> None:
        super().__init__(f"{problem}; {remedy}")
        self.problem = problem
        self.remedy = remedy
        self.at = at


def first_fault(invalid: ValidationError) -> str:
    error = invalid.errors()[0]
    where = "".join(f"`{key}`: " for key in error["loc"])
    return where + error["msg"].removeprefix("Value error, ").partition(" or instance")[0]


def omitted(default: Any) -> Any:
    """A field that is left out of the JSON while it has its default.

    A field that a later release adds to a request has to be one. A request's size decides where a workflow
    task ends, so a replay needs the same bytes.
    """
    # Both spare each record a call of Python code: of a lambda, and of `deepcopy` for an empty list or dict.
    is_default = partial(operator.eq, default)
    if default in ([], {}):
        return Field(default_factory=type(default), exclude_if=is_default)
    return Field(default, exclude_if=is_default)


def stored_as(name: str, default: Any = ...) -> Any:
    """A field that has another name in JSON, because a release has stored it under that one."""
    return Field(default, validation_alias=name, serialization_alias=name)


class Frozen(BaseModel):
    """An immutable record."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Mutable(BaseModel):
    """A part of a workflow's state."""

    model_config = ConfigDict(defer_build=True, validate_by_name=True, serialize_by_alias=True)


class Section(Frozen):
    """A mapping in a team file, in which an unknown key is a mistake."""

    model_config = ConfigDict(
        serialize_by_alias=True, allow_inf_nan=False, json_schema_extra={"additionalProperties": False}
    )

    @classmethod
    def known_keys(cls) -> list[str]:
        return [spec.alias or name for name, spec in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and not _key_set(cls).issuperset(data):
            key = next(key for key in data if key not in _key_set(cls))
            raise Mistake(f"unknown key `{key}`", suggest(key, cls.known_keys()), at=(key,))
        return data


@cache
def _key_set(section: type[Section]) -> frozenset[str]:
    """Cached, since requests and a task's state hold sections too, and are parsed all the time."""
    return frozenset(section.known_keys())


@dataclass(frozen=True)
class Shorthand:
    """Annotates a value that authors may write in other ways. `expand` spells those out before validation."""

    expand: Callable[[Any], Any]
    forms: tuple[dict[str, Any], ...] = field(default=({"type": "string"},), compare=False)
    """Their JSON Schemas. With none, one item stands for a list of it."""
    alone: bool = False
    """Whether the forms cover the long way too."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_before_validator_function(self.expand, handler(source))

    def __get_pydantic_json_schema__(self, core: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        if self.alone:
            return {"anyOf": list(self.forms)}
        long = handler(core)
        return {"anyOf": [long, *(self.forms or [long["items"]])]}


_SECONDS_PER = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds(duration: Any) -> float:
    """Read a duration such as `500ms` or `2h`. A bare number is seconds."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d)?", str(duration).strip(), re.IGNORECASE)
    if match is None:
        raise Mistake(f"`{duration}` is not a duration", "write it like 500ms, 30s, 10m, 2h or 7d")
    value = float(match[1]) * _SECONDS_PER[(match[2] or "s").lower()]
    if not 0.001 <= value <= 366 * _SECONDS_PER["d"]:
        raise Mistake(f"the duration `{duration}` is out of range", "keep it between 1ms and 366d")
    return value


def moment(time: Any) -> datetime:
    """Read a time. Without its offset from UTC, it could mean any of many."""
    try:
        parsed = datetime.fromisoformat(time.strip()) if isinstance(time, str) else None
        if parsed is not None and parsed.tzinfo is not None:
            return parsed.astimezone(UTC)
    except (ValueError, OverflowError):
        parsed = None
    problem = "is not a time" if parsed is None else "has no time zone"
    raise Mistake(
        f"`{str(time)[:100]}` {problem}", "write it like 2030-01-31T09:00:00+01:00, or with Z for UTC"
    )


def retention(text: str) -> float:
    """Read how long bodies are kept, which may be years, written in days.

    An erasure cannot be undone, so a bare number is refused and not taken for seconds.
    """
    if days := re.fullmatch(r"([1-9]\d{0,3}) ?d", text.strip(), re.IGNORECASE):
        return int(days[1]) * _SECONDS_PER["d"]
    if not re.fullmatch(r"[\d.]+ ?(ms|s|h|d)", text.strip()):
        raise Mistake(
            f"`{text}` does not say how long to keep bodies", "write days or hours, like 30d or 12h"
        )
    return seconds(text)


NAME = r"\w[\w.-]{0,63}"


def _name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise Mistake(f"`{name}` cannot be a name", "use up to 64 letters, digits, `_`, `-` and `.`")
    return name


def braced(expression: Any) -> Any:
    """Put a bare expression in `{{ }}`, so that expressions and templates are one thing from here on."""
    if isinstance(expression, bool):
        expression = str(expression).lower()
    if not isinstance(expression, str):
        return expression
    text = expression.strip()
    if not text.startswith("{{"):
        return "{{ " + text + " }}"
    if text.count("{{") > 1 or not text.endswith("}}"):
        raise Mistake(f"`{text}` is text, not one expression", "write the expression without `{{ }}`")
    return text


def listed(items: Any) -> Any:
    """One item may stand for a list of one."""
    return [items] if isinstance(items, dict | str) else items


VARIABLE = re.compile(r"\$\{(\w+)}")
"""A `${VARIABLE}`, which the worker reads from its environment at the moment of use."""


def _variable_name(name: str) -> str:
    # The value is left out of the message, because it is probably a key.
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise Mistake("this is not a variable's name", "write the bare name, such as GATEWAY_KEY")
    return name


_DURATION = {
    "type": "string",
    "pattern": r"^\s*\d+(\.\d+)? ?([mM][sS]|[smhdSMHD])?\s*$",
    "patternErrorMessage": "Write a duration like 500ms, 30s, 10m, 2h or 7d.",
}

VariableName = Annotated[str, AfterValidator(_variable_name)]
Name = Annotated[str, AfterValidator(_name)]
Seconds = Annotated[float, Shorthand(seconds, (_DURATION, {"type": "number", "minimum": 0.001}), alone=True)]
Count = Annotated[int, Field(ge=0)]
Effect = Literal["read", "idempotent", "write"]
Expression = Annotated[str, Shorthand(braced, ({"type": "boolean"},))]
OrOne = Shorthand(listed, forms=())
"""Annotates a list."""

Template = Any
"""Any JSON whose strings may hold `{{ expressions }}`."""
