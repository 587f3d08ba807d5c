"""Routes whose paths hold an id, which may have slashes of its own."""

from fastapi.routing import APIRoute
from starlette.routing import Match
from starlette.types import Scope


class IdRoute(APIRoute):
    """A slash that was sent as `%2F` belongs to the id, so the id `a/events` is not taken for the events of `a`.

    The server has decoded the path before any route sees it.
    """

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        slashes_after_id = self.path.partition(":path}")[2].count("/")
        last_parts = scope.get("raw_path", b"").split(b"/")[::-1][:slashes_after_id]
        if any(b"%2f" in part.lower() for part in last_parts):
            return Match.NONE, {}
        return super().matches(scope)
