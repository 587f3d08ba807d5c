"""A server's elicitation is a `question` hold, in the protocol of 2026 and in the one before."""

import os
import signal

import pytest

from retinue.activities.tools.results import Results
from retinue.schemas.payloads.calls import Question
from retinue.teams.tools.decorator import AsksAPerson
from retinue.testing import Call

pytestmark = pytest.mark.slow

SERVER = """
import os
from pathlib import Path
from typing import Annotated
from uuid import uuid4
from mcp import types
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from pydantic import BaseModel

server = MCPServer("hotel", log_level="CRITICAL")
HERE = Path(__file__).parent
(HERE / "pid").write_text(str(os.getpid()))

class Nights(BaseModel):
    nights: int

class Room(BaseModel):
    floor: int
    view: str = "sea"

def did(what):
    with (HERE / "effects").open("a") as effects:
        effects.write(f"{what}\\n")
    return what

def how_long(guest: str): return Elicit(f"How long does {guest} stay?", Nights)
def which_room(): return Elicit("Which room?", Room)

@server.tool()
def book(guest: str, stay: Annotated[Nights, Resolve(how_long)], room: Annotated[Room, Resolve(which_room)]) -> str:
    return did(f"{guest} {stay.nights} {room.floor} {room.view}")

@server.tool()
def price(guest: str, stay: Annotated[Nights, Resolve(how_long)]) -> int:
    return stay.nights * 100

@server.tool()
def quote(context: Context) -> str | types.InputRequiredResult:
    if context.request_state:
        return did(f"{context.request_state} {context.input_responses['q'].action}")
    number = did(uuid4().hex)
    empty = {"type": "object", "properties": {}}
    form = types.ElicitRequestFormParams(message=f"Take {number}?", requested_schema=empty)
    return types.InputRequiredResult(input_requests={"q": types.ElicitRequest(params=form)}, request_state=number)

server.run()
"""
# It answers no `server/discover`, asks in mid-call, and repeats an error's text, as the SDK for TypeScript does.
OLD_SERVER = """
import json, os, sys

calls, count = {}, 0
def send(**message): print(json.dumps({"jsonrpc": "2.0"} | message), flush=True)

for line in sys.stdin:
    message = json.loads(line)
    id, method = message.get("id"), message.get("method")
    if method == "initialize":
        about = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        send(id=id, result=about | {"serverInfo": {"name": "hotel", "version": "1"}})
    elif method == "tools/list":
        guest = {"type": "object", "properties": {"guest": {"type": "string"}}}
        send(id=id, result={"tools": [{"name": "book", "inputSchema": guest}]})
    elif method == "tools/call" and message["params"]["arguments"]["guest"] == "stranger":
        visit = {"mode": "url", "url": "https://example.com/in", "message": "Sign in.", "elicitationId": "1"}
        if os.path.exists("visited"):
            send(id=id, result={"content": [{"type": "text", "text": f"welcome, after {count} call"}]})
        else:
            count += 1
            send(id=id, error={"code": -32042, "message": "Visit a URL", "data": {"elicitations": [visit]}})
    elif method == "tools/call":
        calls[f"q{id}"] = id, (guest := message["params"]["arguments"]["guest"])
        guest += str(count := count + 1) * (guest == "fickle")
        form = {"type": "object", "properties": {"nights": {"type": "integer"}}}
        send(id=f"q{id}", method="elicitation/create", params={"message": f"{guest}?", "requestedSchema": form})
    elif method is None:
        call, guest = calls.pop(id)
        if "error" in message and guest != "hasty":
            send(id=call, result={"isError": True, "content": [{"type": "text", "text": message["error"]["message"]}]})
        else:
            said = f"{guest} {message['result']['content']['nights'] if 'result' in message else 1}"
            print(said, file=open("effects", "a"), flush=True)
            send(id=call, result={"content": [{"type": "text", "text": said}]})
    elif id is not None:
        send(id=id, error={"code": -32601, "message": "no such method"})
"""
NEW = "mcp: {hotel: {command: [python, server.py], effects: {price: read}}}\n"
OLD = "mcp: {hotel: {command: [python, old.py]}}\n"


@pytest.fixture(autouse=True)
def servers(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    (tmp_path / "old.py").write_text(OLD_SERVER)


async def answer(rig, data):
    hold = await rig.hold()
    await rig.answer(hold, "resolve", data=data)
    return hold


async def test_each_question_is_asked_once_and_the_write_runs_once_also_if_the_server_restarts(restless):
    rig = restless
    await rig.serve(NEW + "flow: [{tool: hotel.book}]")
    await rig.start("ann")
    for _ in range(2):
        hold = await rig.hold()
        assert (hold.kind, "may be done again" in hold.summary, rig.effects) == ("question", True, [])
        os.kill(int((rig.folder / "pid").read_text()), signal.SIGKILL)
        await rig.answer(
            hold, "resolve", data=3 if "How long does ann stay?" in hold.summary else {"floor": 2}
        )
    assert ((await rig.result()).data, rig.effects) == ("ann 3 2 sea", ["ann 3 2 sea"])


@pytest.mark.parametrize(("given", "action"), [(True, "accept"), (False, "decline")])
async def test_a_server_goes_on_from_its_own_state(rig, given, action):
    await rig.held(NEW + "flow: [{tool: hotel.quote}]")
    hold = await answer(rig, given)
    await rig.result()
    number, taken = rig.effects
    assert (taken, number in hold.summary) == (f"{number} {action}", True)


async def test_a_rejection_ends_the_task_and_nothing_is_in_doubt(rig):
    await rig.answer(await rig.held(NEW + "flow: [{tool: hotel.book}]", "ann"), "reject")
    assert ((await rig.result()).status, rig.effects) == ("rejected", [])
    assert await rig.column("tool_calls", "outcome") == ["error"]


async def test_reads_side_by_side_ask_in_turn(restless, model):
    model.script("a", [Call("hotel.price", guest=it) for it in ("ann", "bo")], "done")
    await restless.held(NEW + "agents: [{name: a, tools: [hotel.price]}]\nflow: [{agent: a}]")
    asked = [(await answer(restless, nights)).summary.split("\n")[0] for nights in (1, 2)]
    await restless.result()
    assert [it.split()[-2] for it in asked] == ["ann", "bo"]
    assert [it["content"] for it in model.requests[1].body["messages"][-2:]] == ["100", "200"]


async def test_an_older_servers_questions_reach_the_right_calls(rig):
    await rig.serve(OLD + "flow: [{for_each: input, do: [{tool: hotel.book, input: '{{ item }}'}]}]")
    nights = {"ann": 1, "bo": 2, "cy": 3}
    for hold in await rig.holds(await rig.start(list(nights)), 3):
        [guest] = [
            it for it in nights if f"asks: {it}?" in hold.summary and f'guest = "{it}"' in hold.summary
        ]
        await rig.answer(hold, "resolve", data=nights[guest])
    assert (await rig.result()).data == sorted(rig.effects) == ["ann 1", "bo 2", "cy 3"]


async def test_a_server_that_goes_on_without_an_answer_is_not_called_again(rig):
    assert ((await rig.run(OLD + "flow: [{tool: hotel.book}]", "hasty")).data, rig.effects) == (
        "hasty 1",
        ["hasty 1"],
    )


async def test_a_url_is_shown_and_the_same_process_is_called_again(rig):
    hold = await rig.held(OLD + "flow: [{tool: hotel.book}]", "stranger")
    assert (hold.kind, "Open https://example.com/in first" in hold.summary) == ("question", True)
    rig.release("visited")
    await rig.answer(hold, "resolve", data=True)
    assert (await rig.result()).data == "welcome, after 1 call"


async def test_a_server_that_asks_anew_each_time_is_given_up(rig):
    await rig.held(OLD + "flow: [{tool: hotel.book}]", "fickle")
    assert [(await answer(rig, 1)).kind for _ in range(2)] == ["question"] * 2
    assert "asks another question each time" in (await rig.hold()).summary


def test_a_credential_in_a_question_is_struck_from_all_of_it():
    secret = "made-up-0123456789"
    asked = Question(key="k", text=secret, answer_schema={"title": secret}, resume=f'{{"text": "{secret}"}}')
    assert secret not in Results([secret]).of_error("t", AsksAPerson(asked)).model_dump_json()
