"""Presents a granted tool as a Python function, from whose signature a framework derives the same schema."""

import inspect
import keyword
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any

from pydantic import WithJsonSchema

from retinue.schemas.base import Mistake
from retinue.schemas.payloads.transcript import ToolOffer
from retinue.schemas.team_file.fields import JsonSchema
from retinue.teams.validation import without_references

# Any other value reaches the tool as the model wrote it, and the tool's own types read it.
_TYPES = {"string": str, "integer": int, "boolean": bool, "array": list, "object": dict}


def typed_function(
    offer: ToolOffer, call: Callable[[dict[str, Any]], Awaitable[Any]]
) -> Callable[..., Awaitable[Any]]:
    schema = offer.parameters
    with suppress(Mistake):  # A schema that refers to itself.
        schema = without_references(schema)
    properties, required = schema.get("properties", {}), schema.get("required", ())
    names = {_identifier(name): name for name in sorted(properties, key=lambda name: name not in required)}
    signature = inspect.Signature(
        [_parameter(ours, properties[name], name in required) for ours, name in names.items()]
    )

    async def function(*given: Any, **named: Any) -> Any:
        arguments = {names[ours]: value for ours, value in signature.bind(*given, **named).arguments.items()}
        # A framework fills in each default. To leave those out again lets the tool use its own.
        return await call(
            {
                name: value
                for name, value in arguments.items()
                if name in required or value != properties[name].get("default")
            }
        )

    function.__name__ = function.__qualname__ = offer.name
    function.__doc__ = offer.description or offer.name
    function.__annotations__ = {name: it.annotation for name, it in signature.parameters.items()}
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


def _parameter(name: str, schema: JsonSchema, is_required: bool) -> inspect.Parameter:
    base: Any = _TYPES.get(str(schema.get("type")), Any)
    default = inspect.Parameter.empty if is_required else schema.get("default")
    if default is None and base is not Any:
        base |= None
    shown = {} if "$ref" in repr(schema) else schema
    return inspect.Parameter(
        name,
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
        default=default,
        annotation=Annotated[base, WithJsonSchema(shown)],
    )


def _identifier(name: str) -> str:
    """An MCP server may call a parameter `from` or `page-size`."""
    own = re.sub(r"\W|^(?=\d)", "_", name).lstrip("_") or "value"
    return own if own.isidentifier() and not keyword.iskeyword(own) else f"the_{own}"
