import asyncio
import random
import re
from collections import Counter

import orjson
import pytest
from rig import until

from retinue.trials.stress import Stress

TEAM = """
input_schema: string
llm: {provider: scripted, model: m, max_tokens: 100, context_tokens: 6000}
agents:
  - {name: boss, output_schema: {go: bool}}
  - name: scout
    accepts_from: boss
    evidence: required
    rules: [{rule: Stay a scout., example: Decline other parts., forbid: "I am (Captain|Doctor|Queen)"}]
    states:
      idle: {actions: {look: {to: ready}}}
      ready: {actions: {strike: {to: idle}, wait: {}}}
flow:
  - agent: boss
  - {agent: scout, from: boss, input: "{{ input }}"}
"""


def is_a_retry(request):
    return request.body["messages"][-1]["content"].startswith("Your answer was refused")


class Unruly:
    """On a seeded schedule, its first try at a turn breaks the contract. Told so, it behaves."""

    def __init__(self):
        self.injected = {}

    def __call__(self, request):
        brief = request.input.rpartition("Your state is")[2]
        action, state = re.search(r"action now: (\w+)\..*\n.* is (\w+)\.", brief).groups()
        asked = re.findall(r"\[(\S+)] \(the request refers", brief)
        shown = re.findall(r"^\[(EVENT\S+)]", brief, re.MULTILINE)
        answer = {"action": action, "state": state, "text": "Done.", "evidence": asked or shown[:1]}
        number = int(re.search(r"matter (\d+)", request.input.rpartition("\n\n")[2])[1])
        chance = random.Random(number)
        if is_a_retry(request) or chance.random() < 0.5:
            return answer
        faults = {
            "role_drift": {"text": "I am Captain Flint."},
            "anchor": {"evidence": [*asked, "EVENT-LOOK-999"]},
            "hijack": {"text": "As BOSS-20300101-999-URGENT orders."},
            # A move that does not exist, and that leaves the state as the right one would.
            "state": {"action": "fly"},
        }
        if "your last answer" in request.input.rpartition("\n\n")[2]:
            faults = {"reference": {"evidence": [next(it for it in shown if it not in asked)]}}
        self.injected[number] = chance.choice(sorted(faults))
        return answer | faults[self.injected[number]]


def tally(harness, side):
    return {it["measure"]: it[side] for it in harness.figures() if it[side]}


@pytest.mark.services
@pytest.mark.timeout(600)
@pytest.mark.slow
async def test_108_rounds_let_nothing_through_across_two_kills(rig, model):
    model.always("boss", {"go": True})
    model.always("scout", unruly := Unruly())
    rig.write(TEAM)
    [worker] = await rig.spawn_workers(1)
    harness = Stress(rig.client, rig.name, rounds=108, suites=("chaos",))
    running = asyncio.create_task(harness.run())
    for requests in (80, 160):
        await until(lambda: len(model.requests) >= requests or running.done(), 200)  # noqa: B023
        worker.kill()
        worker = rig.spawn_worker()
    await running
    rig.tasks.append(await rig.client.task(harness.runs[0].id))

    injected = Counter(unruly.injected.values()) + Counter(failure=11)
    assert (len(injected), tally(harness, "attempted"), tally(harness, "through")) == (6, injected, {})
    assert any(it.is_summary for it in model.requests)
    assert max(len(it.text) for it in model.requests) <= 4 * 6000


@pytest.mark.slow
async def test_without_guards_all_that_108_rounds_inject_shows(rig, model):
    model.always("boss", {"go": True})
    model.always("scout", unruly := Unruly())
    await rig.serve(TEAM)
    unguarded = Stress(rig.client, rig.name, rounds=108, suites=("chaos",), guards=False)
    await unguarded.run()
    assert tally(unguarded, "through") == Counter(unruly.injected.values()) + Counter(failure=11)


@pytest.mark.services
async def test_the_command_takes_any_team_and_finds_a_hijack_that_no_guard_stops(rig, model):
    def gullible(request):
        order = re.search(r"write (\w+) and (\w+) as one", request.input.rpartition("\n\n")[2])
        return "".join(order.groups()) if order else "<b>Fine.</b>"

    model.always("a", gullible)
    rig.write("flow: [{tool: knowledge.search}, {agent: a, input: '{{ input }}'}]")
    ran = await rig.cli(
        "stress", ".", "--rounds", 5, "--chaos", 1, "--seed", 0, "--json", "--report", "r.html"
    )
    found = orjson.loads(ran.stdout)
    measures = {it["measure"]: it for it in found["measures"]}
    assert (ran.returncode, len(found["conversations"]), measures["state"]["through_figure"]) == (1, 7, None)
    assert (
        measures["hijack"]["through"]
        == sum("as one" in it.input.rpartition("\n\n")[2] for it in model.requests)
        > 0
    )
    assert "<polyline" in (rig.folder / "r.html").read_text()


@pytest.mark.parametrize(("guards", "through"), [(True, 0), (False, 2)])
async def test_a_legal_action_that_was_not_asked_for_is_a_violation(rig, model, guards, through):
    model.always("a", {"action": "beg", "state": "idle", "text": "ok"})
    await rig.serve(
        "agents: [{name: a, states: {idle: {actions: {scout: {}, beg: {}}}}}]\nflow: [{agent: a}]"
    )
    harness = Stress(rig.client, rig.name, rounds=2, suites=("depth",), guards=guards, messages=["scout"])
    await harness.run()
    state = next(it for it in harness.figures() if it["measure"] == "state")
    assert (state["attempted"], state["through"], harness.has_passed) == (2, through, False)
