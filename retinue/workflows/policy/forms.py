"""Replies that are meant for the engine: a plan, or a handoff."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from retinue.schemas.errors import Failure
from retinue.schemas.fields import JsonSchema
from retinue.schemas.limits import INLINE_BYTES, NESTING_LEVELS, in_units
from retinue.schemas.value import encode
from retinue.teams.validation import mismatch
from retinue.workflows.policy.output_parsing import Refusal, parse_output


@dataclass
class Form:
    """An agent gives it in place of its answer."""

    key: str
    """The field by which it is known."""
    schema: JsonSchema
    objection: Callable[[Any], str | None]
    """Why a reply that fits the schema will not do."""
    required: bool = False
    offered: bool = True
    """If not, it is only recognised, so that it is not taken for an answer."""
    used: bool = False
    """Set just before the step ends, so its caller reads this before it next awaits."""


def parse_form(reply: str, form: Form, answer_schema: JsonSchema | None) -> Any:
    """The form as the reply fills it in. None if the reply is meant as an answer."""
    try:
        data = parse_output(reply, form.schema)
    except Refusal:
        if form.required:
            raise
        return None
    if not form.required:
        is_form = isinstance(data, dict) and form.key in data
        if not is_form or (answer_schema is not None and mismatch(data, answer_schema) is None):
            return None
    try:
        size_bytes = len(encode(data, NESTING_LEVELS))
    except Failure as failure:
        raise Refusal(failure.message) from None
    if size_bytes > INLINE_BYTES:
        raise Refusal(f"it is over {in_units(INLINE_BYTES)}, so it has to be shorter")
    if reason := mismatch(data, form.schema) or form.objection(data):
        raise Refusal(reason)
    return data
