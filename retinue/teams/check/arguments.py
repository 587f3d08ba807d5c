"""Finds the values whose types do not fit a tool's parameters or a sub-team's `input_schema`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import NoneType
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from retinue.schemas.errors import suggest
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.team_file.team import Team
from retinue.schemas.values.value import as_text
from retinue.teams.expressions.operations import GUARD_IT, TypeFault, describe
from retinue.teams.expressions.shapes import ANYTHING, PYTHON_TYPES, Shape, Variant, mapping_of, union
from retinue.teams.tools.decorator import Conversion, Tool
from retinue.teams.validation import mismatch

Fit = Literal["always", "sometimes", "never"]

# By the type given and the type wanted. Text may become a number, but a number never becomes text.
_UNCONVERTED: dict[tuple[type, type], Fit] = {(int, float): "always", (float, int): "sometimes"}
_CONVERTED: dict[tuple[type, type], Fit] = {
    **_UNCONVERTED,
    (bool, int): "always",
    (bool, float): "always",
    (int, bool): "sometimes",
    (float, bool): "sometimes",
    (str, bool): "sometimes",
    (str, int): "sometimes",
    (str, float): "sometimes",
}
# JSON Schema calls these text, and pydantic also takes a number for one.
_TIME_FORMATS = ("date", "date-time", "duration", "time")
_CONVERTING_FILTERS: dict[type, str] = {str: "string", int: "int", float: "float"}
_JSON_TYPES = {python_type: name for name, python_type in PYTHON_TYPES.items()}


def faults_of_bind(tool: Tool, bound: Shape) -> Iterator[TypeFault]:
    for fault in _faults_of_call(
        tool, bound, [name for name in tool.spec.parameter_names if name in bound.fields]
    ):
        value = bound.fields[str(fault.at[0])].constant
        if type(value) in (int, float) and "`| string`" in fault.remedy:
            fault = replace(fault, remedy=f"`bind` takes an expression, so write text as \"'{value}'\"")
        yield fault


def faults_of_step(tool: Tool, step_input: Shape) -> Iterator[TypeFault]:
    arguments = union(_arguments_from(tool.spec, step_input))
    return _faults_of_call(tool, arguments, tool.spec.parameter_names if arguments.variants else [])


def fault_of_input(team: Team, given: Shape) -> TypeFault | None:
    return _Receiver(team.name, {}, "none").fault(given, team.input_json_schema, ())


def _arguments_from(spec: ToolSpec, step_input: Shape) -> Iterator[Shape]:
    """`ToolSpec.arguments_from`, for each type that the input may have."""
    for python_type in step_input.types:
        given = replace(
            step_input, variants=tuple(v for v in step_input.variants if v.python_type is python_type)
        )
        if python_type is object:
            yield mapping_of(dict.fromkeys(spec.parameter_names, ANYTHING))
        elif python_type is dict:
            yield given
        else:
            yield mapping_of(
                {spec.sole_parameter: given} if spec.sole_parameter and python_type is not NoneType else {}
            )


def _faults_of_call(tool: Tool, arguments: Shape, names: Sequence[str]) -> Iterator[TypeFault]:
    schema = tool.spec.parameters
    for name in names:
        receiver = _Receiver(tool.spec.name, schema.get("$defs", {}), tool.conversion_of(name))
        if fault := receiver.fault_of_field(arguments, schema, (name,)):
            yield fault.doubted() if receiver.conversion == "own" else fault


@dataclass(frozen=True)
class _Receiver:
    name: str
    definitions: dict[str, JsonSchema]
    conversion: Conversion

    def fault(self, given: Shape, schema: Any, at: tuple[str, ...]) -> TypeFault | None:
        options = list(self._options(schema))
        faults = [self._fault_of_variant(variant, given, options, at) for variant in given.variants]
        first = next(filter(None, faults), None)
        return first if all(fault and fault.is_certain for fault in faults) else first and first.doubted()

    def fault_of_field(self, given: Shape, schema: JsonSchema, at: tuple[str, ...]) -> TypeFault | None:
        key, place = at[-1], ".".join(at)
        wanted = schema.get("properties", {}).get(key, schema.get("additionalProperties", True))
        part, is_sure = (
            given.fields.get(key) or given.other,
            key in given.fields.keys() - given.uncertain_fields,
        )
        fault = None
        if part and wanted is False:
            remedy = suggest(key, schema.get("properties", ()))
            fault = TypeFault(f"`{self.name}` takes no field `{place}`", remedy, is_certain=True, at=at)
        elif part:
            fault = self.fault(part, wanted, at)
        if fault:
            return fault if is_sure else fault.doubted()
        if key in schema.get("required", ()) and (part is None or key in given.uncertain_fields):
            is_certain = part is None and given.is_exact
            problem = f"`{self.name}` needs `{place}`, which {'is' if is_certain else 'may be'} missing"
            return TypeFault(problem, "give it" if part is None else GUARD_IT, is_certain, at)
        return None

    def _fault_of_variant(
        self, variant: Variant, given: Shape, options: list[JsonSchema], at: tuple[str, ...]
    ) -> TypeFault | None:
        fits = [self._fit(variant, option) for option in options]
        inner = [
            self._fault_inside(variant, given, option, at)
            for option, fit in zip(options, fits, strict=True)
            if fit == "always"
        ]
        if inner:
            return min(filter(None, inner), key=lambda fault: fault.is_certain) if all(inner) else None
        types = [PYTHON_TYPES[option["type"]] for option in options]
        values = [f"`{as_text(value)}`" for option in options for value in option.get("enum", ())]
        if all("enum" in option for option in options):
            wanted = f"one of {', '.join(values[:16])}"
        else:
            wanted = describe(map(Variant, [*types, int] if float in types else types))
        place = f" as `{'.'.join(at)}`" if at else ""
        verb = "is" if len(given.types) == 1 else "may be"
        problem = f"`{self.name}` takes {wanted}{place}, and {verb} given {describe([variant])}"
        remedy = "give another value"
        if variant.python_type is NoneType and len(given.types) > 1:
            remedy = GUARD_IT
        elif (
            variant.python_type in (str, int, float, bool) and types[0] in _CONVERTING_FILTERS and not values
        ):
            remedy = f"convert it with `| {_CONVERTING_FILTERS[types[0]]}`, or {remedy}"
        return TypeFault(problem, remedy, "sometimes" not in fits, at)

    def _fault_inside(
        self, variant: Variant, given: Shape, option: JsonSchema, at: tuple[str, ...]
    ) -> TypeFault | None:
        if variant == Variant(list) and "prefixItems" not in option:
            fault = self.fault(
                given.item or ANYTHING, option.get("items"), (*at[:-1], f"{''.join(at[-1:])}[…]")
            )
            return fault and replace(fault, at=at)
        if variant.python_type is not dict:
            return None
        keys = dict.fromkeys([*option.get("properties", ()), *option.get("required", ()), *given.fields])
        faults = [self.fault_of_field(given, option, (*at, key)) for key in keys]
        if given.other and (
            further := self.fault(given.other, option.get("additionalProperties"), (*at, "…"))
        ):
            faults.append(further.doubted())
        return max(filter(None, faults), key=lambda fault: fault.is_certain, default=None)

    def _fit(self, variant: Variant, option: JsonSchema) -> Fit:
        given, wanted, converts = (
            variant.python_type,
            PYTHON_TYPES.get(option.get("type", "")),
            self.conversion != "none",
        )
        if given is object or wanted is None:
            return "always"
        if converts and given in (int, float) and option.get("format") in _TIME_FORMATS:
            return "always"
        if variant.constant in (None, ()):
            return (
                "always"
                if given is wanted
                else (_CONVERTED if converts else _UNCONVERTED).get((given, wanted), "never")
            )
        try:
            value = _adapter(wanted).validate_python(variant.constant) if converts else variant.constant
        except ValidationError:
            return "never"
        is_allowed = value in option.get("enum", [value]) and not mismatch(value, {"type": option["type"]})
        return "always" if is_allowed else "never"

    def _options(self, schema: Any, entered: tuple[str, ...] = ()) -> Iterator[JsonSchema]:
        """The alternatives of a schema, each with one type. `{}` allows anything."""
        match schema:
            case {"$ref": str() as reference} if reference not in entered:
                yield from self._options(
                    self.definitions.get(reference.rpartition("/")[2]), (*entered, reference)
                )
            case {"const": value, **others}:
                yield from self._options(others | {"enum": [value]}, entered)
            case {"type": str() as name} if name in PYTHON_TYPES:
                yield schema
            case {"anyOf": [_, *_] as options} | {"oneOf": [_, *_] as options}:
                yield from (inner for option in options for inner in self._options(option, entered))
            case {"type": [_, *_] as names}:
                yield from (
                    inner for name in names for inner in self._options(schema | {"type": name}, entered)
                )
            case {"enum": [_, *_] as values}:
                yield from ({"type": _JSON_TYPES[type(value)], "enum": [value]} for value in values)
            case _:
                yield {}


@cache
def _adapter(python_type: type) -> TypeAdapter[Any]:
    return TypeAdapter(python_type)
