"""Checks data against JSON Schema, with no network and no pattern that can run for ever."""

from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from functools import partial
from itertools import islice
from typing import Any, get_args

from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from pydantic import UUID4, AnyUrl, TypeAdapter
from referencing.jsonschema import DRAFT202012

from retinue.schemas.base import Mistake
from retinue.schemas.errors import clip
from retinue.schemas.limits import NESTING_LEVELS
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.team_file.team import Team
from retinue.schemas.values.value import canonical
from retinue.teams import patterns

# References may fetch a URL or recurse. The other two keywords would use Python's own regular expressions.
_REFUSED = ("$ref", "$dynamicRef", "patternProperties", "$schema")
_MOST_PARTS = 20_000
# The class of a UUID comes from pydantic, since workflows may not import the module that makes random ones.
_FORMATS = {
    "date": date,
    "date-time": datetime,
    "time": time,
    "duration": timedelta,
    "uuid": get_args(UUID4)[0],
    "uri": AnyUrl,
}


def _pattern(_validator: Any, pattern: str, instance: Any, _schema: Any) -> Iterator[ValidationError]:
    if isinstance(instance, str) and patterns.find(pattern, instance) is None:
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def _unique_items(_validator: Any, unique: bool, instance: Any, _schema: Any) -> Iterator[ValidationError]:
    # The library's own check compares every pair of items.
    if unique and isinstance(instance, list) and len(set(map(canonical, instance))) < len(instance):
        yield ValidationError("it has the same item twice")


_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator, {"pattern": _pattern, "uniqueItems": _unique_items}
)


def _format_checker() -> FormatChecker:
    """It takes what pydantic takes, since that is what a schema's own class will read the data with."""
    checker = FormatChecker(formats=())
    for name, kind in _FORMATS.items():
        checker.checks(name, raises=ValueError)(partial(_is_readable_as, TypeAdapter(kind)))
    return checker


def _is_readable_as(adapter: TypeAdapter[Any], instance: Any) -> bool:
    return not isinstance(instance, str) or adapter.validate_python(instance) is not None


_FORMAT_CHECKER = _format_checker()


def faults(data: Any, schema: JsonSchema, *, checks_formats: bool = False) -> list[ValidationError]:
    """The first few ways in which the data does not fit the schema."""
    validator = _Validator(schema, format_checker=_FORMAT_CHECKER if checks_formats else None)
    return [best_match([error]) for error in islice(validator.iter_errors(data), 5)]


def mismatch(data: Any, schema: JsonSchema, *, checks_formats: bool = False) -> str | None:
    """Why the data does not fit the schema, in words that a model or a person can act on."""
    reasons = []
    for cause in faults(data, schema, checks_formats=checks_formats):
        shown = repr(cause.instance)
        message = clip(cause.message.replace(shown, clip(shown, 80)), 600)
        reasons.append(
            f"`{cause.json_path.removeprefix('$.')}`: {message}" if cause.absolute_path else message
        )
    return "; ".join(reasons) or None


def input_refusal(team: Team, data: Any) -> str | None:
    reason = team.input_schema and mismatch(data, team.input_json_schema)
    return f"the input does not match `input_schema`: {reason}" if reason else None


def signal_refusal(name: str, data: Any, schemas: list[JsonSchema], *, quotes: bool) -> str | None:
    """Why a signal's data does not fit the steps that wait for it. The details may quote the data."""
    if (
        reason := next(filter(None, (mismatch(data, it, checks_formats=True) for it in schemas)), None)
    ) is None:
        return None
    return f"the data of `{name}` does not match its `schema`" + (f": {reason}" if quotes else "")


def check_schema(schema: JsonSchema) -> None:
    """Raise a `Mistake` unless `mismatch` can use this schema."""
    try:
        Draft202012Validator.check_schema(schema, format_checker=FormatChecker(formats=()))
    except SchemaError as error:
        raise Mistake("this is not valid JSON Schema", clip(error.message, 200)) from None
    for part in subschemas(schema):
        if refused := next((keyword for keyword in _REFUSED if keyword in part), None):
            raise Mistake(f"`{refused}` is not supported", "write the schema out without it")
        if "pattern" in part:
            patterns.compiled(part["pattern"])


def without_references(schema: JsonSchema) -> JsonSchema:
    """A copy with each of its `$defs` written out where it is used."""
    parts_left = _MOST_PARTS

    def expand(part: Any, levels: int) -> Any:
        nonlocal parts_left
        if (parts_left := parts_left - 1) < 0 or levels < 0:
            raise Mistake("it refers to itself, or is too large", "write a simpler one")
        if isinstance(part, list):
            return [expand(item, levels - 1) for item in part]
        if not isinstance(part, dict):
            return part
        if isinstance(ref := part.get("$ref"), str) and (
            known := definitions.get(ref.removeprefix("#/$defs/"))
        ):
            return expand(known | {key: value for key, value in part.items() if key != "$ref"}, levels - 1)
        return {key: expand(value, levels - 1) for key, value in part.items()}

    definitions = {name: part for name, part in schema.get("$defs", {}).items() if isinstance(part, dict)}
    plain: JsonSchema = expand(
        {k: value for k, value in schema.items() if k not in ("$defs", "$schema")}, NESTING_LEVELS
    )
    return plain


def subschemas(schema: Any) -> Iterator[JsonSchema]:
    """A schema and every schema inside it."""
    if isinstance(schema, dict):
        yield schema
        for part in DRAFT202012.subresources_of(schema):
            yield from subschemas(part)


def checkable_schema(schema: JsonSchema) -> JsonSchema:
    """The schema with its references expanded, or `{}` if it could recurse, fetch or run for ever.

    It is for an MCP server's schemas, and the server is then left to check.
    """
    try:
        check_schema(plain := without_references(schema))
    except Mistake:
        return {}
    return plain
