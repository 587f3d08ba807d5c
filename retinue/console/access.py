"""Authenticates the console's callers, checks their roles and limits their rate."""

import hmac
import time
from dataclasses import dataclass
from typing import Annotated, Any, get_args

from cachetools import LRUCache
from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from retinue.analytics import tokens
from retinue.analytics.tokens import Role, Token
from retinue.client import Client
from retinue.links import Links
from retinue.schemas.errors import NotFound, Unavailable

COOKIE = "retinue_session"
SESSION_SECONDS = 14 * 86400

# Each is a number of requests a second, and the largest burst.
_KNOWN_RATE = 30, 300
_UNKNOWN_RATE = 2, 60
_REMEMBERED = 10_000


@dataclass(frozen=True)
class Caller:
    name: str
    role: Role
    tenants: list[str]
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

    def check_access(self, tenant: str, what: str) -> None:
        """Refuse access to another tenant's task or hold, as if it did not exist."""
        if not self.can_access(tenant):
            raise NotFound(f"there is no {what}")


class Authenticator:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.links = Links(client.services.settings)
        self._tokens: dict[str, Token] | None = None
        self._buckets = LRUCache[str, tuple[float, float]](_REMEMBERED)

    async def token(self, hashed: str) -> Token | None:
        """Look a token up.

        While ClickHouse is down the last list is used, so that holds and alerts still work.
        """
        try:
            self._tokens = {
                token.hash: token for token in await tokens.valid(await self.client.services.database())
            }
        except Unavailable:
            if self._tokens is None:
                raise
        return self._tokens.get(hashed)

    def session_for(self, token: Token) -> str:
        return self.links.signed(token.hash, int(time.time()) + SESSION_SECONDS, "session")

    async def caller(self, request: Request, bearer: str | None = None) -> Caller | None:
        cookie = request.cookies.get(COOKIE, "")
        hashed = tokens.hash_of(bearer) if bearer else cookie and self.links.signer(cookie, "session")
        if not hashed or (token := await self.token(hashed)) is None:
            return None
        return Caller(token.name, token.role, token.tenants, "" if bearer else self.links.mac("csrf", cookie))

    async def admit(self, request: Request, caller: Caller | None, role: Role) -> Caller:
        if caller is None:
            self.limit_rate(request)
            raise HTTPException(401, "give a valid token", {"WWW-Authenticate": "Bearer"})
        self.limit_rate(request, caller)
        if not caller.has(role):
            raise HTTPException(403, f"this needs the role {role}, and `{caller.name}` is a {caller.role}")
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


def authenticator_of(request: Request) -> Authenticator:
    authenticator: Authenticator = request.app.state.authenticator
    return authenticator


def client_of(request: Request) -> Client:
    return authenticator_of(request).client


Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def _require_role(role: Role) -> Any:
    async def admitted(request: Request, bearer: Bearer) -> Caller:
        authenticator = authenticator_of(request)
        request.state.caller = await authenticator.caller(request, bearer.credentials if bearer else None)
        return await authenticator.admit(request, request.state.caller, role)

    return Depends(admitted)


Viewer = Annotated[Caller, _require_role("viewer")]
Approver = Annotated[Caller, _require_role("approver")]
Operator = Annotated[Caller, _require_role("operator")]
ClientDependency = Annotated[Client, Depends(client_of)]
