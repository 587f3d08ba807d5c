"""The form of an MCP server's question: what a person is shown, and how the answer goes back."""

from typing import Any, Self

from mcp import types

from retinue.schemas.base import Frozen
from retinue.schemas.errors import clip
from retinue.schemas.limits import KIB
from retinue.schemas.payloads.calls import Question
from retinue.schemas.values.value import digest, encode
from retinue.teams.tools.decorator import ToolError
from retinue.teams.validation import checkable_schema

_FORM_BYTES = 32 * KIB
_YES_OR_NO: dict[str, Any] = {"type": "boolean", "description": "true to accept, or false to decline"}


class Form(Frozen):
    """A form of one field takes that field's value, and one of none takes yes or no."""

    question: Question
    fields: list[str]
    defaults: dict[str, Any]
    is_a_url: bool

    @classmethod
    def of(cls, params: types.ElicitRequestParams) -> Self:
        text, schema, fields = clip(params.message, 4 * KIB), _YES_OR_NO, dict[str, Any]()
        if params.mode == "url":
            text = f"Open {clip(params.url, 2 * KIB)} first. {text}"
        elif len(fields := params.requested_schema.get("properties") or {}) == 1:
            [schema] = fields.values()
        elif fields:
            schema = params.requested_schema | {"additionalProperties": False}
        is_readable = (
            all(isinstance(it, dict) for it in fields.values()) and len(encode(schema)) <= _FORM_BYTES
        )
        if not (is_readable and (checked := checkable_schema(schema))):
            raise ToolError("the server asks a question whose form cannot be read")
        # An answer counts only for the very question that the person saw.
        key = digest(params.message, params.url if params.mode == "url" else params.requested_schema)[:24]
        return cls(
            question=Question(key=key, text=text, answer_schema=checked),
            fields=list(fields),
            defaults={name: it["default"] for name, it in fields.items() if "default" in it},
            is_a_url=params.mode == "url",
        )

    def response(self, answers: dict[str, Any]) -> types.ElicitResult | None:
        """None if nobody has answered this question."""
        if self.question.key not in answers:
            return None
        answer = answers[self.question.key]
        if not self.fields:
            content: Any = {} if answer and not self.is_a_url else None
            return types.ElicitResult(action="accept" if answer else "decline", content=content)
        given = dict.fromkeys(self.fields, answer) if len(self.fields) == 1 else answer
        return types.ElicitResult(action="accept", content=self.defaults | given)
