"""Converts a pydantic model to the short form in which a team file would write the same schema."""

from typing import Any

from pydantic import BaseModel

from retinue.schemas.base import Location, Mistake
from retinue.schemas.team_file.fields import JsonSchema, json_schema
from retinue.teams.validation import mismatch, subschemas, without_references

_NAMES = {"string": "string", "integer": "int", "number": "float", "boolean": "bool"}


def short_form(model: type[BaseModel], at: Location) -> Any:
    try:
        schema = without_references(model.model_json_schema())
    except Mistake as mistake:
        raise Mistake(
            f"`{model.__name__}` cannot be a schema: {mistake.problem}", mistake.remedy, at
        ) from None
    for part in subschemas(schema):
        for keyword in (
            "title",
            "default",
            "discriminator",
            *(["description"] if "properties" in part else []),
        ):
            part.pop(keyword, None)
    return _shortened(schema, is_answer="output_schema" in at)


def _shortened(schema: JsonSchema, is_answer: bool) -> Any:
    match schema:
        case {"type": str() as kind, **others} if kind in _NAMES and not others:
            return _NAMES[kind]
        case {"enum": [_, _, *_] as values, **others} if others.keys() <= {"type"}:
            return values
        case {"type": "array", "items": dict() as items, **others} if not others:
            if isinstance(item := _shortened(items, is_answer), str):
                return f"list[{item}]"
            if isinstance(item, dict):
                return [item]
        case {"type": "object", "properties": dict() as fields} if fields and not schema.get(
            "additionalProperties"
        ):
            required = schema.get("required", ())
            return dict(_field(name, part, name in required, is_answer) for name, part in fields.items())
    return {"json_schema": schema}


def _field(name: str, schema: JsonSchema, is_required: bool, is_answer: bool) -> tuple[str, Any]:
    if is_required:
        return name, _shortened(schema, is_answer)
    match schema:
        case {"anyOf": [dict() as only, {"type": "null"}], **others}:
            return f"{name}?", _shortened(only | others, is_answer)
    if is_answer and mismatch(None, schema):
        # A `?` alone would allow `null`, which the user's class then refuses.
        return f"{name}?", {"json_schema": json_schema(_shortened(schema, is_answer)), "nullable": False}
    return f"{name}?", _shortened(schema, is_answer)
