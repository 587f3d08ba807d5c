"""The console's named tokens, and the sessions that were signed out of. Only their hashes are stored."""

import hashlib
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from retinue.analytics.database import Database
from retinue.schemas.base import Frozen
from retinue.schemas.errors import RetinueError, suggest

Role = Literal["app", "viewer", "approver", "operator"]
"""From `viewer` on, each role may do all that the one before it may. An `app` has only the tasks that it starts."""

SESSION_SECONDS = 14 * 86400

# A session that was signed out of is a revoked row with no name. It is read until it is surely past its expiry.
_ROWS = f"""
SELECT * FROM access_tokens FINAL WHERE name != '' OR created_at > now() - {2 * SESSION_SECONDS}
ORDER BY revoked, created_at DESC, empty(tenants)
"""


class Token(Frozen):
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
    role: Role
    tenants: list[Annotated[str, Field(min_length=1, max_length=200)]]
    """The tenants that the token is for. If the list is empty, it is for all."""
    hash: str = ""
    created_at: str = ""


@dataclass(frozen=True)
class TokenList:
    """The tokens and the ended sessions, as they were at one moment."""

    valid: dict[str, Token]
    """By their hashes."""
    revoked: list[Token]
    """The newest first."""
    ended_sessions: set[str]

    def tenants_of(self, name: str) -> list[str]:
        """The tenants that a person is limited to, or an empty list if there is no limit.

        Without a valid token their last one counts, since revoking it must not give them more than they had.
        """
        tokens, name = [*self.valid.values(), *self.revoked], name.strip().casefold()
        return next((token.tenants for token in tokens if token.name.casefold() == name), [])


def hash_of(secret: str) -> str:
    """Hash a token's secret. The secret is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


async def read(database: Database) -> TokenList:
    rows = await database.rows(_ROWS)
    return TokenList(
        valid={row["hash"]: Token(**row) for row in rows if not row["revoked"]},
        revoked=[Token(**row) for row in rows if row["revoked"] and row["name"]],
        ended_sessions={row["hash"] for row in rows if not row["name"]},
    )


async def valid(database: Database) -> list[Token]:
    return sorted((await read(database)).valid.values(), key=lambda token: token.name)


async def was_any_made(database: Database) -> bool:
    return bool(await database.rows("SELECT 1 FROM access_tokens LIMIT 1"))


async def create(database: Database, token: Token) -> str:
    """Store a new token and return its secret, which cannot be retrieved later."""
    if token.name.casefold() in ["retinue", *(other.name.casefold() for other in await valid(database))]:
        raise RetinueError(f"the name `{token.name}` is taken; revoke its token first, or choose another")
    secret = f"rt_{secrets.token_urlsafe(32)}"
    await database.insert(
        "access_tokens", [token.model_dump() | {"hash": hash_of(secret), "created_at": datetime.now(UTC)}]
    )
    return secret


async def revoke(database: Database, name: str) -> None:
    tokens = await valid(database)
    if not (named := [token for token in tokens if token.name.casefold() == name.casefold()]):
        raise RetinueError(
            f"there is no token `{name}`; {suggest(name, [token.name for token in tokens], 'create one')}"
        )
    await database.insert("access_tokens", [token.model_dump() | {"revoked": True} for token in named])


async def end_session(database: Database, hashed: str) -> None:
    await database.insert(
        "access_tokens", [{"hash": hashed, "revoked": True, "created_at": datetime.now(UTC)}]
    )
