"""The replies that a script is made of, and the requests that the scripted model receives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import orjson


class Call:
    """A tool call: `Call("host.restart", service="web")`."""

    def __init__(self, tool: str, arguments: dict[str, Any] | str | None = None, /, **named: Any) -> None:
        self.tool = tool.replace(".", "_")
        self.arguments = arguments if isinstance(arguments, str) else _json((arguments or {}) | named)

    def __repr__(self) -> str:
        return f"Call({self.tool!r}, {self.arguments})"


@dataclass
class Gate:
    """Keeps replies back until it is opened, so that a test can act while calls are in flight."""

    is_open: bool = False
    """Whether replies are let through."""
    waiting: int = 0
    """How many replies are waiting at the gate now."""

    def open(self) -> None:
        """Let the waiting replies through, and all later ones."""
        self.is_open = True


@dataclass(frozen=True)
class Reply:
    """A model's reply in full detail. In a script, a text, data to send as JSON, or calls can stand for one."""

    text: str = ""
    """The text of the reply."""
    calls: Sequence[Call] = ()
    """The tool calls that the model asks for."""
    reasoning: str = ""
    """The reasoning that the model sends with its reply."""
    finish: Literal["complete", "cut_off", "declined"] = "complete"
    """How the reply ends: normally, cut off at the token limit, or with the model declining to answer."""
    tokens: tuple[int, int] | None = None
    """The input and output tokens to report. By default, one for every four bytes."""
    cached_tokens: int = 0
    """How many input tokens to report as read from the prompt cache."""
    reports_usage: bool = True
    """Set it to False to send no token counts, as some servers do."""
    gate: Gate | None = None
    """Keeps the reply back until this gate is opened."""
    midway: Gate | None = None
    """Keeps the second half of a streamed reply back until this gate is opened."""


@dataclass(frozen=True)
class HttpReply:
    """A raw HTTP response, with which to imitate a provider's errors and oddities. It is not counted as spend."""

    status: int
    """The HTTP status code."""
    body: Any = None
    """The body of the response."""
    headers: dict[str, str] = field(default_factory=dict)
    """The headers of the response, such as `Retry-After`."""


@dataclass(frozen=True)
class Request:
    agent: str
    """The name of the agent that made the request."""
    body: dict[str, Any]
    """The request's JSON. One to the Responses API is converted to the form of Chat Completions."""
    headers: dict[str, str]
    """The HTTP headers, with their names in lower case."""

    @property
    def text(self) -> str:
        """Everything that the model was shown, as JSON."""
        return _json({key: self.body.get(key) for key in ("system", "messages", "tools")})

    @property
    def input(self) -> str:
        """The user message that holds the step's input. In a conversation, earlier rounds come before it."""
        replies_before = int(self.headers.get("x-retinue-earlier-replies", 0))
        for message in self.body["messages"]:
            replies_before -= message["role"] == "assistant"
            if replies_before <= 0 and message["role"] == "user":
                content = message["content"]
                return (
                    content
                    if isinstance(content, str)
                    else next(part["text"] for part in content if "text" in part)
                )
        return ""

    @property
    def is_summary(self) -> bool:
        """Whether the engine is asking for a summary of the agent's transcript, in order to compact it."""
        return self.headers.get("x-retinue-purpose") == "summary"

    @property
    def tools(self) -> list[str]:
        """The names of the tools that the model was offered."""
        return [tool.get("function", tool)["name"] for tool in self.body.get("tools", ())]


Scripted = Reply | HttpReply | Call | str | dict[str, Any] | list[Any] | Callable[[Request], Any]


def reply_to(request: Request, scripted: Scripted) -> Reply | HttpReply:
    match scripted:
        case Reply() | HttpReply():
            return scripted
        case Call():
            return Reply(calls=[scripted])
        case [Call(), *_]:
            return Reply(calls=scripted)
        case str():
            return Reply(scripted)
    return reply_to(request, scripted(request)) if callable(scripted) else Reply(_json(scripted))


def _json(data: Any) -> str:
    return orjson.dumps(data).decode()
