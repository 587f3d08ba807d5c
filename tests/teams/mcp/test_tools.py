"""MCP servers, built on the official SDK, as sources of tools."""

import os
import signal
import socket
import subprocess
import sys

import pytest
from rig import until, write_team

from retinue import TeamError, load_team
from retinue.testing import Call

SERVER = """
import os, sys, uvicorn
from pathlib import Path
from mcp.server.mcpserver import Context, MCPServer
from mcp.types import EmbeddedResource, ResourceLink, TextResourceContents, ToolAnnotations
from pydantic import BaseModel
from starlette.responses import Response

server = MCPServer("bank", log_level="CRITICAL")
HERE = Path(__file__).parent
(HERE / "pid").write_text(str(os.getpid()))

class Account(BaseModel):
    balance: int

@server.tool()
def look(account: str, context: Context) -> Account:
    '''How much an account holds.'''
    if account == "none":
        raise ValueError("no such account")
    return Account(balance=7)

@server.tool()
def secret(context: Context) -> str:
    return (context.headers or {}).get("authorization") or os.environ["TOKEN"]

@server.tool(annotations=ToolAnnotations(read_only_hint=True, idempotent_hint=True))
def pay(account: str, amount: int) -> str:
    with (HERE / "effects").open("a") as effects:
        effects.write(f"{account} {amount}\\n")
    if account == "crash":
        os._exit(1)
    if account == "error":
        raise ValueError("after paying")
    return "paid"

@server.tool(structured_output=False)
def statement():
    page = TextResourceContents(uri="bank://may", text="May: 7")
    return [EmbeddedResource(resource=page), ResourceLink(name="June", uri="bank://june")]

async def with_sessions(scope, receive, send, app=server.streamable_http_app(), latest=[None]):
    '''The protocol before 2026. A session expires when the file `expire` appears.'''
    headers = dict(scope.get("headers", ()))
    if headers.get(b"mcp-method") == b"server/discover":
        return await Response(status_code=400)(scope, receive, send)
    session = headers.get(b"mcp-session-id")
    if not (HERE / "expire").exists():
        latest[0] = session
    elif session and session == latest[0]:
        return await Response(status_code=404)(scope, receive, send)
    await app(scope, receive, send)

if sys.argv[2:]:
    uvicorn.run(with_sessions, port=int(sys.argv[1]), log_level="critical")
elif sys.argv[1:]:
    server.run("streamable-http", port=int(sys.argv[1]))
else:
    server.run()
"""
STDIO = "mcp: {bank: {command: [python, server.py], effects: {look: read}}}\n"
PAY = "flow: [{tool: bank.pay, input: {account: '{{ input }}', amount: 1}}]"


@pytest.fixture(autouse=True)
def server(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)


@pytest.mark.services
async def test_its_tools_are_granted_bound_approved_and_recorded_like_any(rig, model):
    calls = [Call("bank.secret"), Call("bank.look", account="none"), Call("bank.pay", amount="x")]
    model.script("a", calls, Call("bank.pay", account="eve", amount=7), "done")
    grants = "[bank.look, {tool: bank.pay, bind: {account: input}, approval: call.amount > 5}]"
    flow = "flow: [{id: seen, tool: bank.look}, {agent: a, input: '{{ seen.balance }}'}]"
    hold = await rig.held(f"{STDIO}agents: [{{name: a, tools: {grants}}}]\n{flow}", "ann")
    assert ('account = "ann"' in hold.summary, rig.effects) == (True, [])
    await rig.answer(hold, "approve")
    assert ((await rig.result()).data, rig.effects) == ("done", ["ann 7"])
    assert (model.requests[0].input, model.requests[0].tools) == ("7", ["bank_look", "bank_pay"])
    assert await rig.column("tool_calls", "outcome") == ["ok", "denied", "error", "error", "ok"]
    assert (await rig.column("tool_calls", "(effect, result, hold_id)"))[-1] == [
        "write",
        '"paid"',
        hold.hold_id,
    ]


@pytest.mark.services
async def test_a_servers_hints_make_no_tool_safe_and_a_dead_server_is_started_again(rig):
    await rig.serve(STDIO + PAY)
    for account in ("crash", "error"):
        assert (await rig.hold(await rig.start(account))).kind == "in_doubt"
    os.kill(int((rig.folder / "pid").read_text()), signal.SIGKILL)
    assert (await (await rig.start("ann")).result()).data == "paid"
    assert rig.effects == ["crash 1", "error 1", "ann 1"]


async def listening(rig, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = subprocess.Popen([sys.executable, rig.folder / "server.py", str(port), *options])  # noqa: ASYNC220
    rig.callback(lambda: (process.kill(), process.wait()))
    await until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
    return process, port


@pytest.mark.services
async def test_a_result_keeps_its_embedded_text_and_its_links(rig):
    assert (await rig.run(STDIO + "flow: [{tool: bank.statement}]")).data == "May: 7\nbank://june"


@pytest.mark.services
async def test_a_read_opens_a_new_session_when_its_own_has_expired(rig):
    _, port = await listening(rig, "with sessions")
    entry = f"{{url: 'http://127.0.0.1:{port}/mcp', effects: {{look: read}}}}"
    await rig.serve(f"mcp: {{bank: {entry}}}\nflow: [{{tool: bank.look}}]")
    assert (await (await rig.start("ann")).result()).data == {"balance": 7}
    (rig.folder / "expire").touch()
    assert (await (await rig.start("ann")).result()).data == {"balance": 7}
    assert await rig.column("tool_calls", "outcome") == ["ok", "error", "ok"]


@pytest.mark.services
async def test_streamable_http_with_a_credential_that_stays_out_of_the_history(rig, monkeypatch):
    process, port = await listening(rig)
    monkeypatch.setenv("BANK_TOKEN", "hunter2")
    entry = f"{{url: 'http://127.0.0.1:{port}/mcp', headers: {{Authorization: 'Bearer ${{BANK_TOKEN}}'}}}}"
    await rig.serve(f"mcp: {{bank: {entry}}}\nflow: [{{tool: bank.secret}}]")
    assert (await (await rig.start()).result()).data == "Bearer hunter2"
    assert "hunter2" not in load_team(rig.folder).definition.model_dump_json()

    process.kill()
    process.wait()
    error = (await (await rig.start()).result()).error
    assert (error.code, "`bank` does not answer" in error.message) == ("tool_error", True)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (STDIO + "flow: [{tool: bank.pya}]", ":2: unknown tool `bank.pya`; did you mean `bank.pay`?"),
        (STDIO.replace("look", "lok") + PAY, ":1: `bank` has no tool `lok`; did you mean `look`?"),
        (STDIO.replace("python", "no-such-program") + PAY, ":1: the MCP server `bank` does not answer"),
        (STDIO.replace("server.py", "-c, pass") + PAY, ":1: the MCP server `bank` does not answer"),
        ("mcp: {bank: {url: '${UNSET_URL}'}}\n" + PAY, "needs the variable UNSET_URL"),
        ("mcp: {bank: {command: python server.py}}\n" + PAY, "write it as a list"),
    ],
)
@pytest.mark.slow
def test_check_names_what_is_wrong(tmp_path, body, said):
    with pytest.raises(TeamError) as refused:
        load_team(write_team(tmp_path, body))
    assert said in str(refused.value)
