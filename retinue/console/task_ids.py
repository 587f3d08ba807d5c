"""The ids of tasks that a token starts. An id shows whose token that was, so no lookup is needed to tell."""

import re
import uuid
from typing import Any, Literal

from retinue.schemas.values.value import digest

Route = Literal["api", "chat", "openai", "mcp"]


def make(name: str, route: Route, team: str, *key: Any) -> str:
    """The same `key` gives the same id. With none, the id is new."""
    return f"{team}-{route}-{_mark_of(name)}{digest(team, key or uuid.uuid4().hex)[:24]}"


def is_of(name: str, id: str, route: Route | None = None) -> bool:
    """Whether the token with this name has started the task, by any route or by the one given."""
    return bool(re.search(rf"-{route or '[a-z]+'}-{_mark_of(name)}[0-9a-f]{{24}}\Z", id))


def _mark_of(name: str) -> str:
    return digest(name.casefold())[:16]
