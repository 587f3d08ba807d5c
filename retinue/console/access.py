"""Authenticates the console's callers, checks their roles and limits their rate."""

import hmac
import secrets
import time
from dataclasses import dataclass
from typing import Annotated, Any, get_args

from cachetools import LRUCache
from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPBearer

from retinue.analytics import tokens
from retinue.analytics.tokens import SESSION_SECONDS, Role, Token, TokenList
from retinue.client import Client
from retinue.console import task_ids
from retinue.links import Links
from retinue.schemas.errors import NotFound, Unavailable

COOKIE = "retinue_session"

# Each is a number of requests a second, and the largest burst.
_KNOWN_RATE = 30, 300
_UNKNOWN_RATE = 2, 60
_REMEMBERED = 10_000
_BEARER = HTTPBearer(auto_error=False)


@dataclass(frozen=True)
class Caller:
    name: str
    role: Role
    tenants: list[str]
    session: str = ""
    """The hash of the caller's session, if they came with a cookie."""
    csrf: str = ""
    link_key: str = ""
    """Set if the caller has only a signed link to one hold."""

    def has(self, role: Role) -> bool:
        return get_args(Role).index(self.role) >= get_args(Role).index(role)

    def can_access(self, tenant: str) -> bool:
        return not self.tenants or tenant in self.tenants

    def tenant_for(self, tenant: str | None) -> str:
        """The tenant to act for: the one given, which the token has to cover, or else a default."""
        if tenant is None:
            tenant = self.tenants[0] if len(self.tenants) == 1 else "default"
        if not self.can_access(tenant):
            raise HTTPException(403, "this token is not for that tenant")
        return tenant

    def check_owner(self, id: str) -> None:
        """To an application's token, the tasks that others have started do not exist."""
        if self.role == "app" and not task_ids.is_of(self.name, id):
            raise NotFound(f"there is no task `{id}`")

    def check_access(self, tenant: str, what: str) -> None:
        """Refuse access to another tenant's task or hold, as if it did not exist."""
        if not self.can_access(tenant):
            raise NotFound(f"there is no {what}")


class Authenticator:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.links = Links(client.services.settings)
        self._tokens: TokenList | None = None
        self._ended_here = LRUCache[str, bool](_REMEMBERED)
        self._buckets = LRUCache[str, tuple[float, float]](_REMEMBERED)

    async def token(self, secret: str) -> Token | None:
        return (await self._token_list()).valid.get(tokens.hash_of(secret))

    def session_for(self, token: Token) -> str:
        """A new session's cookie. The random part lets it end apart from the token's other sessions."""
        until = int(time.time()) + SESSION_SECONDS
        return self.links.signed(f"{token.hash} {secrets.token_hex(16)}", until, "session")

    async def end_session(self, session: str) -> None:
        # ClickHouse may be down now, or before the list is next read.
        self._ended_here[session] = True
        await tokens.end_session(await self.client.services.database(), session)

    async def caller(self, request: Request) -> Caller | None:
        """The holder of the request's bearer token, or else of its cookie. Any other scheme is a proxy's own."""
        if (bearer := await _BEARER(request)) is None:
            return await self._session_holder(request.cookies.get(COOKIE, ""))
        token = await self.token(bearer.credentials)
        return Caller(token.name, token.role, token.tenants) if token else None

    async def link_holder(self, key: str, hold_id: str) -> Caller | None:
        """The approver that a link was signed for. The limit to tenants is the one that they have now."""
        if not key or (name := self.links.signer(key, "hold", hold_id)) is None:
            return None
        return Caller(name, "approver", (await self._token_list()).tenants_of(name), link_key=key)

    async def admit(
        self, request: Request, caller: Caller | None, role: Role, *, or_app: bool = False
    ) -> Caller:
        if caller is None:
            self.limit_rate(request)
            raise HTTPException(401, "give a valid token", {"WWW-Authenticate": "Bearer"})
        self.limit_rate(request, caller)
        if not (caller.has(role) or (or_app and caller.role == "app")):
            needed = f"{role} or app" if or_app else role
            raise HTTPException(
                403, f"this needs the role {needed}, and `{caller.name}` has the role {caller.role}"
            )
        # A browser sends its cookie with a form from any site.
        if caller.csrf and request.method not in ("GET", "HEAD"):
            given = request.headers.get("X-CSRF-Token") or str((await request.form()).get("csrf", ""))
            if not hmac.compare_digest(given.encode(errors="replace"), caller.csrf.encode()):
                raise HTTPException(403, "this form is from another site or session; load the page again")
        return caller

    def limit_rate(self, request: Request, caller: Caller | None = None) -> None:
        who = f"as {caller.name}" if caller else f"from {request.client and request.client.host}"
        (per_second, burst), now = _KNOWN_RATE if caller else _UNKNOWN_RATE, time.monotonic()
        left, then = self._buckets.get(who, (burst, now))
        left = min(left + (now - then) * per_second, burst)
        self._buckets[who] = (left - 1 if left >= 1 else left, now)
        if left < 1:
            # Alertmanager would drop an alert that got a 429.
            status = 503 if caller and request.url.path.endswith("/alerts") else 429
            raise HTTPException(
                status, f"too many requests; the limit is {per_second} a second", {"Retry-After": "1"}
            )

    async def _session_holder(self, cookie: str) -> Caller | None:
        if not cookie or (signed := self.links.signer(cookie, "session")) is None:
            return None
        known, session = await self._token_list(), tokens.hash_of(signed)
        token = known.valid.get(signed.partition(" ")[0])
        if token is None or session in known.ended_sessions or session in self._ended_here:
            return None
        return Caller(token.name, token.role, token.tenants, session, self.links.mac("csrf", cookie))

    async def _token_list(self) -> TokenList:
        """While ClickHouse is down the last list is used, so that holds and alerts still work."""
        try:
            self._tokens = await tokens.read(await self.client.services.database())
        except Unavailable:
            if self._tokens is None:
                raise
        return self._tokens


def authenticator_of(request: Request) -> Authenticator:
    authenticator: Authenticator = request.app.state.authenticator
    return authenticator


def client_of(request: Request) -> Client:
    return authenticator_of(request).client


def _require_role(role: Role, *, or_app: bool = False) -> Any:
    # Depending on the scheme is what lists it in the OpenAPI document.
    async def admitted(request: Request, _bearer: Annotated[object, Depends(_BEARER)]) -> Caller:
        authenticator = authenticator_of(request)
        request.state.caller = await authenticator.caller(request)
        return await authenticator.admit(request, request.state.caller, role, or_app=or_app)

    return Depends(admitted)


Viewer = Annotated[Caller, _require_role("viewer")]
Approver = Annotated[Caller, _require_role("approver")]
Operator = Annotated[Caller, _require_role("operator")]
Reader = Annotated[Caller, _require_role("viewer", or_app=True)]
Rater = Annotated[Caller, _require_role("approver", or_app=True)]
Starter = Annotated[Caller, _require_role("operator", or_app=True)]
ClientDependency = Annotated[Client, Depends(client_of)]
