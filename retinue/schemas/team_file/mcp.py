"""An MCP server, as a source of tools."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from retinue.schemas.base import VARIABLE, Effect, Mistake, Seconds, Section, Shorthand

_WORDS = {"type": "array", "items": {"type": ["string", "number"]}}


def _command_as_strings(command: object) -> object:
    if isinstance(command, str):
        raise Mistake("`command` is not run by a shell", "write it as a list: [program, argument]")
    return (
        [str(word) if type(word) in (int, float) else word for word in command]
        if isinstance(command, list)
        else command
    )


class McpServer(Section):
    command: Annotated[list[str], Shorthand(_command_as_strings, (_WORDS,), alone=True)] = Field(
        default_factory=list
    )
    env: dict[str, str] = Field(default_factory=dict)
    url: str = ""
    headers: dict[str, str] = Field(default_factory=dict)
    effects: dict[str, Effect] = Field(default_factory=dict)
    """A tool that is not listed is a `write`, whatever the server says of it."""
    sensitive: list[str] = Field(default_factory=list)
    timeout: Seconds = 120

    @model_validator(mode="after")
    def _check_command_or_url(self) -> Self:
        if bool(self.command) == bool(self.url) or (self.env if self.url else self.headers):
            raise Mistake(
                "this is not an MCP server",
                "give `command` and perhaps `env`, or `url` and perhaps `headers`",
            )
        return self

    def variables(self) -> list[str]:
        texts = [*self.command, *self.env.values(), self.url, *self.headers.values()]
        return [name for text in texts for name in VARIABLE.findall(text)]
