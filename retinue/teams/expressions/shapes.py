"""Shapes: what can be known about a value before any task runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from retinue.schemas.team_file.fields import JsonSchema

Kind = Literal["anything", "a mapping", "a list", "text", "a number", "true or false", "none"]

_KINDS: dict[str, Kind] = {
    "object": "a mapping",
    "array": "a list",
    "string": "text",
    "integer": "a number",
    "number": "a number",
    "boolean": "true or false",
    "null": "none",
}


@dataclass(frozen=True)
class Shape:
    kind: Kind = "anything"
    fields: Mapping[str, "Shape"] | None = None
    """None where a mapping's fields are not known."""
    item: "Shape | None" = None
    choices: tuple[Any, ...] = ()
    absent: str = field(default="", compare=False)
    """The reason why the value may be none. Empty if it cannot be."""

    def maybe(self, reason: str) -> "Shape":
        return replace(self, absent=self.absent or reason)

    def __or__(self, other: "Shape") -> "Shape":
        """The shape of a value that is one or the other. It allows what either allows."""
        absent = self.absent or other.absent
        if "none" in (self.kind, other.kind) and self.kind != other.kind:
            return (other if self.kind == "none" else self).maybe(absent or "it can be none")
        if self.kind != other.kind:
            return Shape(absent=absent)
        if self == other:
            return replace(self, absent=absent)
        fields = None
        if self.fields is not None and other.fields is not None:
            shared = {key: self.fields[key] | other.fields[key] for key in self.fields if key in other.fields}
            fields = {**self.fields, **other.fields, **shared}
        item = self.item | other.item if self.item and other.item else None
        return Shape(self.kind, fields, item, absent=absent)


ANYTHING = Shape()
TEXT = Shape("text")
NUMBER = Shape("a number")
BOOLEAN = Shape("true or false")


def list_of(item: Shape) -> Shape:
    return Shape("a list", item=item)


def mapping_of(fields: Mapping[str, Shape]) -> Shape:
    return Shape("a mapping", fields)


def shape_of_constant(value: Any) -> Shape:
    known = {str: TEXT, bool: BOOLEAN, int: NUMBER, float: NUMBER, type(None): Shape("none")}
    return known.get(type(value), ANYTHING)


def shape_of_schema(schema: JsonSchema) -> Shape:
    definitions = schema.get("$defs", {})

    def read(part: Any, entered: tuple[str, ...]) -> Shape:
        if not isinstance(part, dict):
            return ANYTHING
        if "$ref" in part:
            name = part["$ref"].rpartition("/")[2]
            return ANYTHING if name in entered else read(definitions.get(name), (*entered, name))
        types = part.get("type")
        if options := part.get("anyOf") or (isinstance(types, list) and [part | {"type": t} for t in types]):
            first, *others = (read(option, entered) for option in options)
            for other in others:
                first |= other
            return first
        kind = _KINDS.get(str(types), "anything")
        fields = None
        if kind == "a mapping" and "properties" in part and not part.get("additionalProperties"):
            fields = {name: read(inner, entered) for name, inner in part["properties"].items()}
        item = read(part.get("items"), entered) if kind == "a list" else None
        return Shape(kind, fields, item, tuple(part.get("enum", ())))

    return read(schema, ())
