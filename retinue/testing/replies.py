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
    waiting: int = 0

    def open(self) -> None:
        self.is_open = True


@dataclass(frozen=True)
class Reply:
    """A model's reply in full. A script also takes text, data for JSON, or calls, in place of one."""

    text: str = ""
    calls: Sequence[Call] = ()
    reasoning: str = ""
    finish: Literal["complete", "cut_off", "declined"] = "complete"
    tokens: tuple[int, int] | None = None
    """Input and output tokens. By default, one for every four bytes."""
    cached_tokens: int = 0
    reports_usage: bool = True
    gate: Gate | None = None
    midway: Gate | None = None
    """Keeps back the second half of a reply that is streamed."""


@dataclass(frozen=True)
class HttpReply:
    """Any status and body, for a provider's errors and oddities. It is not counted as spend."""

    status: int
    body: Any = None
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    agent: str
    body: dict[str, Any]
    headers: dict[str, str]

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
