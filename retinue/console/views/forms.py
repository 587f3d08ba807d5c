"""Reads a submitted form, and says in plain words what is wrong with it."""

import re
from typing import Any

from fastapi import Request
from jsonschema import ValidationError

from retinue.client import Client
from retinue.console.prose import TYPES
from retinue.console.views.fields import Field, Typed
from retinue.schemas.errors import RetinueError, clip
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values.value import as_text
from retinue.teams.validation import faults

_UPLOAD = re.compile(r"(.+)~(image|document)")
_FORMATS = {
    "date": "a date, such as 2026-12-31",
    "date-time": "a date and a time, such as 2026-12-31T09:30:00Z",
    "time": "a time, such as 09:30",
    "duration": "a duration, such as PT90M",
    "uuid": "a UUID",
    "uri": "a URL",
}
_RULES = {
    "minimum": "has to be at least {}",
    "maximum": "has to be at most {}",
    "exclusiveMinimum": "has to be more than {}",
    "exclusiveMaximum": "has to be less than {}",
    "multipleOf": "has to be a multiple of {}",
    "minLength": "needs at least {} characters",
    "maxLength": "may have at most {} characters",
    "minItems": "needs at least {} items",
    "maxItems": "may have at most {} items",
    "uniqueItems": "has the same item twice",
    "pattern": "has to match the pattern {}",
    "enum": "has to be one of {}",
    "const": "has to be {}",
}


async def typed_in(request: Request) -> dict[str, str]:
    """A browser sends each line break as two characters."""
    form = await request.form()
    return {name: text.replace("\r\n", "\n") for name, text in form.items() if isinstance(text, str)}


async def store_uploads(request: Request, client: Client, typed: dict[str, str]) -> None:
    """Store each chosen file, and put its reference among the typed texts. It then outlasts a refusal."""
    for name, upload in (await request.form()).items():
        if not isinstance(upload, str) and upload.filename and (named := _UPLOAD.fullmatch(name)):
            put = client.put_image if named[2] == "image" else client.put_document
            typed[named[1]] = as_text(await put(await upload.read()))


def read_valid(field: Field, typed: Typed, schema: JsonSchema) -> Any:
    check(value := field.read(typed), schema, field.label)
    return value


def check(value: Any, schema: JsonSchema, label: str) -> None:
    if problems := [_describe(fault, label) for fault in faults(value, schema, checks_formats=True)]:
        raise RetinueError("; ".join(dict.fromkeys(problems)))


def _describe(fault: ValidationError, label: str) -> str:
    path = [f"item {part + 1}" if isinstance(part, int) else part for part in fault.absolute_path]
    name, limit = f"“{', '.join(path) or label}”", fault.validator_value
    found: Any = fault.instance
    schema: Any = fault.schema
    match fault.validator:
        case "required" if isinstance(limit, list):
            return f"{name} lacks “{next(key for key in limit if key not in found)}”"
        case "additionalProperties":
            extra = next(key for key in found if key not in schema.get("properties", ()))
            return f"{name} has no place for “{clip(extra, 80)}”"
        case "type":
            allowed = limit if isinstance(limit, list) else [limit]
            return f"{name} has to be {' or '.join(TYPES[str(kind)] for kind in allowed)}"
        case "format":
            return f"{name} has to be {_FORMATS[str(limit)]}"
    shown = ", ".join(map(as_text, limit)) if isinstance(limit, list) else as_text(limit)
    rule = _RULES.get(str(fault.validator), "does not have the form that is needed")
    return f"{name} {rule.format(clip(shown, 300))}"
