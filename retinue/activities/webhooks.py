"""Formats a notice for each chat service, and recognises the service's refusals."""

import base64
import hashlib
import hmac
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import orjson

from retinue.schemas.errors import clip
from retinue.schemas.notice import Notice, Service
from retinue.schemas.payloads.calls import Fault
from retinue.schemas.payloads.coordination import Caps


@dataclass(frozen=True)
class Rules:
    path: str
    """The prefix of the service's webhook paths."""
    text_bytes: int
    rates: list[tuple[int, float]]
    waits: dict[int, float] = field(default_factory=dict)
    """The error codes that are temporary, each with the seconds to wait."""

    @property
    def caps(self) -> Caps:
        return Caps(rates=self.rates)


# DingTalk and Feishu limit the whole request to 20 KB, and JSON escapes can double a text's size.
RULES: dict[Service, Rules] = {
    "wecom": Rules("/cgi-bin/webhook/send", 2048, [(20, 60)], {45009: 60, -1: 0}),
    "dingtalk": Rules("/robot/send", 9000, [(20, 60)], {410100: 600, 130101: 600, -1: 0}),
    "feishu": Rules("/open-apis/bot/", 9000, [(100, 60), (5, 1)], {11232: 60}),
    "slack": Rules("/services/T", 3000, [(1, 1)]),
    "webhook": Rules("", 16_000, []),
}

_INERT = str.maketrans({"@": "＠", "<": "‹", ">": "›"})
_INVISIBLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_LINK_DOT = re.compile(r"(?<=www)\.|\.(?=[\w-]{2,63}(?::\d+)?(?:/|[?#]\w))", re.IGNORECASE)


@dataclass(frozen=True)
class Post:
    body: bytes
    query: dict[str, str] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)


def service_at(url: str) -> Service:
    return next(name for name, rules in RULES.items() if urlsplit(url).path.startswith(rules.path))


def inert(text: str) -> str:
    """Neutralise a text, so that no chat program finds a mention, markup or a link in it."""
    text = _INVISIBLE.sub(" ", text).translate(_INERT).replace("](", "] (")
    return _LINK_DOT.sub("[.]", text).replace("://", "[:]//")


def text_of(notice: Notice, limit_bytes: int) -> str:
    limit_bytes -= len(notice.link) + 2 if notice.link else 0
    title, footer = clip(inert(notice.title), 300), clip(inert(notice.footer), limit_bytes // 2)
    body = clip(inert(notice.body), limit_bytes - len(f"{title}\n\n\n\n{footer}".encode()))
    return "\n\n".join(filter(None, [title, body, notice.link, footer]))


def post_for(service: Service, notice: Notice, secret: str | None, now: float) -> Post:
    """Build the request. A notice is always plain text, the one kind of message in which nothing is markup."""
    text = text_of(notice, RULES[service].text_bytes)
    message: dict[str, Any] = {"msgtype": "text", "text": {"content": text}}
    if service == "dingtalk" and secret:
        stamp = str(int(now * 1000))
        return Post(
            orjson.dumps(message), {"timestamp": stamp, "sign": _signature(secret, f"{stamp}\n{secret}")}
        )
    if service == "feishu":
        message = {"msg_type": "text", "content": {"text": text}}
        if secret:
            message |= {"timestamp": str(int(now)), "sign": _signature(f"{int(now)}\n{secret}", "")}
    if service == "slack":
        block = {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}
        # Slack finds no link in plain text.
        link = {"type": "section", "text": {"type": "mrkdwn", "text": f"<{notice.link}|Open it in Retinue>"}}
        blocks = [block, link] if notice.link else [block]
        message = {"text": clip(inert(notice.title), 300).replace("&", "&amp;"), "blocks": blocks}
    if service == "webhook":
        body = orjson.dumps(
            notice.model_dump(mode="json", exclude={"title", "body", "footer"}) | {"text": text}
        )
        signature = secret and "sha256=" + hmac.new(secret.encode(), body, hashlib.sha256).hexdigest()
        return Post(body, headers={"X-Retinue-Signature": signature} if signature else {})
    return Post(orjson.dumps(message))


def refusal_in(service: Service, status: int, body: str, retry_after: str) -> Fault | None:
    """The fault in a reply, if any.

    WeCom, DingTalk and Feishu refuse a message with HTTP 200 and a code in the body.
    """
    code = _code_in(body) if service in ("wecom", "dingtalk", "feishu") else 0
    if 200 <= status < 300 and code == 0:
        return None
    waits = RULES[service].waits
    # Feishu has one code for a malformed message and for too many at once.
    is_busy = code in waits or (code == 9499 and "too many request" in body)
    is_temporary = is_busy or status in (408, 429) or status >= 500 or (status == 200 and code is None)
    return Fault(
        kind="transient" if is_temporary else "permanent",
        message=f"HTTP {status}: {' '.join(body.split())}",
        may_have_acted=False,
        retry_after=int(retry_after[:6]) if retry_after.isdecimal() else waits.get(code or 0),
    )


def _code_in(body: str) -> int | None:
    try:
        reply = orjson.loads(body)
    except orjson.JSONDecodeError:
        return None
    match reply:
        case {"errcode": int() as code} | {"code": int() as code}:
            return code
    return None


def _signature(key: str, message: str) -> str:
    return base64.b64encode(hmac.digest(key.encode(), message.encode(), "sha256")).decode()
