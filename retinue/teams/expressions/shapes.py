"""Shapes: what can be known about a value before any task runs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from types import NoneType
from typing import Any

from pydantic import BaseModel

from retinue.schemas.team_file.fields import JsonSchema
from retinue.teams.expressions.secrets import Secrets, under
from retinue.teams.validation import subschemas

PYTHON_TYPES: dict[str, type] = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "array": list,
    "object": dict,
    "null": NoneType,
}
KINDS: dict[type, str] = {
    str: "text",
    int: "a number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a mapping",
    NoneType: "none",
    object: "anything",
}

_MOST_VARIANTS = 20
_EMPTY: dict[type, Any] = {str: "", int: 0, float: 0.0, bool: False, list: (), dict: ()}


@dataclass(frozen=True)
class Variant:
    """One thing that a value may be: any value of a type, or one constant. `object` is an unknown type."""

    python_type: type
    constant: Any = None
    """`()` stands for the empty list or mapping."""

    @property
    def is_falsy(self) -> bool:
        return self.python_type is NoneType or not (self.constant is None or self.constant)


@dataclass(frozen=True)
class Shape:
    variants: tuple[Variant, ...]
    """Empty where no value can arrive."""
    is_loose: bool = False
    """Its type is unknown or one of several, or it is part of such a value.

    What is only a likely slip, such as a missing guard, is refused for other shapes and not for these.
    """
    absent: str = ""
    """The reason why the value may be none, if it has to be guarded."""
    choices: tuple[Any, ...] = ()
    secrets: Secrets = frozenset()

    item: "Shape | None" = None
    fields: Mapping[str, "Shape"] = field(default_factory=dict)
    optional: frozenset[str] = frozenset()
    """The fields that a schema lets be left out. An expression then reads none."""
    partial: frozenset[str] = frozenset()
    """The fields that only some of several mappings have."""
    other: "Shape | None" = None
    """The further fields of a mapping whose keys are not declared."""
    is_exact: bool = True
    """False if the mapping may have fields of which its schema says nothing."""

    @property
    def types(self) -> list[type]:
        return list(dict.fromkeys(variant.python_type for variant in self.variants))

    @property
    def kind(self) -> str:
        """What it is in words, unless it is none. A loose shape is `anything`."""
        if self.is_loose or not self.variants:
            return "anything"
        return next((KINDS[type_] for type_ in self.types if type_ is not NoneType), "none")

    @property
    def constant(self) -> Any:
        return self.variants[0].constant if len(self.variants) == 1 else None

    @property
    def declared_fields(self) -> Mapping[str, "Shape"] | None:
        """The only fields that an expression may name, or None if it may name any."""
        return self.fields if self.kind == "a mapping" else None

    @property
    def uncertain_fields(self) -> frozenset[str]:
        return self.optional | self.partial

    def field_named(self, key: str) -> "Shape":
        return self._part(self.fields.get(key) or self.other or (NOTHING if self.is_exact else ANYTHING))

    def any_field(self) -> "Shape":
        further = self.other or (NOTHING if self.is_exact else ANYTHING)
        shape = self._part(union([*self.fields.values(), further])).loosened()
        return shape.or_none() if self.optional else shape

    def any_item(self) -> "Shape":
        return self._part(self.item or NOTHING)

    def _part(self, part: "Shape") -> "Shape":
        part = part | ANYTHING if object in self.types else part
        return part.loosened() if self.is_loose else part

    def loosened(self) -> "Shape":
        return replace(self, is_loose=True, absent="", choices=())

    def or_none(self) -> "Shape":
        return replace(self, variants=_distinct([*self.variants, Variant(NoneType)]))

    def maybe(self, reason: str) -> "Shape":
        return replace(self.or_none(), absent=self.absent or reason)

    def only(self, types: Iterable[type]) -> "Shape":
        """The shape, where the value is known to have one of these types."""
        allowed = {object, *types}
        return self._with(variant for variant in self.variants if variant.python_type in allowed)

    def retyped(self, types: Iterable[type]) -> "Shape":
        """The shape of another value of one of these types, with the same items and fields."""
        return replace(self._with(map(Variant, types)), choices=())

    def truthy(self) -> "Shape":
        return self._with(variant for variant in self.variants if not variant.is_falsy)

    def falsy(self) -> "Shape":
        has_fields = self.fields.keys() - self.uncertain_fields
        emptied = (
            Variant(variant.python_type, _EMPTY.get(variant.python_type))
            for variant in self.variants
            if variant.is_falsy or variant.constant is None
        )
        return self._with(variant for variant in emptied if not (variant.python_type is dict and has_fields))

    def _with(self, variants: Iterable[Variant]) -> "Shape":
        shape = Shape(_distinct(variants), self.is_loose, choices=self.choices, secrets=self.secrets)
        return replace(
            shape,
            is_loose=self.is_loose or shape.kind != self.kind,
            absent=self.absent if NoneType in shape.types else "",
            item=self.item if list in shape.types else None,
            **_merged_fields([self] if dict in shape.types else []),
        )

    def __or__(self, other: "Shape") -> "Shape":
        """The shape of a value that is one or the other. It allows what either allows."""
        absent, secrets = self.absent or other.absent, self.secrets | other.secrets
        if "none" in (self.kind, other.kind) and self.kind != other.kind:
            present = other if self.kind == "none" else self
            return replace(present.maybe(absent or "it can be none"), secrets=secrets)
        items = [side.item for side in (self, other) if side.item]
        return Shape(
            _distinct([*self.variants, *other.variants]),
            is_loose=self.kind != other.kind or self.kind == "anything",
            absent=absent,
            choices=self.choices if self.choices == other.choices else (),
            secrets=secrets,
            item=_merged_part(items) if items else None,
            **_merged_fields([side for side in (self, other) if dict in side.types]),
        )


def union(shapes: Iterable[Shape]) -> Shape:
    return reduce(or_, list(shapes) or [NOTHING])


def _distinct(variants: Iterable[Variant]) -> tuple[Variant, ...]:
    """Without the constants that a whole type covers, and without any if they are many."""
    found = dict.fromkeys(variants)
    is_many = len(found) > _MOST_VARIANTS
    return tuple(
        dict.fromkeys(
            whole if (whole := Variant(variant.python_type)) in found or is_many else variant
            for variant in found
        )
    )


def _merged_part(parts: list[Shape]) -> Shape:
    """A part of one of several values needs a guard only if it does so in each."""
    return replace(union(parts), absent=parts[0].absent if all(part.absent for part in parts) else "")


def _merged_fields(mappings: list[Shape]) -> dict[str, Any]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping.fields)
    found = {key: [mapping.fields.get(key) or mapping.other for mapping in mappings] for key in keys}
    others = [mapping.other for mapping in mappings if mapping.other]
    return {
        "fields": {key: _merged_part([part for part in parts if part]) for key, parts in found.items()},
        "optional": frozenset(key for mapping in mappings for key in mapping.optional),
        "partial": frozenset(key for mapping in mappings for key in mapping.partial)
        | {key for key, parts in found.items() if not all(parts)},
        "other": union(others) if others else None,
        "is_exact": all(mapping.is_exact for mapping in mappings),
    }


def shape_of_types(*types: type) -> Shape:
    return union(Shape((Variant(type_),)) for type_ in types)


NOTHING = Shape((), is_loose=True)
ANYTHING = Shape((Variant(object),), is_loose=True)
TEXT = shape_of_types(str)
INTEGER = shape_of_types(int)
BOOLEAN = shape_of_types(bool)


def list_of(item: Shape) -> Shape:
    return Shape((Variant(list),), item=item, secrets=item.secrets)


def mapping_of(fields: Mapping[str, Shape]) -> Shape:
    secrets = frozenset(secret for key, part in fields.items() for secret in under(key, part.secrets))
    return Shape((Variant(dict),), fields=fields, secrets=secrets)


def open_mapping_of(other: Shape) -> Shape:
    return Shape((Variant(dict),), is_loose=True, other=other)


def shape_of_constant(value: Any) -> Shape:
    is_scalar = type(value) in (str, int, float, bool, NoneType)
    return Shape((Variant(type(value), value),)) if is_scalar else ANYTHING


def shape_of_model(model: type[BaseModel]) -> Shape:
    """The shape of one of the engine's records, which has all its fields."""
    return shape_of_record(model.model_json_schema())


def shape_of_record(schema: JsonSchema) -> Shape:
    for part in subschemas(schema):
        part["required"] = list(part.get("properties", ()))
    return shape_of_schema(schema)


def shape_of_schema(schema: JsonSchema, *, has_defaults: bool = False) -> Shape:
    """With `has_defaults`, a field that has a default is always there, as it is for a tool."""
    definitions = schema.get("$defs", {})

    def read(part: Any, entered: tuple[str, ...]) -> Shape:
        if not isinstance(part, dict):
            return ANYTHING
        if "$ref" in part:
            name = part["$ref"].rpartition("/")[2]
            return ANYTHING if name in entered else read(definitions.get(name), (*entered, name))
        types = part.get("type")
        if options := part.get("anyOf") or (isinstance(types, list) and [part | {"type": t} for t in types]):
            return union(read(option, entered) for option in options)
        values = [part["const"]] if "const" in part else part.get("enum", ())
        constants = union(shape_of_constant(value).loosened() for value in values)
        match PYTHON_TYPES.get(str(types)):
            case None if values:
                shape = constants
            case None:
                return union(read(option, entered) for option in part.get("oneOf") or [True]).loosened()
            case _ if types == "object":
                return read_mapping(part, entered)
            case _ if types == "array":
                return list_of(ANYTHING if "prefixItems" in part else read(part.get("items"), entered))
            case python_type:
                shape = shape_of_types(int, float) if python_type is float else shape_of_types(python_type)
                shape = replace(shape, variants=constants.only(shape.types).variants or shape.variants)
        return replace(shape, choices=tuple(part.get("enum", ())))

    def read_mapping(part: JsonSchema, entered: tuple[str, ...]) -> Shape:
        properties, further = part.get("properties", {}), part.get("additionalProperties")
        is_open = bool(further) or "properties" not in part
        defaulted = [
            name for name, inner in properties.items() if isinstance(inner, dict) and "default" in inner
        ]
        return replace(
            open_mapping_of(read(further, entered)) if is_open else mapping_of({}),
            fields={name: read(inner, entered) for name, inner in properties.items()},
            optional=frozenset(properties).difference(part.get("required", ()), defaulted * has_defaults),
            is_exact=is_open or further is False,
        )

    return read(schema, ())
