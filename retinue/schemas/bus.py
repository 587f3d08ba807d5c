"""Messages between teams, and the routes that decide which teams receive each one."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from retinue.schemas.base import (
    Expression,
    Frozen,
    Mistake,
    Mutable,
    Name,
    OrOne,
    Section,
    Shorthand,
    omitted,
)
from retinue.schemas.limits import TASK_ID_BYTES
from retinue.schemas.team_file.verdict import draw
from retinue.schemas.values.value import digest, fitted

BUS_QUEUE = "retinue-bus"
"""Every worker polls this queue, since the work on it needs no team's code."""

BROADCAST_TYPE = "Broadcast"
ROUTES_TYPE = "Routes"
ROUTES_ID = "retinue-routes"
ROUTES_MEMO = "routes"

_WORD = r"[\w-]+"


def check_topic(topic: str) -> str:
    if len(topic) > 200 or not re.fullmatch(rf"{_WORD}(\.{_WORD})*", topic):
        raise Mistake(
            f"`{topic[:200]}` is not a topic", "write words joined by dots, such as alert.disk.full"
        )
    return topic


def _pattern(pattern: str) -> str:
    if len(pattern) > 200 or not re.fullmatch(rf"(({_WORD}|\*)\.)*({_WORD}|\*\*?)", pattern):
        remedy = "write words joined by dots; `*` stands for one word, and a last `**` for one or more"
        raise Mistake(f"`{pattern[:200]}` is not a topic", remedy)
    return pattern


def key_of(value: Any) -> str:
    """A key as text, so that the order 1001 is also the order "1001"."""
    if type(value) not in (str, int) or not 0 < len(str(value)) <= 200:
        raise Mistake(
            f"`{str(value)[:60]}` cannot be a key", "give a whole number, or text of 1 to 200 characters"
        )
    return str(value)


Key = Annotated[str, BeforeValidator(key_of)]
Topic = Annotated[str, AfterValidator(check_topic)]
Pattern = Annotated[str, AfterValidator(_pattern)]


def matches(pattern: str, topic: str) -> bool:
    wanted, words = pattern.split("."), topic.split(".")
    if wanted[-1] == "**":
        wanted = wanted[:-1] + ["*"] * max(len(words) - len(wanted) + 1, 1)
    return len(wanted) == len(words) and all(
        expected in ("*", word) for expected, word in zip(wanted, words, strict=True)
    )


class Subscription(Section):
    topic: Pattern
    """Words joined by dots. `*` is one word, and a last `**` one or more."""
    when: Expression | None = None
    """A condition over `message`."""


Subscriptions = Annotated[
    list[
        Annotated[
            Subscription, Shorthand(lambda given: {"topic": given} if isinstance(given, str) else given)
        ]
    ],
    OrOne,
]


class Header(Frozen):
    """A message's metadata."""

    id: str = Field(min_length=1, max_length=200)
    topic: Topic
    sender: str = Field(max_length=200)
    receiver: str = ""
    kind: Name = "event"
    context: list[Annotated[str, Field(max_length=1000)]] = Field(default_factory=list, max_length=100)
    """References to things that the receiver may need, such as a ticket's id."""
    deadline: datetime | None = None
    trace_id: str
    """The trace of the task that published the message. For one from outside, the id of its `Broadcast`."""
    trail: list[str] = Field(default_factory=list)
    """The topics of the messages that led to this one."""
    attempt: int = 1
    """How many times this topic occurs along the trail."""


class Message(Frozen):
    header: Header
    tenant: str
    payload: Any = None
    sent_at: datetime | None = None
    """The time by Temporal's clock."""
    key: Key | None = omitted(None)
    """With a key, the message is also a signal for the tasks that wait for its topic and that key."""


class Receipt(Frozen):
    """The outcome of a message for one team."""

    receiver: str = ""
    outcome: Literal[
        "started",
        "filtered",
        "muted",
        "signalled",
        "cancelled",
        "unmatched",
        "expired",
        "delivered",
        "kept",
        "refused",
    ]
    receiver_trace_id: str = ""
    detail: str = ""
    has_secrets: bool = omitted(False)


class Published(Frozen):
    id: str
    duplicate: bool = False
    """An earlier message had this id, so nothing was sent. The receipts are the earlier message's."""
    receipts: list[Receipt] | None
    """None while the message is waiting for a worker."""

    @property
    def refusal(self) -> str:
        """Why a task that waits for the message's key has not taken it, or ""."""
        return next((receipt.detail for receipt in self.receipts or () if receipt.outcome == "refused"), "")


def message_key(message_id: str, tenant: str) -> str:
    """A message's id, made unique across tenants.

    An id that contains `~` gets the suffix even for the default tenant, or it could equal another tenant's
    key.
    """
    return (
        message_id if tenant == "default" and "~" not in message_id else f"{message_id}~{digest(tenant)[:12]}"
    )


def broadcast_id(message_id: str, tenant: str) -> str:
    return fitted(f"retinue-message-{message_key(message_id, tenant)}", TASK_ID_BYTES)


class Listener(Frozen):
    """The subscriptions in a team's file. The team's workers announce them when they start."""

    subscribe: list[Subscription] = Field(default_factory=list)
    cancel_on: list[Subscription] = Field(default_factory=list)
    has_secrets: bool = False


class Route(Frozen):
    """An operator's rule: each message on a topic goes to one of some teams, by weight."""

    weights: dict[Name, Annotated[float, Field(ge=0, le=10**9)]] = Field(min_length=1)
    when: Expression | None = None
    by: str

    def pick(self, *position: str) -> str | None:
        point = draw(*position) * sum(self.weights.values())
        for team, weight in sorted(self.weights.items()):
            if (point := point - weight) < 0:
                return team
        return None


class RouteChange(Frozen):
    """The argument of the update `change`. None removes an entry."""

    listeners: dict[Name, Listener | None] = Field(default_factory=dict)
    routes: dict[Pattern, Route | None] = Field(default_factory=dict)


class RouteTable(Mutable):
    format: Literal[1] = 1
    listeners: dict[str, Listener] = Field(default_factory=dict)
    routes: dict[str, Route] = Field(default_factory=dict)

    def changed(self, change: RouteChange) -> "RouteTable":
        routes = dict(change.routes)
        for topic, route in change.routes.items():
            # Teams that the new route omits keep a weight of 0. Otherwise a team that traffic was moved away
            # from would get all of it again through its own subscription.
            if route and (old := self.routes.get(topic)):
                routes[topic] = route.model_copy(
                    update={"weights": dict.fromkeys(old.weights, 0.0) | route.weights}
                )
        return RouteTable(
            listeners={
                team: listener for team, listener in (self.listeners | change.listeners).items() if listener
            },
            routes={topic: route for topic, route in (self.routes | routes).items() if route},
        )

    def rows(self) -> Iterator[dict[str, Any]]:
        for topic, route in sorted(self.routes.items()):
            total = sum(route.weights.values()) or 1
            for team, weight in sorted(route.weights.items()):
                yield _row(topic, team, "start", route.when, round(weight / total, 6), route.by)
        for team, listener in sorted(self.listeners.items()):
            for subscription in listener.subscribe:
                if not (
                    (override := self.routes.get(subscription.topic))
                    and team in override.weights
                    and not override.when
                ):
                    yield _row(subscription.topic, team, "start", subscription.when, 1.0, None)
            yield from (
                _row(subscription.topic, team, "cancel", subscription.when, 1.0, None)
                for subscription in listener.cancel_on
            )


def _row(
    topic: str, team: str, action: str, when: str | None, share: float, by: str | None
) -> dict[str, Any]:
    shown = when and when[2:-2].strip()
    return {"topic": topic, "team": team, "action": action, "when": shown, "share": share, "set_by": by}
