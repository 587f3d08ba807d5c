"""Makes one attempt to send a notice."""

import asyncio
import re
import time
from urllib.parse import urlsplit

import aiohttp
from temporalio import activity

from retinue.activities import webhooks
from retinue.activities.coordination.throttle import Busy, Throttle
from retinue.activities.heartbeats import heartbeating
from retinue.analytics import tokens
from retinue.analytics.database import Database
from retinue.links import Links
from retinue.schemas.base import Mistake
from retinue.schemas.errors import RetinueError, clip
from retinue.schemas.notice import Channel, Notice, Service, checked_url
from retinue.schemas.payloads.calls import Fault, Notify, Sent
from retinue.schemas.values.value import digest
from retinue.teams.variables import filled, variables

_TIMEOUT_SECONDS = 15
_LONGEST_LINK = 900
_OWNER = "`holds.notify`"


class Notices:
    def __init__(self, throttle: Throttle, links: Links, database: Database) -> None:
        self._database = database
        self._links = links
        self._throttle = throttle

    @activity.defn
    async def notify(self, request: Notify) -> Sent:
        async with heartbeating():
            try:
                is_allowed = await self._may_read(request.channel, request.notice.tenant)
            except RetinueError as error:
                fault = Fault(kind="transient", message=clip(str(error), 500), may_have_acted=False)
                return Sent(service="", busy=True, fault=fault)
            return await self._send(request) if is_allowed else Sent(service="", withheld=True)

    async def _may_read(self, channel: Channel, tenant: str) -> bool:
        """Whether a channel may hear of a tenant. One person's channel has the limit of that person's token."""
        tenants = channel.approver and (await tokens.read(self._database)).tenants_of(channel.approver)
        return not tenants or tenant in tenants

    async def _send(self, request: Notify) -> Sent:
        try:
            url, secret = address_of(request.channel)
            link = self._links.for_notice(request.notice, request.channel)
        except RetinueError as error:
            return Sent(service="", fault=Fault(kind="transient", message=str(error), may_have_acted=False))
        notice = request.notice.model_copy(update={"link": link if len(link) <= _LONGEST_LINK else ""})
        if (name := urlsplit(url).scheme) not in ("http", "https"):
            fault = await asyncio.to_thread(_send_with_apprise, url, notice)
        else:
            name = service = request.channel.service or webhooks.service_at(url)
            try:
                async with self._throttle.slot(f"notices {digest(url)[:16]}", webhooks.RULES[service].caps):
                    fault = await _post(service, url, secret, notice)
            except Busy:
                return Sent(service=name, busy=True)
        if fault is not None:
            fault = fault.model_copy(
                update={"message": clip(_redacted(_redacted(fault.message, url, secret), link, None), 500)}
            )
        return Sent(service=name, fault=fault)


def address_of(channel: Channel) -> tuple[str, str | None]:
    """A channel's URL and signing secret, filled in from the environment."""
    values = variables(channel.variables(), _OWNER)
    url = filled(channel.url, values)
    try:
        if urlsplit(checked_url(url)).scheme not in ("http", "https"):
            import apprise

            if not apprise.Apprise().add(url):
                raise Mistake("Apprise cannot use it", "see docs/holds.md for the forms that it takes")
    except ValueError as error:
        named = ", ".join(f"${name}" for name in values) or "the team file"
        reason = error if isinstance(error, Mistake) else "it is malformed"
        raise RetinueError(f"a URL of {_OWNER}, from {named}, is wrong: {reason}") from None
    return url, channel.secret_env and values[channel.secret_env]


async def _post(service: Service, url: str, secret: str | None, notice: Notice) -> Fault | None:
    post = webhooks.post_for(service, notice, secret, time.time())
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_SECONDS), trust_env=True) as session,
            session.post(
                url,
                params=post.query,
                data=post.body,
                headers={"Content-Type": "application/json; charset=utf-8"} | post.headers,
                allow_redirects=False,
            ) as reply,
        ):
            try:
                body = await reply.content.readexactly(4096)
            except asyncio.IncompleteReadError as whole:
                body = whole.partial
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        return Fault(kind="transient", message=f"no reply ({type(error).__name__})", may_have_acted=True)
    retry_after = reply.headers.get("Retry-After", "")
    return webhooks.refusal_in(service, reply.status, body.decode(errors="replace"), retry_after)


def _send_with_apprise(url: str, notice: Notice) -> Fault | None:
    import apprise

    result = apprise.Apprise(url).notify(
        webhooks.text_of(notice, webhooks.RULES["webhook"].text_bytes),
        title=clip(webhooks.inert(notice.title), 200),
        body_format=apprise.NotifyFormat.TEXT,
        timeout=2 * _TIMEOUT_SECONDS,
    )
    if result:
        return None
    said = "; ".join(entry.message for entry in result.logs()) or "it was not delivered"
    return Fault(kind="transient", message=said, may_have_acted=False)


def _redacted(message: str, url: str, secret: str | None) -> str:
    """Hide the parts of a webhook's URL in a message.

    The URL is a credential, and a server may quote any of it.
    """
    parts = urlsplit(url)
    for piece in [secret, parts.password, *re.findall(r"[\w-]{12,}", f"{parts.path} {parts.query}")]:
        message = message.replace(piece, "[hidden]") if piece else message
    return message
