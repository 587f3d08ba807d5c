"""Writes an agent's instructions for one turn."""

from dataclasses import dataclass

from retinue.schemas.team_file.agent import Agent
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.values.value import as_text


@dataclass(frozen=True)
class Paragraph:
    text: str
    varies: bool = False
    """True if the text may differ next turn. In a system prompt, it would void a conversation's cache."""


def paragraphs_for(
    agent: Agent,
    instructions: str,
    duties: list[Paragraph],
    requires: list[str],
    schema: JsonSchema | None,
    *,
    schema_varies: bool,
) -> list[Paragraph]:
    identity = f"You are {agent.name}" + (f", in the role of {agent.role}." if agent.role else ".")
    paragraphs = [
        Paragraph(f"{identity} {agent.description}".strip()),
        Paragraph(instructions.strip()),
        *duties,
    ]
    if requires:
        paragraphs.append(Paragraph(f"Before you answer, you must call: {', '.join(requires)}."))
    if schema is not None:
        text = f"Answer with JSON alone, matching this schema:\n{as_text(schema)}"
        paragraphs.append(Paragraph(text, schema_varies))
    return paragraphs


def join_paragraphs(paragraphs: list[Paragraph]) -> str:
    return "\n\n".join(it.text for it in paragraphs if it.text)
