"""Lets a pydantic class read what it has written, where a field has one name for each direction.

Left alone, pydantic would ignore the written key and give the field its default.
"""

from functools import reduce
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import AliasChoices
from pydantic.fields import FieldInfo


def with_validation_aliases(annotation: Any, data: Any) -> Any:
    """The same data, with each key that a class writes renamed to the key that the class reads."""
    if not isinstance(data, dict | list):
        return data
    if fields := getattr(annotation, "__pydantic_fields__", None):
        if getattr(annotation, "__pydantic_root_model__", False):
            return with_validation_aliases(fields["root"].annotation, data)
        return _renamed(fields, data) if isinstance(data, dict) else data
    origin, parts = get_origin(annotation), [it for it in get_args(annotation) if it is not ...]
    if not parts:
        return data
    if origin in (Annotated, Union, UnionType):
        return reduce(lambda so_far, part: with_validation_aliases(part, so_far), parts, data)
    if isinstance(data, dict):
        return {key: with_validation_aliases(parts[-1], it) for key, it in data.items()}
    return [with_validation_aliases(parts[min(n, len(parts) - 1)], it) for n, it in enumerate(data)]


def _renamed(fields: dict[str, FieldInfo], data: dict[str, Any]) -> dict[str, Any]:
    by_read_key = {_read_key(name, field): (name, field) for name, field in fields.items()}
    renamed = dict(data)
    for read, (name, field) in by_read_key.items():
        written = field.serialization_alias or name
        if written in data and read not in data and written not in by_read_key:
            renamed[read] = renamed.pop(written)
        if read in renamed:
            renamed[read] = with_validation_aliases(field.annotation, renamed[read])
    return renamed


def _read_key(name: str, field: FieldInfo) -> str:
    alias = field.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return next((it for it in choices if isinstance(it, str)), name)
