"""The buttons of the agents' page, and the commands that give the same orders."""

import json
import re

import pytest
from rig import until
from served import Served

from retinue.schemas.payloads.coordination import coordinator_id
from retinue.testing import HttpReply


def forms(page, team):
    """The fields that each of a team's buttons sends."""
    found = [dict(re.findall(r'name="(\w+)" value="([^"]*)"', form)) for form in page.split("<form")]
    return [form for form in found if form.get("team") == team]


async def states(listing, rig):
    return {row["tenant"]: row["state"] for row in await listing(team=rig.name)}


@pytest.mark.services
async def test_freezing_an_agent_that_has_had_an_error_stops_it_for_all_of_the_tokens_tenants(rig, model):
    model.script("a", HttpReply(400))
    await rig.run("flow: [{agent: a}]", tenant="x")
    served = await Served.start(rig)

    async def press_freeze(token):
        page = (await served.ask("GET", "/agents", token))[1]
        form = next(it for it in forms(page, rig.name) if (it.get("agent"), it["order"]) == ("a", "freeze"))
        assert (await served.ask("POST", "/agents", token, data=form))[0] == 303

    await press_freeze(await served.token("operator"))
    assert await states(rig.client.agents, rig) == {None: "frozen", "x": "ok"}
    assert (await (await rig.start(tenant="y")).result()).error.code == "agent_paused"
    await rig.client.release(rig.name, "a", by="ann")
    await press_freeze(await served.token("operator", "limited", ["x", "y"]))
    assert await states(rig.client.agents, rig) == {"x": "frozen", "y": "frozen"}


@pytest.mark.services
async def test_a_tool_is_frozen_by_a_command_and_released_by_its_button_and_no_coordinator_is_cancelled(rig):
    hold = await rig.held("flow: [{approval: Go?}, {tool: pay}]", tools="@tool\ndef pay(): did('pay')")
    served = await Served.start(rig)
    token = await served.token("operator")
    await until(lambda: rig.client.tools(team=rig.name))
    assert "is frozen" in (await rig.cli("tools", "freeze", rig.name, "pay", "--by", "ann")).stdout
    await rig.answer(hold, "approve")

    refused = await rig.cli("cancel", coordinator_id(rig.name))
    assert (refused.returncode != 0, "is not a task" in refused.stderr) == (True, True)
    assert (await served.ask("POST", f"/api/tasks/{coordinator_id(rig.name)}/cancel", token))[0] == 404

    listed = json.loads((await rig.cli("tools", "--team", rig.name, "--json")).stdout)
    assert [(row["tool"], row["state"]) for row in listed] == [("echo", "ok"), ("pay", "frozen")]
    await until(lambda: rig.rows("events", where="kind = 'waiting'"))
    page = (await served.ask("GET", "/agents", token))[1]
    [form] = [it for it in forms(page, rig.name) if it.get("tool") == "pay"]
    assert (form["order"], rig.effects) == ("release", [])
    assert (await served.ask("POST", "/agents", token, data=form | {"agent": "a"}))[0] == 422
    await served.ask("POST", "/agents", token, data=form)
    assert ((await rig.result()).status, rig.effects) == ("success", ["pay"])
