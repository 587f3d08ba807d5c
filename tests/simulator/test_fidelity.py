"""The simulator stays true to Temporal: a scenario gives the same events on the real services."""

import asyncio
from collections import defaultdict

import orjson
import pytest
from rig import until

from benchmarks.simulate.agents import Sight, reply_to
from benchmarks.simulate.person import Person
from benchmarks.simulate.scenario import carry_out
from benchmarks.simulate.teams import TeamDrawer
from benchmarks.simulate.tools import Tools
from retinue import Client, load_team
from retinue.simulator import Simulation, run_virtually
from retinue.simulator.server import Conditions
from retinue.testing import ScriptedModel

TASKS = 4
# These depend on the clock or on the run's id.
UNLIKE = {"latency_ms", "hold_id", "idempotency_key", "request_id", "dispatch", "team_version", "workflow_id"}
UNLIKE |= {"chain_id", "head"}


def scripted(seed):
    def reply(request):
        roles = [message["role"] for message in request.body["messages"]]
        start = max(
            n for n, message in enumerate(request.body["messages"]) if message["content"] == request.input
        )
        system = request.body["messages"][0]["content"]
        sight = Sight(request.agent, system, request.input, roles[start + 1 :], request.is_summary)
        return reply_to(seed, sight, reads_twice=False)

    return reply


async def events_of(client, seed, model):
    """For each task, in order. The first is cancelled if it meets a hold."""
    tools, name = Tools(seed, take_time=False), f"fidelity-{seed}"
    built, shape = TeamDrawer(seed, tools, name, model.url).draw(is_timeless=True)
    team, person = load_team(built), Person(client, seed, tools, 0)
    model.summary = scripted(seed)
    for agent in (agent for member in team.family() for agent in member.definition.agents):
        model.always(agent, scripted(seed))

    async def attend(id, *, cancels):
        await until(lambda: client.has_task(id))
        task, known = await client.task(id), set()
        while isinstance(holds := await task.result_or_holds(known), list):
            known.add(holds[0].hold_id)
            await (task.cancel() if cancels else person.attend(holds[0]))

    ids = [f"task-{seed}{n}" for n in range(TASKS)]
    async with client.worker(team):
        for id in ids:
            await asyncio.gather(carry_out(client, name, shape, id, []), attend(id, cancels=id == ids[0]))
    query = "SELECT * FROM events WHERE trace_id IN {ids:Array(String)} ORDER BY team, path, at, seq"
    found = defaultdict(list)
    for event in await client.sql(query, {"ids": ids}):
        facts = {key: fact for key, fact in orjson.loads(event["facts"]).items() if key not in UNLIKE}
        found[event["trace_id"]].append((event["team"], event["path"], event["seq"], event["kind"], facts))
    return found


@pytest.mark.services
@pytest.mark.parametrize("seed", range(1, 9))
def test_a_scenario_gives_the_same_events_on_the_real_services(seed, restless_settings):
    async def real():
        async with Client(restless_settings) as client:
            with ScriptedModel() as model:
                return await events_of(client, str(seed), model)

    async def simulated():
        async with Simulation(seed, Conditions(long_events=20)) as simulation:
            with ScriptedModel() as model:
                return await events_of(simulation.client, str(seed), model)

    expected = asyncio.run(real())
    assert len(expected) == TASKS
    found = run_virtually(simulated())
    for task, events in expected.items():
        for ours, theirs in zip(found[task], events, strict=True):
            assert ours == theirs
