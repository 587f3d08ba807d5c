"""The `@tool` decorator, and the loading of tool files."""

import inspect
import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import Enum
from functools import cached_property, partial, update_wrapper
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, Literal, TypeVar, cast, get_args, get_type_hints, overload

import orjson
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, create_model
from pydantic.json_schema import GenerateJsonSchema

from retinue.schemas.base import Effect, Mistake, seconds
from retinue.schemas.errors import suggest
from retinue.schemas.limits import TOOL_CACHE_SECONDS
from retinue.schemas.payloads.calls import Question, ToolRequest
from retinue.schemas.team_file.definition import HUMAN_ASK, ToolSpec, defaults_in
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values.document import has_documents
from retinue.schemas.values.image import has_images
from retinue.schemas.values.round_trip import lost_field
from retinue.teams.problems import Problem, TeamError
from retinue.teams.tools.modules import run_file, sources_of
from retinue.teams.tools.resources import Resource, resource_in

Function = TypeVar("Function", bound=Callable[..., Any])

Conversion = Literal["none", "usual", "own"]
"""How an argument is read: as its schema says, with pydantic's conversions, or by code that may take more."""

_ATTRIBUTE = "__retinue_tool__"


class ToolError(Exception):
    """Raised by a tool to say that it did nothing, and why. It is not retried, and the agent is told."""


class AsksAPerson(ToolError):
    """The call has stopped at a question. It is made again once a person has answered."""

    def __init__(self, question: Question) -> None:
        super().__init__("its server has a question for a person")
        self.question = question


@dataclass(frozen=True)
class ToolContext:
    """Given to a tool that has a parameter of this type. The model never sees it."""

    trace_id: str
    """The id of the task that makes the call."""
    tenant: str
    """The tenant that the task belongs to."""
    idempotency_key: str
    """A key that stays the same when the call is retried. Pass it to a system that ignores repeats."""
    private: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)
    """The values that the task's caller gave as `private`."""


@dataclass(frozen=True)
class ToolFile:
    """What another process needs to load the same tools."""

    path: Path
    sources: Mapping[str, bytes] = field(repr=False)


@dataclass(frozen=True)
class Tool(ABC):
    spec: ToolSpec
    function: Callable[..., Any]
    _: KW_ONLY
    is_isolated: bool = False
    file: ToolFile | None = None
    undo: "Tool | None" = None
    """Its undo, if that was given as a function."""
    resources: Mapping[str, Resource] = field(default_factory=dict)
    """By the parameter that takes each."""

    @abstractmethod
    def keywords(self, arguments: dict[str, Any], context: ToolContext) -> dict[str, Any]:
        """The keyword arguments for the function. Raises a `ValueError` for wrong arguments."""

    @abstractmethod
    def normalize_arguments(self, arguments: dict[str, Any]) -> Any:
        """The arguments as the function would get them, as JSON, with their fixed defaults."""

    def attempt_keywords(self, request: ToolRequest) -> dict[str, Any]:
        """Further keyword arguments, for a function that needs to know more of the attempt."""
        return {}

    def conversion_of(self, parameter: str) -> Conversion:
        return "none"

    def annotation_of(self, parameter: str) -> Any:
        return Any

    @property
    def can_end_the_worker(self) -> bool:
        """Whether it is a user's code that no other process can load, so that it always runs in the worker."""
        return False

    async def close(self) -> None:  # noqa: B027
        """Close the tool's connection, if it has one, as its worker stops."""


@dataclass(frozen=True)
class _FunctionTool(Tool):
    arguments: type[BaseModel]
    context_parameter: str | None

    def keywords(self, arguments: dict[str, Any], context: ToolContext) -> dict[str, Any]:
        parsed = self._parse(arguments)
        keywords = {
            str(info.alias): getattr(parsed, key) for key, info in self.arguments.model_fields.items()
        }
        return keywords | ({self.context_parameter: context} if self.context_parameter else {})

    def normalize_arguments(self, arguments: dict[str, Any]) -> Any:
        parsed = self._parse(arguments)
        _count_defaults_as_set([getattr(parsed, name) for name in parsed.model_fields_set])
        given = parsed.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
        # A class that does not read what it writes would hide fields from an approver and from a condition.
        kept = {name: it for name, it in arguments.items() if name in self._kept_as_given}
        return defaults_in(self.spec.parameters) | given | kept

    @cached_property
    def _kept_as_given(self) -> set[str]:
        return {name for name in self.spec.parameter_names if lost_field(self.annotation_of(name))}

    def _parse(self, arguments: dict[str, Any]) -> BaseModel:
        # As JSON, since a strict model takes a date or an enum from text only there.
        return self.arguments.model_validate_json(orjson.dumps(arguments))

    @property
    def can_end_the_worker(self) -> bool:
        return self.file is None and self.spec.layer is None

    def annotation_of(self, parameter: str) -> Any:
        info = next(info for info in self.arguments.model_fields.values() if info.alias == parameter)
        return info.rebuild_annotation()

    def conversion_of(self, parameter: str) -> Conversion:
        is_own = _takes_more(TypeAdapter(self.annotation_of(parameter)).core_schema)
        schema = self.spec.parameters["properties"][parameter]
        return "own" if is_own and not (has_images(schema) or has_documents(schema)) else "usual"


def _count_defaults_as_set(value: Any) -> None:
    """Have the models inside a value dump their fixed defaults too. A factory may give another value each time."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields.items()
        value.model_fields_set.update(name for name, info in fields if info.default_factory is None)
        value = vars(value)
    for part in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    ):
        _count_defaults_as_set(part)


@overload
def tool(name: Function, /) -> Function: ...
@overload
def tool(
    name: str | None = None,
    *,
    effect: Effect = "write",
    timeout: str | float = "2m",
    retries: int = 2,
    sensitive: bool = False,
    key: str | None = None,
    approval: bool = False,
    cache: str | float | None = None,
    isolated: bool = False,
    undo: str | Callable[..., Any] | None = None,
) -> Callable[[Function], Function]: ...
def tool(
    name: Any = None,
    *,
    effect: Effect = "write",
    timeout: str | float = "2m",
    retries: int = 2,
    sensitive: bool = False,
    key: str | None = None,
    approval: bool = False,
    cache: str | float | None = None,
    isolated: bool = False,
    undo: str | Callable[..., Any] | None = None,
) -> Any:
    """Declare a function, sync or async, as a tool. Its signature is the schema; it stays callable.

    Args:
        name: What team files call it. The default is the function's name.
        effect: `read` is retried freely, `idempotent` with the same key, and `write` never.
        timeout: The time limit for one attempt.
        retries: Further attempts after a `read` or `idempotent` call crashes or times out.
        sensitive: Keeps the call's arguments and result out of its rows in the ledger.
        key: The parameter from which the idempotency key derives. By default each call has its own.
        approval: Each call waits for a person to approve its exact arguments.
        cache: How long a `read` may be answered with an earlier call's result, up to an hour.
        isolated: Each call runs in a process of its own, which a timeout kills.
        undo: The tool that undoes a call if its task fails, as a function or by its name.
    """
    if callable(name):
        return tool()(name)
    if effect not in get_args(Effect):
        raise Mistake(f"unknown effect `{effect}`", suggest(effect, get_args(Effect)))
    if cache is not None and (effect != "read" or seconds(cache) > TOOL_CACHE_SECONDS):
        raise Mistake("only a `read` can be cached, and for at most 1h", "shorten `cache`, or remove it")

    undo_tool = tool_in(undo)
    if undo_tool is None and not isinstance(undo, str | None):
        raise Mistake(f"the undo `{getattr(undo, '__name__', undo)}` is not a tool", "declare it with @tool")
    undo_name = undo_tool.spec.name if undo_tool else cast(str | None, undo)

    def declare(function: Function) -> Function:
        tool_name = name or function.__name__
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}", tool_name):
            raise Mistake(f"`{tool_name}` cannot name a tool", "use up to 64 ASCII letters, digits and `_.-`")
        if inspect.isasyncgenfunction(function):
            raise Mistake(f"`{tool_name}` is an async generator", "return a list in place of `yield`")
        hints = get_type_hints(function, include_extras=True)
        arguments, context_parameter = _arguments_of(function, hints)
        resources = {key: found for key, hint in hints.items() if (found := resource_in(hint))}
        spec = ToolSpec(
            name=tool_name,
            description=inspect.getdoc(function) or "",
            effect=effect,
            parameters=arguments.model_json_schema(schema_generator=Untitled),
            returns=_result_schema(hints.get("return", Any)),
            timeout=seconds(timeout),
            retries=retries,
            sensitive=sensitive,
            key=key,
            approval=approval,
            cache=None if cache is None else seconds(cache),
            undo=undo_name,
        )
        if key is not None and key not in spec.required:
            raise Mistake(f"`key` names no required parameter of `{tool_name}`", suggest(key, spec.required))
        # A bound method takes no attribute.
        holder: Any = update_wrapper(partial(function), function) if inspect.ismethod(function) else function
        setattr(
            holder,
            _ATTRIBUTE,
            _FunctionTool(
                spec,
                holder,
                arguments,
                context_parameter,
                is_isolated=isolated,
                undo=undo_tool,
                resources=resources,
            ),
        )
        return cast(Function, holder)

    return declare


class Untitled(GenerateJsonSchema):
    """Leaves titles out of a schema. They only repeat the names, and each one costs tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate(self, schema: Any, mode: Any = "validation") -> JsonSchema:
        return {key: part for key, part in super().generate(schema, mode).items() if key != "title"}


_FOREIGN_CONTEXTS = ("RunContext", "RunContextWrapper", "ToolRuntime")


def _arguments_of(function: Callable[..., Any], hints: dict[str, Any]) -> tuple[type[BaseModel], str | None]:
    fields: dict[str, Any] = {}
    context_parameter = None
    parameters = list(inspect.signature(function).parameters.values())
    for parameter in parameters[1:] if _awaits_an_object(function) else parameters:
        hint = hints.get(parameter.name, Any)
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise Mistake(f"a tool cannot take `{parameter}`", "give each parameter a name")
        if getattr(hint, "__name__", "") in _FOREIGN_CONTEXTS:
            problem = f"`{parameter.name}` is a `{hint.__name__}`, which only its own framework can give"
            raise Mistake(problem, "remove it, and take what it held from a resource or from `ToolContext`")
        if hint in (ToolContext, ToolContext | None):
            context_parameter = parameter.name
        elif resource_in(hint) is None:
            # Aliases let a parameter be called `schema` or `json`, which pydantic keeps for itself.
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"field_{len(fields)}"] = (Annotated[hint, Field(alias=parameter.name)], default)
    return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields), context_parameter


def _awaits_an_object(function: Callable[..., Any]) -> bool:
    """Whether this is a method that is not bound yet."""
    owner = getattr(function, "__qualname__", "").rpartition(".")[0]
    first = next(iter(inspect.signature(function).parameters), None)
    return bool(owner) and not owner.endswith("<locals>") and first in ("self", "cls")


def _takes_more(core: Any) -> bool:
    """Whether a pydantic core schema may accept types or names that its JSON Schema does not show."""
    match core:
        case {"type": "function-before" | "function-wrap" | "function-plain" | "call" | "complex"}:
            return True
        case {"coerce_numbers_to_str": True} | {"validate_by_name": True} | {"validation_alias": list()}:
            return True
        case {"custom_init": True}:
            return True
        case {"type": "enum", "cls": choices}:
            return any("_missing_" in vars(base) for base in choices.__mro__ if base is not Enum)
        case dict():
            return any(map(_takes_more, core.values()))
    return isinstance(core, list | tuple) and any(map(_takes_more, core))


def _result_schema(hint: Any) -> JsonSchema:
    try:
        return TypeAdapter(hint).json_schema(mode="serialization", schema_generator=Untitled)
    except PydanticUserError as error:
        raise Mistake("the return type has no JSON Schema", str(error).partition("\n")[0]) from None


def built_in() -> list[Tool]:
    """The tools that every team has. The workflow itself carries them out."""

    @tool(HUMAN_ASK, effect="idempotent")
    def ask(question: str) -> Any:
        """Ask a person for something that you need and cannot find out, and wait for the answer."""

    return [getattr(ask, _ATTRIBUTE)]


def names_in_file(path: Path, as_read: Mapping[str, bytes] | None = None) -> list[Any]:
    """Run a Python file of a team, and return what it defines. It can import the modules beside it."""
    source = path.resolve()
    try:
        return list(vars(run_file(source, as_read)).values())
    except TeamError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(source)]
        line = (lines[-1] if lines else getattr(error, "lineno", None)) or 1
        if not isinstance(error, Mistake):
            error = Mistake(f"{type(error).__name__}: {error}", "fix the file so that it can be imported")
        raise TeamError(Problem(str(path), line, error.problem, error.remedy)) from None


def tool_in(value: Any) -> Tool | None:
    # A decorator above `@tool` copies the attribute to its wrapper, and it is the wrapper that has to run.
    declared = getattr(value, _ATTRIBUTE, None) if callable(value) else None
    if not isinstance(declared, Tool):
        return None
    if _awaits_an_object(value):
        raise Mistake(
            f"the tool `{declared.spec.name}` is a method", "take it from an object, and not from its class"
        )
    return replace(declared, function=value)


def load_tools(path: Path, as_read: Mapping[str, bytes] | None = None) -> list[Tool]:
    values = [it for value in names_in_file(path, as_read) for it in (value, *_methods_of(value))]
    tools, owners = [it for it in map(tool_in, values) if it], dict[str, Any]()
    for found in tools:
        owner = getattr(inspect.unwrap(found.function, stop=inspect.ismethod), "__self__", None)
        if owners.setdefault(found.spec.name, owner) is not owner and owner is not None:
            remedy = "keep one object, or name each: `find_a = tool('find_a')(a.find)`"
            raise Mistake(f"two objects have the tool `{found.spec.name}`", remedy)
    file = ToolFile(path.resolve(), sources_of(path.resolve()))
    return [replace(it, file=file) for it in tools]


def _methods_of(value: Any) -> list[Any]:
    """An object's methods that are tools. It looks only at the class, so that no property runs."""
    members = {name: it for base in reversed(type(value).__mro__) for name, it in vars(base).items()}
    functions = {
        name: it.__func__ if type(it) in (classmethod, staticmethod) else it for name, it in members.items()
    }
    return [
        getattr(value, name)
        for name, it in functions.items()
        if type(it) is FunctionType and _ATTRIBUTE in vars(it)
    ]
