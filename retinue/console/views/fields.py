"""Makes a form's fields from a JSON Schema, and reads what was typed into them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, Self
from urllib.parse import quote

import orjson

from retinue.display import ACTIVE
from retinue.schemas.errors import RetinueError
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values import exact_json
from retinue.schemas.values.document import DOCUMENT_SCHEMA
from retinue.schemas.values.image import IMAGE_SCHEMA
from retinue.schemas.values.value import as_text, canonical
from retinue.teams.validation import checkable_schema

Typed = Mapping[str, str]
"""The text of each control, by its name."""

Kind = Literal[
    "nothing",
    "text",
    "number",
    "choice",
    "choices",
    "lines",
    "image",
    "document",
    "group",
    "groups",
    "any",
    "json",
]

_NOTHING: Typed = {}

AS_JSON = "~json"
"""The end of the name of the checkbox which says that a field of the kind `any` holds JSON."""


@dataclass(frozen=True)
class Field:
    name: str
    label: str
    kind: Kind
    schema: JsonSchema
    is_required: bool
    takes_null: bool

    @classmethod
    def of(cls, name: str, label: str, schema: Any, *, is_required: bool = True) -> Self:
        schema = schema if isinstance(schema, dict) else {}
        own, takes_null = _without_null(checkable_schema(schema) if "$defs" in schema else schema)
        return cls(name, label, _kind_of(own), own, is_required, takes_null)

    @property
    def hint(self) -> str:
        default = f"By default: {as_text(self.schema['default'])}" if self.schema.get("default") else ""
        return " ".join(filter(None, [as_text(self.schema.get("description", "")), default]))

    @property
    def options(self) -> dict[str, str]:
        """Each allowed value as JSON, with its label."""
        schema = self.schema["items"] if self.kind == "choices" else self.schema
        return {_as_json(value): label for value, label in _options_of(schema)}

    @property
    def fields(self) -> dict[str, "Field"]:
        """A group's fields, by their keys. A pinned schema has its keys sorted, so the required ones go first."""
        required, known = self.schema.get("required", []), self.schema["properties"]
        return {
            key: Field.of(f"{self.name}.{_escaped(key)}", key, known[key], is_required=key in required)
            for key in dict.fromkeys([*(key for key in required if key in known), *known])
        }

    def item(self, index: int) -> "Field":
        return Field.of(f"{self.name}.{index}", f"{self.label} {index + 1}", self.schema["items"])

    def indexes(self, typed: Typed) -> list[int]:
        """The items of a list of groups into which something was typed."""
        heads = {name[len(self.name) + 1 :].partition(".")[0] for name in self.own(typed)}
        return sorted(int(head) for head in heads if head.isdecimal() and len(head) < 6)

    def own(self, typed: Typed) -> dict[str, str]:
        """The controls of this field that are not blank."""
        inside = f"{self.name}."
        return {
            name: text
            for name, text in typed.items()
            if text.strip() and (name == self.name or name.startswith(inside)) and not name.endswith(AS_JSON)
        }

    def controls(self, typed: Typed) -> dict[str, tuple[str, bool]]:
        """All that decides what is read: each text, and whether it is marked as JSON."""
        return {name: (text, bool(typed.get(name + AS_JSON))) for name, text in self.own(typed).items()}

    def read(self, typed: Typed, before: Typed = _NOTHING) -> Any:
        """`before` is what the controls showed at first. One that was cleared is not taken for one left out."""
        if not (own := self.own(typed)):
            return self._blank(before)
        text = own.get(self.name, "")
        match self.kind:
            case "text":
                return text
            case "number":
                return _number_in(text, self.label, is_whole=self.schema["type"] == "integer")
            case "any" if not typed.get(self.name + AS_JSON):
                return text
            case "lines":
                item = replace(self.item(0), label=self.label)
                return [item.read({item.name: line}) for line in text.split("\n") if line.strip()]
            case "choices":
                return [json_in(value, self.label) for value in own.values()]
            case "groups":
                return [self.item(index).read(typed, before) for index in self.indexes(own)]
            case "group":
                return self._read_group(typed, before)
        return json_in(text, self.label)

    def filled(self, value: Any) -> dict[str, str]:
        """What to show in the controls for a value. It may not read back as the same value."""
        if value is None:
            return {}
        match self.kind, value:
            case "text" | "any", str():
                return {self.name: value}
            case "any", _:
                return {self.name: _as_json(value), self.name + AS_JSON: "on"}
            case "number", float():
                return {self.name: format(Decimal(repr(value)), "f")}
            case "lines", list():
                return {self.name: "\n".join(map(as_text, value))}
            case "choices", list():
                chosen = set(map(_as_json, value))
                return {f"{self.name}.{n}": it for n, it in enumerate(self.options) if it in chosen}
            case "groups", list():
                parts = [self.item(index).filled(item) for index, item in enumerate(value)]
            case "group", dict():
                parts = [field.filled(value.get(key)) for key, field in self.fields.items()]
            case _:
                return {self.name: _as_json(value)}
        return {name: text for part in parts for name, text in part.items()}

    def holding(self, value: Any) -> "Field":
        """This field, or one for JSON if a browser would not send the value back from this one unchanged."""
        shown = {name: ACTIVE.sub("\ufffd", text) for name, text in self.filled(value).items()}
        try:
            is_offered = self.kind != "choice" or value is None or _as_json(value) in self.options
            is_kept = is_offered and canonical(self.read(shown)) == canonical(value)
        except RetinueError:
            is_kept = False
        return self if is_kept else replace(self, kind="json")

    def _blank(self, before: Typed) -> Any:
        if self.takes_null:
            return None
        if self.kind == "text" and self.own(before):
            return ""
        if self.kind in ("lines", "choices", "groups"):
            return []
        if self.kind == "group":
            return self._read_group({}, before)
        raise RetinueError(f"fill in “{self.label}”")

    def _read_group(self, typed: Typed, before: Typed) -> dict[str, Any]:
        given = {
            key: it for key, it in self.fields.items() if it.is_required or it.own(typed) or it.own(before)
        }
        return {key: field.read(typed, before) for key, field in given.items()}


def json_in(text: str, label: str) -> Any:
    try:
        return exact_json.loads_strictly(text)
    except exact_json.Inexact as error:
        raise RetinueError(f"in “{label}”, {error}") from None
    except orjson.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise RetinueError(f"“{label}” has to be JSON, and it stops being so at {place}") from None


def _number_in(text: str, label: str, *, is_whole: bool) -> Any:
    try:
        number = Decimal(text)
    except InvalidOperation:
        number = Decimal("NaN")
    if not number.is_finite():
        raise RetinueError(f"“{label}” has to be a number, such as 12 or 12.5")
    read = json_in(str(number), label)
    return json_in(str(int(number)), label) if is_whole and number == int(number) else read


def _as_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return json.dumps(value) if ACTIVE.search(text) else text


def _escaped(key: str) -> str:
    return quote(key, safe="").replace(".", "%2E").replace("~", "%7E")


def _without_null(schema: JsonSchema) -> tuple[JsonSchema, bool]:
    """The schema of a field that is filled in, and whether a blank one may be read as null."""
    if isinstance(branches := schema.get("anyOf"), list) and all(isinstance(it, dict) for it in branches):
        others = [it for it in branches if it.get("type") != "null"]
        # This is how pydantic describes a `Decimal`.
        is_decimal = [it.get("type") for it in others] == ["number", "string"] and "pattern" in others[1]
        inner = others[0] if len(others) == 1 or is_decimal else {"anyOf": others}
        return {key: it for key, it in schema.items() if key != "anyOf"} | inner, len(others) < len(branches)
    if isinstance(types := schema.get("type"), list):
        rest = [it for it in types if it != "null"]
        return schema | {"type": rest[0] if len(rest) == 1 else rest}, "null" in types
    is_untyped = not schema.keys() & {"type", "enum", "const", "oneOf", "allOf"}
    return schema, is_untyped or types == "null"


def _options_of(schema: JsonSchema) -> list[tuple[Any, str]]:
    if schema.get("type") == "boolean" and "const" not in schema:
        return [(True, "yes"), (False, "no")]
    if "enum" in schema:
        return [(value, as_text(value)) for value in schema["enum"]]
    branches = schema.get("oneOf") or schema.get("anyOf") or [schema]
    if all(isinstance(it, dict) and "const" in it for it in branches):
        return [(it["const"], as_text(it.get("title", it["const"]))) for it in branches]
    return []


def _kind_of(schema: JsonSchema) -> Kind:
    if _options_of(schema):
        return "choice"
    match schema:
        case {"type": "null"}:
            return "nothing"
        case {"type": "string"}:
            return "text"
        case {"type": "number" | "integer"}:
            return "number"
        case {"type": "object", "properties": dict() as fields} if fields:
            if fields == IMAGE_SCHEMA["properties"]:
                return "image"
            return "document" if fields == DOCUMENT_SCHEMA["properties"] else "group"
        case {"type": "array", "items": dict() as item} if "anyOf" not in item or _options_of(item):
            return _LISTS.get(_kind_of(item), "json")
        case {"type": "object" | "array"}:
            return "json"
    return "any"


_LISTS: dict[Kind, Kind] = {
    "choice": "choices",
    "text": "lines",
    "number": "lines",
    "group": "groups",
    "image": "groups",
    "document": "groups",
}

EXPECTED = Field.of("expected", "The right answer", {}, is_required=False)
