"""Signing in and out."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from retinue.analytics.tokens import SESSION_SECONDS
from retinue.console.access import COOKIE, Viewer, authenticator_of
from retinue.console.rendering import page
from retinue.schemas.errors import RetinueError

_NOT_RECORDED = (
    "This browser is signed out, but that could not be recorded ({error}). "
    "A copy of its cookie may still work, until the token is revoked."
)

router = APIRouter()


@router.get("/login")
async def login_page(request: Request, token: str = "", next: str = "/") -> Response:
    return await login(request, token, next) if token else page(request, "login.html", next=next, problem="")


@router.post("/login")
async def login(
    request: Request, token: Annotated[str, Form()] = "", next: Annotated[str, Form()] = "/"
) -> Response:
    authenticator = authenticator_of(request)
    if request.method == "POST" and request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        raise HTTPException(403, "this form is from another site")
    if (found := await authenticator.token(token.strip())) is None:
        authenticator.limit_rate(request)
        return page(
            request, "login.html", status=401, next=next, problem="That token is not valid, or was revoked."
        )
    response = RedirectResponse(next if re.fullmatch(r"/(?![/\\])[!-~]*", next) else "/", 303)
    is_secure = request.url.scheme == "https" or (authenticator.links.settings.console_url or "").startswith(
        "https"
    )
    # Lax, so that someone who follows a link from a chat is still signed in.
    response.set_cookie(
        COOKIE,
        authenticator.session_for(found),
        SESSION_SECONDS,
        httponly=True,
        samesite="lax",
        secure=is_secure,
    )
    return response


@router.post("/logout")
async def logout(request: Request, caller: Viewer) -> Response:
    response: Response = RedirectResponse("/login", 303)
    try:
        if caller.session:
            await authenticator_of(request).end_session(caller.session)
    except RetinueError as error:
        response = page(
            request, "error.html", status=503, caller=None, said=_NOT_RECORDED.format(error=error)
        )
    response.delete_cookie(COOKIE)
    return response
