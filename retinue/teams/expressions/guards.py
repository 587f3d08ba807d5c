"""Works out what a condition shows about the types of the values that it reads."""

from collections.abc import Mapping
from dataclasses import replace
from types import NoneType

from jinja2 import nodes

from retinue.teams.expressions.library import ABSENCE_TESTS
from retinue.teams.expressions.shapes import PYTHON_TYPES, Shape
from retinue.teams.expressions.syntax import spelling

Guards = Mapping[str, frozenset[type]]
"""For paths such as `a.b`, the types that they may still have."""

_ALL = frozenset(PYTHON_TYPES.values())
PRESENT = _ALL - {NoneType}

_TESTED_TYPES = {
    "boolean": frozenset({bool}),
    "list": frozenset({list}),
    "mapping": frozenset({dict}),
    "number": frozenset({int, float}),
    "string": frozenset({str}),
}
# An envelope has an error exactly when it has failed, and data when it has succeeded.
_BY_STATUS: dict[str, Guards] = {
    "failed": {"outcome.error": PRESENT},
    "success": {"outcome.data": PRESENT, "outcome.error": frozenset({NoneType})},
}


def guards_if(node: nodes.Node, holds: bool) -> Guards:
    match node:
        case nodes.Not(node=inner):
            return guards_if(inner, not holds)
        case nodes.And(left=left, right=right) | nodes.Or(left=left, right=right):
            combine = both if isinstance(node, nodes.And) == holds else _either
            return combine(guards_if(left, holds), guards_if(right, holds))
        case nodes.Test(name=name, node=nodes.Node() as inner) if name in ABSENCE_TESTS:
            return guards_if(inner, True) if (name == "defined") == holds else {}
        case nodes.Test(name=name, node=nodes.Node() as inner) if name in _TESTED_TYPES:
            return _typed(inner, _TESTED_TYPES[name] if holds else _ALL - _TESTED_TYPES[name])
        case nodes.Compare(
            expr=inner, ops=[nodes.Operand(op="eq" | "ne" as op, expr=nodes.Const(value=value))]
        ):
            is_equal = (op == "eq") == holds
            if value is None:
                return {} if is_equal else guards_if(inner, True)
            if is_equal and spelling(inner) == "outcome.status":
                return _BY_STATUS.get(value, {})
            if is_equal:
                return _typed(inner, frozenset({str} if isinstance(value, str) else {int, float, bool}))
        case _ if holds:
            return _typed(node, PRESENT)
    return {}


def both(one: Guards, other: Guards) -> Guards:
    return {path: one.get(path, _ALL) & other.get(path, _ALL) for path in {**one, **other}}


def _either(one: Guards, other: Guards) -> Guards:
    return {path: types | other[path] for path, types in one.items() if path in other}


def _typed(node: nodes.Node, types: frozenset[type]) -> Guards:
    """That a path has one of these types. If it is not none, then what it is part of has that part."""
    if (path := spelling(node)) is None:
        return {}
    match node:
        case nodes.Getattr(node=owner) | nodes.Getitem(node=owner) if NoneType not in types:
            return {path: types, **_typed(owner, frozenset({list, str} if path.endswith("]") else {dict}))}
    return {path: types}


def is_present(path: str | None, guards: Guards) -> bool:
    return path is not None and path in guards and NoneType not in guards[path]


def narrowed(shape: Shape, path: str | None, guards: Guards) -> Shape:
    """The shape of the value at a path, with what is known of it and of its fields."""
    if path is None:
        return shape
    if path in guards:
        shape = shape.only(guards[path])
    if not any(other.startswith(f"{path}.") for other in guards):
        return shape
    present = {key for key in shape.fields if is_present(f"{path}.{key}", guards)}
    return replace(
        shape,
        fields={key: narrowed(part, f"{path}.{key}", guards) for key, part in shape.fields.items()},
        optional=shape.optional - present,
        partial=shape.partial - present,
    )
