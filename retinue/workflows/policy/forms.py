"""Parses forms: replies that instruct the engine, such as a supervisor's plan or a handoff."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from retinue.schemas.errors import Failure
from retinue.schemas.limits import INLINE_BYTES, NESTING_LEVELS, in_units
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values.value import encode
from retinue.teams.validation import mismatch
from retinue.workflows.policy.output_parsing import Refusal, parse_output


@dataclass
class Form:
    """A structured reply that an agent may give in place of its answer."""

    key: str
    """The field that marks a reply as this form."""
    schema: JsonSchema
    objection: Callable[[Any], str | None]
    """Gives the reason to refuse a reply that fits the schema, or None."""
    required: bool = False
    offered: bool = True
    """If False, the model is not offered the form. It is still recognised, so as not to pass for an answer."""
    used: bool = False
    """Whether the agent replied with the form.

    It is set just before the step ends, so the caller has to read it before it next awaits.
    """


def parse_form(reply: str, form: Form, answer_schema: JsonSchema | None) -> Any:
    """The form's data from the reply, or None if the reply is an ordinary answer."""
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
