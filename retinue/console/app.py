"""Assembles the console: its routes, its limits, its headers and its error responses."""

import logging
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from retinue.client import Client
from retinue.console import alerts, api, pages, sessions
from retinue.console.access import Authenticator, Viewer
from retinue.console.rendering import page
from retinue.schemas.errors import Conflict, NotFound, RetinueError, Unavailable
from retinue.schemas.limits import MIB, in_units

_BODY_BYTES = 4 * MIB
_STATUSES: dict[type[Exception], int] = {NotFound: 404, Conflict: 409, Unavailable: 503}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # A link's key is in its URL.
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}

log = logging.getLogger("retinue")


def console(client: Client) -> FastAPI:
    app = FastAPI(title="Retinue", version="1", openapi_url=None)
    app.state.authenticator = Authenticator(client)
    for router in (api.router, alerts.router):
        app.include_router(router, prefix="/api")
    for router in (sessions.router, pages.router):
        app.include_router(router, include_in_schema=False)

    @app.get("/openapi.json", include_in_schema=False)
    @app.get("/api/openapi.json", include_in_schema=False)
    async def openapi(_caller: Viewer) -> dict[str, Any]:
        return app.openapi()

    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    for kind in (HTTPException, RequestValidationError, RetinueError, UnicodeError):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(_LimitsAndHeaders)
    return app


def _error_response(request: Request, error: Exception) -> Response:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 422)
    reason, headers = (
        "some text is not valid Unicode" if isinstance(error, UnicodeError) else str(error),
        None,
    )
    if isinstance(error, HTTPException):
        status, reason, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, RequestValidationError):
        reason = "; ".join(
            f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:5]
        )
    reason = reason.encode(errors="replace").decode()
    if request.url.path.startswith(("/api/", "/openapi")):
        return JSONResponse({"detail": reason}, status, headers)
    if status == 401 and request.method == "GET":
        rest = "" if "key" in request.query_params else f"?{request.url.query}".removesuffix("?")
        return RedirectResponse(f"/login?next={quote(quote(request.scope['path']) + rest, safe='')}", 303)
    return page(request, "error.html", status=status, said=reason[:1].upper() + reason[1:])


class _LimitsAndHeaders:
    """Bounds a request's body before anything parses it, and gives every reply the same headers."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def bounded() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > _BODY_BYTES:
                raise HTTPException(413, f"the body is over {in_units(_BODY_BYTES)}, which is the limit")
            return message

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await self._app(scope, bounded, with_headers)
