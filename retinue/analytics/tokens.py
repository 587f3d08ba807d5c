"""The console's named tokens. Only their hashes are stored."""

import hashlib
import secrets
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from retinue.analytics.database import Database
from retinue.schemas.base import Frozen
from retinue.schemas.errors import RetinueError, suggest

Role = Literal["viewer", "approver", "operator"]
"""Each role may do all that the one before it may."""


class Token(Frozen):
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
    role: Role
    tenants: list[Annotated[str, Field(min_length=1, max_length=200)]]
    """The tenants that the token is for. If the list is empty, it is for all."""
    hash: str = ""
    created_at: str = ""


def hash_of(secret: str) -> str:
    """Hash a token's secret. The secret is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


async def valid(database: Database) -> list[Token]:
    return [
        Token(**row)
        for row in await database.rows("SELECT * FROM access_tokens FINAL WHERE NOT revoked ORDER BY name")
    ]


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
