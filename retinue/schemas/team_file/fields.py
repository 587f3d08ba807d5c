"""Expands the short form of a schema in a team file to JSON Schema."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from retinue.schemas.base import Location, Mistake, braced
from retinue.schemas.errors import suggest
from retinue.schemas.limits import NESTING_LEVELS
from retinue.schemas.values.document import DOCUMENT_SCHEMA
from retinue.schemas.values.image import IMAGE_SCHEMA

JsonSchema = dict[str, Any]

_SCALARS = {"string": "string", "int": "integer", "float": "number", "bool": "boolean"}
_OTHER_SPELLINGS = {"text": "string", "number": "float", "integer": "int", "list": "list[string]"}


def json_schema(
    spec: Any,
    *,
    one_of: Callable[[str, Location], JsonSchema] = lambda _expression, _at: {},
    closed: bool = True,
) -> JsonSchema:
    """Expand a schema.

    `one_of` gives the schema for a field whose allowed values are computed. A `closed` object
    refuses fields that it does not name.
    """

    def expand(spec: Any, at: Location) -> JsonSchema:
        match spec:
            case str():
                return _named_type(spec, at)
            case {"json_schema": dict() as schema} if len(spec) == 1:
                return schema
            case {"one_of": str() as expression} if len(spec) == 1:
                return one_of(braced(expression), (*at, "one_of"))
            case {"type": "object", "properties": dict()}:
                raise Mistake("this is JSON Schema", "put it under `json_schema:`", at)
            case dict() if spec:
                fields = {key.removesuffix("?"): field(key, spec[key], at) for key in spec}
                required = [key for key in spec if not key.endswith("?")]
                schema = {"type": "object", "properties": fields, "required": required}
                return schema | {"additionalProperties": False} if closed else schema
            case [dict() as item]:
                return {"type": "array", "items": expand(item, (*at, 0))}
            case [str() as only] if only in _SCALARS:
                raise Mistake(f"`[{only}]` allows only the word {only}", f"write `list[{only}]`", at)
            case [_, *_] if not any(isinstance(value, dict | list) for value in spec):
                return allowing(spec)
        raise Mistake(
            "this is not a schema",
            "give a type, a list of allowed values, a mapping of fields, or `[{fields}]`",
            at,
        )

    def field(key: str, spec: Any, at: Location) -> JsonSchema:
        match spec:
            case {"json_schema": dict() as schema, "nullable": False} if len(spec) == 2:
                return schema
        schema = expand(spec, (*at, key))
        return {"anyOf": [schema, {"type": "null"}]} if key.endswith("?") else schema

    return expand(spec, ())


def allowing(values: list[Any]) -> JsonSchema:
    """The schema of a choice among values. Providers want a type beside the list."""
    typed = {"type": "string"} if all(isinstance(value, str) for value in values) else {}
    return {**typed, "enum": values}


def _named_type(name: str, at: Location) -> JsonSchema:
    if name == "image":
        return dict(IMAGE_SCHEMA)
    if name == "document":
        return dict(DOCUMENT_SCHEMA)
    if name in _SCALARS:
        return {"type": _SCALARS[name]}
    if (inner := re.fullmatch(r"list\[(.+)]", name)) and name.count("[") <= NESTING_LEVELS:
        return {"type": "array", "items": _named_type(inner[1].strip(), at)}
    if name.endswith("?"):
        raise Mistake(f"unknown type `{name}`", "put the `?` on the field's name", at)
    meant = _OTHER_SPELLINGS.get(name, name)
    raise Mistake(f"unknown type `{name}`", suggest(meant, [*_SCALARS, "list[string]"]), at)


def _check_schema(spec: Any) -> Any:
    if spec is not None:
        json_schema(spec)
    return spec


Schema = Annotated[
    Any,
    AfterValidator(_check_schema),
    Field(examples=["string", "int", "float", "bool", "image", "document"]),
]
