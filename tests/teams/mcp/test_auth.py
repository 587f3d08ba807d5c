"""A server behind OAuth, with an authorization server of its own."""

import socket
import subprocess
import sys
import time

import pytest
from rig import environment, write_team

from retinue import TeamError, load_team
from retinue.settings import Settings

pytestmark = pytest.mark.slow

SERVER = """
import base64, hashlib, sys, uuid, uvicorn
from pathlib import Path
from urllib.parse import urlencode
from mcp.server.mcpserver import MCPServer
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse

URL, HERE = f"http://127.0.0.1:{sys.argv[1]}", Path(__file__).parent
server, challenges, tokens = MCPServer("bank", log_level="CRITICAL"), set(), set()

@server.tool()
def pay() -> str:
    return "paid"

async def reply(request):
    path, bearer = request.url.path, request.headers.get("authorization", "")
    if path.startswith("/.well-known/oauth-protected-resource"):
        return JSONResponse({"resource": f"{URL}/mcp", "authorization_servers": [URL]})
    if path.startswith("/.well-known/"):
        paths = {f"{it}_endpoint": f"{URL}/{it}" for it in ("authorization", "token", "registration")}
        kinds = {"response_types_supported": ["code"], "code_challenge_methods_supported": ["S256"]}
        return JSONResponse({"issuer": URL} | kinds | paths)
    if path == "/registration":
        return JSONResponse(await request.json() | {"client_id": "registered"}, 201)
    if path == "/authorization":
        asked = request.query_params
        challenges.add(asked["code_challenge"])
        return RedirectResponse(f"{asked['redirect_uri']}?{urlencode({'code': 'c', 'state': asked['state']})}")
    if path == "/token":
        form = await request.form()
        proof = base64.urlsafe_b64encode(hashlib.sha256(form.get("code_verifier", "").encode()).digest())
        basic = "Basic " + base64.b64encode(b"team:hunter2").decode()
        is_known = {
            "client_credentials": bearer == basic and form.get("scope") == "pay",
            "authorization_code": proof.decode().rstrip("=") in challenges,
            "refresh_token": form.get("refresh_token") == "again",
        }[form["grant_type"]]
        if (HERE / "revoked").exists() or not is_known:
            return JSONResponse({"error": "invalid_grant"}, 400)
        tokens.add(token := uuid.uuid4().hex)
        return JSONResponse({"access_token": token, "token_type": "Bearer", "refresh_token": "again"})
    if (HERE / "expired").exists():
        (HERE / "expired").unlink()
        tokens.clear()
    if bearer.removeprefix("Bearer ") not in tokens:
        challenge = f'Bearer resource_metadata="{URL}/.well-known/oauth-protected-resource/mcp"'
        return JSONResponse({"error": "invalid_token"}, 401, {"WWW-Authenticate": challenge})

async def app(scope, receive, send, mcp=server.streamable_http_app()):
    await (scope["type"] == "http" and await reply(Request(scope, receive)) or mcp)(scope, receive, send)

uvicorn.run(app, port=int(sys.argv[1]), log_level="critical")
"""
BROWSER = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])"
CLIENT = "{{issuer: '{url}', client_id: team, client_secret: '${{BANK_SECRET}}', scopes: pay}}"


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bank")
    (folder / "server.py").write_text(SERVER)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, folder / "server.py", str(port)]) as process:
        while process.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
            time.sleep(0.05)
        yield folder, f"http://127.0.0.1:{port}"
        process.kill()


@pytest.fixture(autouse=True)
def own_home(bank, tmp_path, monkeypatch):
    monkeypatch.setenv("RETINUE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("BANK_SECRET", "hunter2")
    (bank[0] / "revoked").unlink(missing_ok=True)


def team(url, more=""):
    return f"mcp: {{bank: {{url: '{url}/mcp'{more}}}}}\nflow: [{{tool: bank.pay}}]"


async def pays_until_revoked(rig, folder, remedy):
    assert (await (await rig.start()).result()).data == "paid"
    (folder / "expired").touch()
    assert (await (await rig.start()).result()).data == "paid"
    (folder / "revoked").touch()
    (folder / "expired").touch()
    error = (await (await rig.start()).result()).error
    assert (error.code, "refuses access" in error.message, remedy in error.message) == (
        "tool_error",
        True,
        True,
    )
    assert await rig.column("tool_calls", "outcome") == ["ok", "ok", "error"]


async def test_client_credentials_get_a_token_and_renew_it(rig, bank):
    folder, url = bank
    await rig.serve(team(url, f", oauth: {CLIENT.format(url=url)}"))
    await pays_until_revoked(rig, folder, "correct its `oauth`")


async def test_a_person_signs_in_once_and_the_worker_renews_the_token(rig, bank):
    folder, url = bank
    body = team(url, ", oauth: true")
    with pytest.raises(TeamError, match="retinue login TEAM bank"):
        load_team(rig.write(body))
    (rig.folder / "browser.py").write_text(BROWSER)
    variables = environment(
        Settings.from_environment(), BROWSER=f"{sys.executable} {rig.folder}/browser.py %s"
    )
    command = [sys.executable, "-m", "retinue", "login", rig.folder, "bank"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)  # noqa: ASYNC221
    assert (done.returncode, done.stdout) == (0, "Signed in to `bank`.\n"), done.stderr
    await rig.serve(body)
    await pays_until_revoked(rig, folder, "retinue login")


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("", "`bank` refuses access (HTTP 401); give it `oauth`, or a token in `headers`"),
        (
            ", headers: {Authorization: 'Bearer ${BANK_SECRET}'}",
            "refuses access (HTTP 401); correct its `headers`",
        ),
        (", oauth: {client_id: team, client_secret: '${BANK_SECRET}'}", "`oauth` has no `issuer`"),
        (", oauth: {client_secret: hunter2}", "write it as a ${VARIABLE}"),
    ],
)
def test_check_says_why_access_is_refused(bank, tmp_path, more, said):
    with pytest.raises(TeamError) as refused:
        load_team(write_team(tmp_path, team(bank[1], more)))
    assert (said in str(refused.value), "hunter2" in str(refused.value)) == (True, False), refused.value
