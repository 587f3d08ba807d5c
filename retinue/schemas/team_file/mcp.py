"""An MCP server, as a source of tools."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from retinue.schemas.base import VARIABLE, Effect, Mistake, OrOne, Seconds, Section, Shorthand

_WORDS = {"type": "array", "items": {"type": ["string", "number"]}}


def _command_as_strings(command: object) -> object:
    if isinstance(command, str):
        raise Mistake("`command` is not run by a shell", "write it as a list: [program, argument]")
    return (
        [str(word) if type(word) in (int, float) else word for word in command]
        if isinstance(command, list)
        else command
    )


class OAuth(Section):
    """How to get a server's tokens. With `true`, a person signs in once, with `retinue login`."""

    grant: Literal["authorization_code", "client_credentials"] | None = None
    """The OAuth grant type. By default `client_credentials` if there is a `client_secret`, else a person signs in."""
    issuer: str = ""
    """The authorization server that the client is registered with. No other is sent its secret."""
    client_id: str = ""
    """The id of a client that is registered with the `issuer`."""
    client_secret: str = ""
    """The client's secret, written as a ${VARIABLE}."""
    scopes: Annotated[list[str], OrOne] = Field(default_factory=list)
    """The OAuth scopes to ask for."""
    redirect_uri: str = ""
    """The redirect URI of a registered client that a person signs in with. It has to be on loopback."""

    @property
    def is_a_persons(self) -> bool:
        return self.grant == "authorization_code" or not (self.grant or self.client_secret)

    @model_validator(mode="after")
    def _check_client(self) -> Self:
        if self.client_secret and not VARIABLE.fullmatch(self.client_secret):
            raise Mistake("`client_secret` is written in the file", "write it as a ${VARIABLE}")
        needed = [] if self.is_a_persons else ["client_secret"]
        needed += ["issuer", "client_id"] if needed or self.client_id or self.client_secret else []
        if missing := next((key for key in needed if not getattr(self, key)), None):
            raise Mistake(f"`oauth` has no `{missing}`, which this client needs", "add it")
        return self


def _expand_switch(oauth: object) -> object:
    return {} if oauth is True else oauth


class McpServer(Section):
    command: Annotated[list[str], Shorthand(_command_as_strings, (_WORDS,), alone=True)] = Field(
        default_factory=list
    )
    """The program that starts a local server, and its arguments. Give this or `url`."""
    env: dict[str, str] = Field(default_factory=dict)
    """Environment variables for `command`. A value may hold ${VARIABLES}."""
    url: str = ""
    """The address of a remote server. Give this or `command`."""
    headers: dict[str, str] = Field(default_factory=dict)
    """HTTP headers to send to `url`. A value may hold ${VARIABLES}."""
    oauth: Annotated[OAuth, Shorthand(_expand_switch, ({"const": True},))] | None = None
    """How to get tokens for `url`. With `true`, a person signs in once, with `retinue login`."""
    effects: dict[str, Effect] = Field(default_factory=dict)
    """The effect of each tool, by name. A tool that is not listed is a `write`, whatever the server says of it."""
    sensitive: list[str] = Field(default_factory=list)
    """The tools whose arguments and results are kept out of the ledger."""
    timeout: Seconds = 120
    """The time limit for one call of a tool."""

    @model_validator(mode="after")
    def _check_command_or_url(self) -> Self:
        if bool(self.command) == bool(self.url) or (self.env if self.url else self.headers or self.oauth):
            raise Mistake(
                "this is not an MCP server",
                "give `command` and perhaps `env`, or `url` and perhaps `headers` or `oauth`",
            )
        return self

    def variables(self) -> list[str]:
        texts = [*self.command, *self.env.values(), self.url, *self.headers.values()]
        texts += [self.oauth.issuer, self.oauth.client_id, self.oauth.client_secret] if self.oauth else []
        return [name for text in texts for name in VARIABLE.findall(text)]
