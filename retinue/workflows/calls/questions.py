"""Opens the hold for a question that a tool's server has asked, and keeps the answer for the next attempt."""

from typing import Any

from retinue.schemas.hold import Answer
from retinue.schemas.payloads.calls import Answered, Question
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values.value import Value, as_text
from retinue.workflows.holds import holds
from retinue.workflows.holds.summaries import describe_call
from retinue.workflows.state.frames import Call
from retinue.workflows.state.scope import Scope

_RUNS_AGAIN = "The tool is called again, with the answer. What it did before it asked may be done again."


def open_question(scope: Scope, call: Call, spec: ToolSpec, arguments: Value, question: Question) -> None:
    call.answered = Answered(answers=call.answered.answers if call.answered else {}, resume=question.resume)
    sections = {
        "The answer": _describe_form(question.answer_schema),
        "If answered": [_RUNS_AGAIN] if spec.effect == "write" else [],
    }
    holds.open_hold(
        scope,
        "question",
        f"The server of `{spec.name}` asks: {question.text}",
        sections | describe_call(scope, spec, arguments),
        subject=question.key,
        arguments=arguments.shown,
        data_schema=question.answer_schema,
        is_secret=spec.sensitive,
    )


def keep_answer(call: Call, question_key: str, answer: Answer) -> None:
    assert call.answered is not None
    call.answered = call.answered.model_copy(
        update={"answers": call.answered.answers | {question_key: answer.data}}
    )
    call.attempts = call.attempts.renewed()


def _describe_form(schema: JsonSchema) -> list[str]:
    if "properties" not in schema:
        return [_describe_field(schema)]
    required = schema.get("required", ())
    fields = sorted(schema["properties"].items(), key=lambda it: it[0] not in required)
    lines = [
        f"{name}{'' if name in required else ' (optional)'}: {_describe_field(it)}" for name, it in fields
    ]
    return ["A JSON object, with these fields.", *lines]


def _describe_field(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "anything"
    item = schema["items"] if isinstance(schema.get("items"), dict) else schema
    titled = [it for it in item.get("oneOf") or item.get("anyOf") or () if isinstance(it, dict)]
    choices = item.get("enum") or [f"{it.get('const')} ({it.get('title')})" for it in titled if "const" in it]
    parts = [
        schema.get("description") or schema.get("title"),
        schema.get("format") or schema.get("type"),
        choices and f"from {', '.join(map(as_text, choices))}",
        "default" in schema and f"by default {as_text(schema['default'])}",
    ]
    return "; ".join(as_text(it) for it in parts if it)
