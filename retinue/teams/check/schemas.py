"""Checks on the schemas that a team declares."""

from collections.abc import Iterable
from typing import Any

from retinue.schemas.base import Location, Mistake
from retinue.schemas.team_file.fields import JsonSchema, json_schema
from retinue.teams.check.report import Report
from retinue.teams.validation import check_schema, subschemas


def checked_schema(spec: Any, at: Location, report: Report, *, may_compute: bool = True) -> JsonSchema | None:
    """The expanded schema.

    A faulty one is replaced by a schema that allows anything, so that the fault is reported once.
    """

    def one_of(_expression: str, inner: Location) -> JsonSchema:
        if not may_compute:
            raise Mistake("`one_of` works only in an agent's `output_schema`", "list the values", inner)
        return {}

    if spec is None:
        return None
    with report.catching(at):
        schema = json_schema(spec, one_of=one_of)
        check_schema(schema)
        return schema
    return {}


def optional_fields(schemas: Iterable[JsonSchema | None]) -> list[str]:
    parts = (part for schema in schemas for part in subschemas(schema))
    return sorted(
        {
            name
            for part in parts
            for name in part.get("properties", ())
            if name not in part.get("required", ())
        }
    )
