"""Converts between users' pydantic instances and the JSON that a task takes and gives."""

from dataclasses import is_dataclass
from typing import Any, get_args

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, ValidationError

from retinue.schemas.errors import RetinueError
from retinue.schemas.values.round_trip import adapter_of, has_secret, lost_field_in
from retinue.schemas.values.value import encode


def as_data(given: Any) -> Any:
    """The same value, with each pydantic instance in it written as JSON."""
    if isinstance(given, BaseModel | Secret | SecretStr | SecretBytes):
        if has_secret(given) or not isinstance(given, BaseModel):
            raise RetinueError(
                f"pydantic would write the secret in `{type(given).__name__}` as asterisks; "
                "give it as text in `private`"
            )
        if lost := lost_field_in(given):
            raise RetinueError(lost)
        return given.model_dump(mode="json", by_alias=True, round_trip=True)
    if isinstance(given, dict):
        return {key: as_data(part) for key, part in given.items()}
    return [as_data(part) for part in given] if isinstance(given, list | tuple) else given


def as_instance(annotation: Any, data: Any) -> Any:
    """Read data as the annotation says. Raises pydantic's `ValidationError`."""
    # As JSON, since a strict model takes a date or an enum from text only there.
    return data if annotation is Any else adapter_of(annotation).validate_json(encode(data))


def faults_in(invalid: ValidationError) -> str:
    return "; ".join(
        "".join(f"`{key}`: " for key in [".".join(map(str, error["loc"]))] if key)
        + error["msg"].removeprefix("Value error, ")
        for error in invalid.errors()[:5]
    )


def has_model(annotation: Any) -> bool:
    """Whether the annotation is a pydantic class, or a list or another container of one."""
    return _is_model(annotation) or any(map(has_model, get_args(annotation)))


def has_class(annotation: Any) -> bool:
    """As `has_model`, and a dataclass counts too."""
    return _is_model(annotation) or is_dataclass(annotation) or any(map(has_class, get_args(annotation)))


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)
