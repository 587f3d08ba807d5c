"""Converts between users' pydantic instances and the JSON that a task takes and gives."""

from functools import lru_cache
from typing import Any, get_args

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, TypeAdapter, ValidationError

from retinue.schemas.errors import RetinueError
from retinue.schemas.values.aliases import with_validation_aliases
from retinue.schemas.values.value import encode


def as_data(given: Any) -> Any:
    """The same value, with each pydantic instance in it written as JSON."""
    if isinstance(given, BaseModel | Secret | SecretStr | SecretBytes):
        if has_secret(given) or not isinstance(given, BaseModel):
            raise RetinueError(
                f"pydantic would write the secret in `{type(given).__name__}` as asterisks; "
                "give it as text in `private`"
            )
        written = given.model_dump(mode="json", by_alias=True, round_trip=True)
        return with_validation_aliases(type(given), written)
    if isinstance(given, dict):
        return {key: as_data(part) for key, part in given.items()}
    return [as_data(part) for part in given] if isinstance(given, list | tuple) else given


def as_instance(annotation: Any, data: Any) -> Any:
    """Read data as the annotation says. Raises pydantic's `ValidationError`."""
    if annotation is Any:
        return data
    # As JSON, since a strict model takes a date or an enum from text only there.
    return adapter_of(annotation).validate_json(encode(with_validation_aliases(annotation, data)))


def faults_in(invalid: ValidationError) -> str:
    return "; ".join(
        "".join(f"`{key}`: " for key in [".".join(map(str, error["loc"]))] if key)
        + error["msg"].removeprefix("Value error, ")
        for error in invalid.errors()[:5]
    )


def has_model(annotation: Any) -> bool:
    """Whether the annotation is a pydantic class, or a list or another container of one."""
    is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    return is_model or any(map(has_model, get_args(annotation)))


def adapter_of(annotation: Any) -> TypeAdapter[Any]:
    return _adapter_of(annotation) if isinstance(annotation, type) else TypeAdapter(annotation)


@lru_cache(maxsize=256)
def _adapter_of(annotation: type) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def has_secret(value: Any) -> bool:
    if isinstance(value, BaseModel):
        value = vars(value)
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return isinstance(value, Secret | SecretStr | SecretBytes) or any(map(has_secret, parts))
