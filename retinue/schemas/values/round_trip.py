"""Finds what a user's class would lose between being written as JSON and being read again.

Pydantic reports neither loss: it writes a secret as asterisks, and gives a field that it does not find its default.
"""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, TypeAdapter


def adapter_of(annotation: Any) -> TypeAdapter[Any]:
    return _adapter_of(annotation) if isinstance(annotation, type) else TypeAdapter(annotation)


@lru_cache(maxsize=256)
def _adapter_of(annotation: type) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def lost_field(annotation: Any) -> str | None:
    """Describe a field, anywhere inside the type, that its class does not read from the JSON that it writes."""
    return next(_lost_fields(adapter_of(annotation).core_schema, {}), None)


_lost_field_of_class: Callable[[type], str | None] = lru_cache(maxsize=256)(lost_field)


def lost_field_in(value: Any) -> str | None:
    """The problem and its remedy, if a pydantic instance inside the value has such a field."""
    for part in _parts(value):
        if hasattr(part, "__pydantic_fields__") and (lost := _lost_field_of_class(type(part))):
            return f"{lost}, so its value would be lost; give a dict in place of the instance"
    return None


def has_secret(value: Any) -> bool:
    return any(isinstance(it, Secret | SecretStr | SecretBytes) for it in _parts(value))


def _parts(value: Any) -> Iterator[Any]:
    """The value, and each value inside it."""
    yield value
    if isinstance(value, BaseModel):
        value = vars(value)
    elif is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in fields(value)]
    for part in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    ):
        yield from _parts(part)


def _lost_fields(core: Any, owner: dict[str, Any]) -> Iterator[str]:
    """Walk pydantic's core schema. `owner` is the schema of the nearest class."""
    if isinstance(core, list | tuple):
        for part in core:
            yield from _lost_fields(part, owner)
    elif isinstance(core, dict):
        if core.get("type") in ("model", "dataclass", "typed-dict"):
            owner = core
        if core.get("type") in ("model-fields", "dataclass-args", "typed-dict"):
            declared = core["fields"]
            named = declared if isinstance(declared, dict) else {it["name"]: it for it in declared}
            yield from filter(None, (_loss(name, field, owner) for name, field in named.items()))
            yield from _lost_fields(list(named.values()), owner)
        inner = [part for key, part in core.items() if key not in ("fields", "default", "metadata")]
        yield from _lost_fields(inner, owner)


def _loss(name: str, field: dict[str, Any], owner: dict[str, Any]) -> str | None:
    described, config = f"`{getattr(owner.get('cls'), '__name__', '')}.{name}`", owner.get("config", {})
    if field.get("serialization_exclude"):
        return f"{described} is left out of JSON"
    written, alias = field.get("serialization_alias", name), field.get("validation_alias", name)
    # An alias is a key, a path, or a list of paths.
    by_alias = alias in (written, [written]) or (isinstance(alias, list) and [written] in alias)
    by_name = written == name and config.get("validate_by_name", False)
    if by_name or (by_alias and config.get("validate_by_alias", True)):
        return None
    return f"{described} is written to JSON as `{written}`, and is not read from that key"
