"""Who may use the console and the API."""

from collections.abc import Sequence
from typing import Any

from retinue.analytics import tokens
from retinue.client.core import Core
from retinue.client.errors import validating


class Tokens(Core):
    async def create_token(self, name: str, role: tokens.Role, *, tenants: Sequence[str] = ()) -> str:
        """Create an access token for the console and the API, and return its secret.

        `role` is `app`, `viewer`, `approver` or `operator`. Without `tenants`, the token is valid for all tenants.
        """
        with validating():
            token = tokens.Token(name=name, role=role, tenants=list(tenants))
        return await tokens.create(await self.services.database(), token)

    async def revoke_token(self, name: str) -> None:
        """Revoke the token that has this name, and end its sessions."""
        await tokens.revoke(await self.services.database(), name)

    async def tokens(self) -> list[dict[str, Any]]:
        """List the valid access tokens, without their secrets."""
        return [
            token.model_dump(exclude={"hash"}) for token in await tokens.valid(await self.services.database())
        ]
