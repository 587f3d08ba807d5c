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
from retinue.console import alerts, pages, sessions
from retinue.console import api as tasks_api
from retinue.console.access import Authenticator, Viewer
from retinue.console.pages.holds import RecentAnswers
from retinue.console.protocols import chat_completions, conversations, mcp_route
from retinue.console.rendering import page, status_of
from retinue.schemas.errors import RetinueError
from retinue.schemas.limits import MIB, in_units

_BODY_BYTES = 4 * MIB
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


def api(client: Client) -> FastAPI:
    """The routes under /api, /v1 and /mcp, without the console's pages. An application can mount it in its own."""
    app = FastAPI(title="Retinue", version="1", openapi_url=None)
    app.state.authenticator, app.state.has_pages = Authenticator(client), False
    for router in (tasks_api.router, alerts.router, conversations.router):
        app.include_router(router, prefix="/api")
    # These two are described by their own standards.
    app.include_router(chat_completions.router, prefix="/v1", include_in_schema=False)
    app.include_router(mcp_route.router, include_in_schema=False)

    @app.get("/openapi.json", include_in_schema=False)
    @app.get("/api/openapi.json", include_in_schema=False)
    async def openapi(_caller: Viewer) -> dict[str, Any]:
        return app.openapi()

    for kind in (HTTPException, RequestValidationError, RetinueError, UnicodeError):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(_LimitsAndHeaders)
    return app


def console(client: Client) -> FastAPI:
    app = api(client)
    app.state.has_pages = True
    app.state.answers = RecentAnswers()
    for router in (sessions.router, *pages.ROUTERS):
        app.include_router(router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    return app


def _error_response(request: Request, error: Exception) -> Response:
    status = status_of(error)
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
    path = request.url.path.removeprefix(request.scope.get("root_path", ""))
    if path.startswith("/v1/"):
        status = 400 if status == 422 else status
        # OpenAI's SDKs would send a request again after a 409.
        headers = dict(headers or {}) | ({"X-Should-Retry": "false"} if status == 409 else {})
        return JSONResponse(chat_completions.error_body(status, reason), status, headers)
    if path.startswith(("/api/", "/openapi", "/mcp")) or not request.app.state.has_pages:
        return JSONResponse({"detail": reason}, status, headers)
    if status == 401 and request.method == "GET":
        rest = "" if "key" in request.query_params else f"?{request.url.query}".removesuffix("?")
        return RedirectResponse(f"/login?next={quote(quote(request.scope['path']) + rest, safe='')}", 303)
    if isinstance(error, RequestValidationError):
        reason = f"“{error.errors()[0]['loc'][-1]}” is missing, or has a value that this page does not take"
    response = page(request, "error.html", status=status, said=reason)
    response.headers.update(headers or {})
    return response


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
