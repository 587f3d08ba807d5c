"""Notices to people, and the channels that they are sent to."""

from typing import Annotated, Literal

from pydantic import AfterValidator, SerializationInfo, field_serializer

from retinue.schemas.base import VARIABLE, Frozen, Mistake, Section, Shorthand, VariableName
from retinue.schemas.hold import Hold

NOTICE_TYPE = "Notice"

Service = Literal["wecom", "dingtalk", "feishu", "slack", "webhook"]

# Apprise's own plugins for these lose a refused message, or cannot sign one.
_LOSSY = ("wecombot://", "dingtalk://", "feishu://", "lark://")


def checked_url(url: str) -> str:
    # The URL is left out of the messages, because it is a credential.
    if url.lower().startswith(_LOSSY):
        raise Mistake("this kind of URL can lose a notice", "give the robot's own https:// webhook URL")
    if "://" not in url and not url.startswith("${"):
        raise Mistake(
            "this is not a URL", "give a webhook's URL, a mailto:// URL, or a ${VARIABLE} holding one"
        )
    return url


class Channel(Section):
    url: Annotated[str, AfterValidator(checked_url)]
    """A webhook's URL is a credential, so write a `${VARIABLE}`."""
    service: Service | None = None
    """By default, the URL shows it."""
    secret_env: VariableName | None = None
    """The name of the variable that holds the signing secret."""
    approver: str | None = None
    """The one person who reads this channel. Their links need no sign-in, and their token's tenants limit it."""

    @field_serializer("url")
    def _hidden_in_public(self, url: str, info: SerializationInfo) -> str:
        return "${HIDDEN}" if info.context and info.context.get("public") else url

    def variables(self) -> list[str]:
        return [*VARIABLE.findall(self.url), *filter(None, [self.secret_env])]


ChannelOrUrl = Annotated[
    Channel, Shorthand(lambda channel: {"url": channel} if isinstance(channel, str) else channel)
]


class Notice(Frozen):
    notice_id: str
    """The same for each attempt to send it, so that a receiver can drop a duplicate."""
    topic: Literal["hold", "deadline", "breaker", "loop_limit", "late_write", "standing"]
    trace_id: str
    team: str
    tenant: str
    title: str
    body: str
    footer: str = ""
    """What the reader should do. When a service limits a notice's size, the body is cut before the footer."""
    hold: Hold | None = None
    link: str = ""
    """A link to the console, which the worker adds as it sends the notice."""
