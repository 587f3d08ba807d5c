"""What the replay needs from each system that it measures."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from benchmarks.replay.server import ModelServer
from benchmarks.replay.tools import Tool

Say = Callable[[str], Awaitable[Any]]
"""Sends a user's message, and returns the answer. It raises if there is none."""

Converse = Callable[[], AbstractAsyncContextManager[Say]]
"""Opens a new conversation."""


class System(Protocol):
    def agent(
        self, server: ModelServer, policy: str, tools: list[Tool]
    ) -> AbstractAsyncContextManager[Converse]: ...

    async def stored_bytes(self) -> dict[str, int]:
        """How much each of its stores holds now."""
