"""Decodes the objects and lists that a model has written as JSON strings in a call's arguments."""

import json
from contextlib import suppress
from typing import Any

from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values.exact_json import INTEGERS

_MOST_REFERENCES = 20


def decoded(arguments: str, parameters: JsonSchema) -> str:
    """A string is decoded only where the tool takes no string, so no valid call changes."""
    with suppress(ValueError, RecursionError):
        given = json.loads(arguments)
        meant = _decoded(given, [{"type": "object"} | parameters], parameters)
        if meant != given:
            text = json.dumps(meant, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
            return text.encode().decode()  # This refuses half a surrogate pair.
    return arguments


def _decoded(value: Any, schemas: list[Any], root: JsonSchema) -> Any:
    """`schemas` are those of which the value has to fit one."""
    options = [option for schema in schemas for option in _options(schema, root, _MOST_REFERENCES)]
    if isinstance(value, str) and not any(_allows(it, "string") for it in options):
        with suppress(ValueError):
            inner = json.loads(value)
            kind = "object" if isinstance(inner, dict) else "array" if isinstance(inner, list) else None
            value = inner if kind and any(_allows(it, kind) for it in options) else value
    if isinstance(value, int) and value not in INTEGERS:
        # The workflow would read it as a float. As text, it reaches the tool whole or is refused.
        return str(value)
    if isinstance(value, dict):
        objects = [it for it in options if _allows(it, "object")]
        return {key: _decoded(part, [_field(it, key) for it in objects], root) for key, part in value.items()}
    if isinstance(value, list):
        lists = [it for it in options if _allows(it, "array")]
        return [_decoded(part, [_item(it, n) for it in lists], root) for n, part in enumerate(value)]
    return value


def _options(schema: Any, root: JsonSchema, references_left: int) -> list[JsonSchema]:
    """The schema's alternatives, with references followed. What cannot be read allows anything."""
    if not isinstance(schema, dict) or not references_left:
        return [] if schema is False else [{}]
    if isinstance(reference := schema.get("$ref"), str):
        *_, table, name = f"/{reference}".split("/")
        return _options(root.get(table, {}).get(name), root, references_left - 1)
    if (branches := schema.get("anyOf") or schema.get("oneOf")) and "properties" not in schema:
        return [option for branch in branches for option in _options(branch, root, references_left // 2)]
    return [schema]


def _allows(schema: JsonSchema, kind: str) -> bool:
    allowed = schema.get("type", kind)
    return kind in allowed if isinstance(allowed, list) else bool(kind == allowed)


def _field(schema: JsonSchema, key: str) -> Any:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties"))


def _item(schema: JsonSchema, position: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[position] if position < len(first) else schema.get("items")
