"""Finds the type errors of one operation, by running the evaluator's own function on samples of each type."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from types import NoneType
from typing import Any

from retinue.schemas.base import Location, Mistake
from retinue.schemas.errors import clip, suggest
from retinue.schemas.values.value import as_text
from retinue.teams.expressions.shapes import KINDS, Shape, Variant

GUARD_IT = "guard it, or add `| default(…)`"

# No function refuses one of these for its value. The long text is one that `truncate` has to cut.
_SAMPLES: dict[type, list[Any]] = {
    str: ["1", "1".zfill(1000)],
    int: [1],
    float: [1.5],
    bool: [True],
    list: [[]],
    dict: [{}],
    NoneType: [None],
}
_ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge)


@dataclass(frozen=True)
class TypeFault:
    problem: str
    remedy: str
    is_certain: bool
    """It fails for every value that can arrive there, and not just for some."""
    at: Location = ()

    def doubted(self) -> "TypeFault":
        return replace(self, is_certain=False)


def result_types(
    name: str, function: Callable[..., Any], operands: Sequence[Shape], faults: list[TypeFault]
) -> list[type]:
    """The types that a function may return for these operands. If it may fail, that is added to `faults`."""
    results: dict[type, None] = {}
    failing = []
    for variants in product(*(operand.variants for operand in operands)):
        outcomes = _outcomes(function, variants)
        results |= dict.fromkeys(filter(None, outcomes))
        # A value of unknown type is taken to have one that works.
        if not (any if Variant(object) in variants else all)(outcomes):
            failing.append(variants)
    if failing:
        faults.append(
            _possible_fault(name, failing[0]) if results else _certain_fault(name, function, operands)
        )
    elif function in _ORDERINGS and all(operand.item for operand in operands):
        # Two lists are ordered by their first items that differ, and there may be none.
        of_items: list[TypeFault] = []
        result_types(name, function, [operand.any_item() for operand in operands], of_items)
        faults += [fault.doubted() for fault in of_items]
    return list(results)


def read_field(owner: Shape, key: str, described: str, faults: list[TypeFault]) -> Shape:
    """The shape of a field. Raises a `Mistake` if the owner is declared not to have it."""
    if owner.kind not in ("anything", "a mapping"):
        remedies = {
            "a list": f"take an item first, as in `{described}[0]`, or use a filter such as `| length`",
            "text": "if an agent gives it, give that agent an `output_schema`",
        }
        remedy = remedies.get(owner.kind, f"remove `.{key}`")
        raise Mistake(f"`{described}` is {owner.kind}, with no field `{key}`", remedy)
    if owner.declared_fields is not None and key not in owner.fields:
        raise Mistake(f"`{described}` has no field `{key}`", suggest(key, owner.fields))
    if others := [variant for variant in owner.variants if variant.python_type not in (dict, object)]:
        is_certain = len(others) == len(owner.variants)
        problem = (
            f"`{described}` {'is' if is_certain else 'may be'} {describe(others)}, with no field `{key}`"
        )
        faults.append(TypeFault(problem, f"remove `.{key}`" if is_certain else GUARD_IT, is_certain))
    elif dict in owner.types and (key in owner.partial or not (key in owner.fields or owner.other)):
        faults.append(TypeFault(f"`{described}` may have no field `{key}`", GUARD_IT, is_certain=False))
    return owner.field_named(key)


def describe(variants: Iterable[Variant]) -> str:
    match variants := list(variants):
        case [Variant(constant=str() as text)]:
            return f"the text `{clip(text, 40)}`" if text else "empty text"
        case [Variant(constant=int() | float() as number)]:
            return f"`{as_text(number)}`"
    types = [variant.python_type for variant in variants]
    is_either = int in types and float in types
    words = KINDS if is_either else KINDS | {int: "a whole number", float: "a decimal number"}
    return " or ".join(dict.fromkeys(words[type_] for type_ in types))


def _outcomes(function: Callable[..., Any], variants: Sequence[Variant]) -> list[type | None]:
    """For each sample, the type of the result, or None if the function fails."""

    def outcome(arguments: Sequence[Any]) -> type | None:
        try:
            return type(function(*arguments))
        except (ValueError, TypeError, ArithmeticError):
            return None

    return [outcome(arguments) for arguments in product(*map(_samples_of, variants))]


def _samples_of(variant: Variant) -> list[Any]:
    if variant.python_type is object:
        return [samples[0] for samples in _SAMPLES.values()]
    # Dividing by a constant 0 is an error of value, which this check leaves alone.
    return _SAMPLES[variant.python_type] if variant.constant in (None, (), 0) else [variant.constant]


def _possible_fault(name: str, variants: Sequence[Variant]) -> TypeFault:
    given = " and ".join(describe([variant]) for variant in variants)
    remedy = (
        GUARD_IT if Variant(NoneType) in variants else "convert it, or test it first, as in `x is string`"
    )
    return TypeFault(f"{name} may be given {given}, which it cannot take", remedy, is_certain=False)


def _certain_fault(name: str, function: Callable[..., Any], operands: Sequence[Shape]) -> TypeFault:
    given = [describe(operand.variants) for operand in operands]
    remedy = "give it other values"
    for position in range(len(operands)):
        variants = [operand.variants[0] for operand in operands]
        fitting = [
            variant
            for variant in map(Variant, _SAMPLES)
            if all(_outcomes(function, [*variants[:position], variant, *variants[position + 1 :]]))
        ]
        if fitting:
            remedy = f"give it {describe(fitting)} in place of {given[position]}"
    if name == "`+`" and any(str in operand.types for operand in operands):
        remedy += ", or join texts with `~`"
    return TypeFault(f"{name} cannot take {' and '.join(given)}", remedy, is_certain=True)
