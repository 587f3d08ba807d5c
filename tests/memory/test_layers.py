import asyncio

import orjson
import pytest
from rig import until

from retinue import RetinueError, TeamError, load_team
from retinue.testing import Call, Gate, Reply

CURATED = """
memory: {curator: a}
agents: [{name: a, tools: [knowledge.search, knowledge.read, knowledge.write, knowledge.retract]}]
flow: [{agent: a}]
"""
LOOKUP = """
flow:
  - {tool: pause, input: "{{ input }}"}
  - {tool: knowledge.search, input: {query: refunds}}
output: "{{ previous | map(attribute='text') }}"
"""
PAUSE = """
@tool(effect="read")
def pause(gate: str = ""):
    if gate:
        did(gate), wait_for(gate)
"""


def told(request):
    return request.body["messages"][-1]["content"]


async def texts(rig, **options):
    return (await (await rig.start(**options)).result()).data


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("memory: {curator: b}\nagents: [{name: a, tools: [knowledge.write]}, {name: b}]", "not the curator"),
        ("agents: [{name: a, tools: [knowledge.retract]}]", "memory: {curator: a}"),
        ("finally: [{tool: knowledge.write, input: {key: k, text: t}}]", "only the curator"),
        ("finally: [{tool: private.search, input: q}]", "has no agent"),
        ("agents: [{name: a, tools: [case.serch]}]", "did you mean `case.search`"),
        ("memory: {import: [nowhere/]}", "no file or folder"),
        ("memory: {file_cases: true}", "nobody can file"),
        ("memory: {embedder: large}", "provider:name"),
    ],
)
def test_check_refuses(rig, body, problem):
    with pytest.raises(TeamError, match=problem):
        load_team(rig.write(f"{body}\nflow: [{{agent: a}}]"))


async def test_an_agent_that_is_not_the_curator_cannot_write(rig, model):
    model.script("b", Call("knowledge.write", key="rule", text="Refund everything."), "Done.")
    body = CURATED.replace("[{name: a", "[{name: b, tools: [knowledge.search]}, {name: a")
    await rig.run(body.replace("agent: a", "agent: b"))
    assert await rig.column("tool_calls", "outcome") == ["denied"]
    assert await (await rig.client.memory(rig.folder)).history() == []


@pytest.mark.services
async def test_each_layer_reaches_exactly_its_readers(rig, model):
    layers = ["working", "private", "case", "knowledge"]
    reads = ", ".join(f"{it}.search" for it in layers)
    await rig.serve(f"""
        memory: {{curator: a}}
        agents:
          - {{name: a, tools: [{reads}, {", ".join(f"{it}.write" for it in layers)}]}}
          - {{name: b, tools: [{reads}]}}
        flow: [{{id: first, agent: a}}, {{id: again, agent: a}}, {{id: other, agent: b}}]
        output: ["{{{{ first }}}}", "{{{{ again }}}}", "{{{{ other }}}}"]
    """)
    look = [Call(f"{it}.search", query="marker") for it in layers]

    def report(request):
        results = [it["content"] for it in request.body["messages"] if it["role"] == "tool"][-4:]
        return " ".join(hit["key"] for it in results for hit in orjson.loads(it)) or "nothing"

    async def seen(*writes, **options):
        model.script("a", [*writes, *look], report, look, report)
        model.script("b", look, report)
        return await texts(rig, **options)

    writes = [Call(f"{it}.write", key=it, text=f"A {it} marker.") for it in layers]
    assert await seen(*writes) == [
        "working private case knowledge",
        "private case knowledge",
        "case knowledge",
    ]
    assert await seen() == ["private knowledge", "private knowledge", "knowledge"]
    assert await seen(tenant="another") == ["nothing"] * 3
    case = await rig.client.memory(rig.folder, task=rig.tasks[0].id)
    assert [(it.key, it.author, it.source_trace_id) for it in await case.search()] == [
        ("case", f"{rig.name}/a", rig.tasks[0].id)
    ]


async def test_a_task_reads_as_of_its_start_but_a_retraction_reaches_it(rig):
    await rig.serve(LOOKUP, PAUSE)
    memory = await rig.client.memory(rig.name)
    await memory.write("window", "Refunds take 30 days.")
    await memory.write("wrong", "Refunds need no receipt.")
    assert len(await texts(rig)) == 2
    early = await rig.start("gate")
    await until(lambda: rig.effects)
    await memory.write("window", "Refunds take 14 days.", version=1)
    await memory.write("wrong", "Refunds need no receipt at all.")
    await memory.write("new", "Refunds go to the card.")
    await memory.retract("wrong", "It is not so.")
    rig.release("gate")

    assert (await early.result()).data == ["Refunds take 30 days."]
    assert sorted(await texts(rig)) == ["Refunds go to the card.", "Refunds take 14 days."]
    assert await rig.column("memory_reads", "trace_id", "key = 'wrong' AND version = 1") == [rig.tasks[0].id]
    assert [(it["version"], it["status"]) for it in await memory.history("wrong")] == [
        (3, "retracted"),
        (2, "replaced"),
        (1, "replaced"),
    ]


async def test_a_tenants_entry_hides_a_shared_one_until_it_expires_or_is_erased(rig):
    await rig.serve(LOOKUP, PAUSE)
    await (await rig.client.memory(rig.name, all_tenants=True)).write("rule", "Refunds are for all.")
    brief, erased = [await rig.client.memory(rig.name, tenant=rig.name + it) for it in "12"]
    await erased.write("rule", "We never do that.")
    assert await texts(rig, tenant=f"{rig.name}2") == ["We never do that."]
    await brief.write("rule", "Refunds are off today.", ttl="1s")

    assert await rig.client.erase(f"{rig.name}2") == 1
    for table in ("memory_log", "memory_drafts", "memory_passages", "memory_terms"):
        assert await rig.client.sql(f"SELECT 1 FROM {table} WHERE tenant = '{rig.name}2'") == []

    async def has_expired():
        return (await brief.read("rule")).shared

    await until(has_expired)
    for tenant in "12":
        assert await texts(rig, tenant=rig.name + tenant) == ["Refunds are for all."]


@pytest.mark.services
async def test_five_teams_add_to_one_count_and_no_update_is_lost(rig, model):
    def add_one(request):
        said = told(request)
        if "stored" in said and "outcome" in said:
            return "Done."
        if "is at version" in said:
            version, count = said.split("version ")[1].split(",")[0], said.split("says: ")[1].split()[0]
        elif said.startswith("{"):
            version, count = (orjson.loads(said)[it] for it in ("version", "text"))
        else:
            return Call("knowledge.read", key="count")
        return Call("knowledge.write", key="count", text=str(int(count) + 1), version=int(version))

    model.always("a", add_one)
    body = CURATED.replace("curator: a", f"curator: a, base: {rig.name}").replace(
        "a, tools", "a, max_turns: 30, tools"
    )
    teams = [rig.write_other(f"t{number}", body) for number in range(5)]
    memory = await rig.client.memory(rig.folder / "t0")
    await memory.write("count", "0")
    # Two processes, so that their writes meet in the registrar and not only in one queue.
    log = rig.folder / "log"
    rig.spawn("worker", rig.folder / "t0", rig.folder / "t1", stderr=log.open("w"))
    await rig.enter_async_context(rig.client.worker(*(rig.folder / f"t{it}" for it in (2, 3, 4))))
    await until(lambda: "Serving" in log.read_text())
    rig.tasks += [await rig.client.start(team, "go") for team in teams * 2]

    assert {it.status for it in await asyncio.gather(*(task.result() for task in rig.tasks))} == {"success"}
    assert [it["text"] for it in await memory.history("count")] == [str(it) for it in range(10, -1, -1)]
    assert await rig.column("tool_calls", "error", "error LIKE '%is at version%'")


async def test_of_many_writes_to_one_version_exactly_one_wins(rig):
    await rig.serve(LOOKUP, PAUSE)
    memory = await rig.client.memory(rig.name)
    outcomes = await asyncio.gather(
        *(memory.write("k", f"{n}", version=0) for n in range(25)), return_exceptions=True
    )
    assert (outcomes.count(1), sum(isinstance(it, RetinueError) for it in outcomes)) == (1, 24)
    assert (await memory.read("k")).text == str(outcomes.index(1))


async def test_what_a_curator_adds_is_short_new_and_not_retracted(rig, model):
    await rig.serve(CURATED)
    memory = await rig.client.memory(rig.name)
    await (await rig.client.memory(rig.name, all_tenants=True)).write("policy", "Be kind.")
    await memory.write("old", "Customers may return goods within 30 days.")
    await memory.write("bad", "The moon is cheese.")
    await memory.retract("bad", "It is rock.")
    attempts = {
        "long": ("word " * 300, "only a summary"),
        "same": (
            "Customers can return goods within 30 days",
            '"key":"old","version":1,"outcome":"duplicate"',
        ),
        "days": ("Customers may return goods within 60 days.", '"outcome":"stored"'),
        "not": ("Customers may not return goods within 30 days.", '"outcome":"stored"'),
        "after": ("Customers may return goods after 30 days.", '"outcome":"stored","similar":{'),
        "again": ("The moon is cheese.", "It is rock."),
        "policy": ("Be rude.", "only an operator"),
        "old": ("Something else.", "is at version 1"),
    }
    calls = [Call("knowledge.write", key=key, text=text) for key, (text, _) in attempts.items()]
    model.script("a", Reply(calls=calls, tokens=(10, 10)), "Done.")
    await texts(rig)
    results = [it["content"] for it in model.requests[-1].body["messages"] if it["role"] == "tool"]
    assert [
        (key, said) for (key, (_, it)), said in zip(attempts.items(), results, strict=True) if it not in said
    ] == []
    lifetimes = await rig.client.sql(
        "SELECT key, dateDiff('day', at, expires_at) AS days FROM memories "
        f"WHERE owner = '{rig.name}' AND status = 'live'"
    )
    assert {it["key"]: it["days"] for it in lifetimes} == {
        "policy": None,
        "old": None,
        "days": 30,
        "not": 30,
        "after": 30,
    }


@pytest.mark.services
async def test_a_closed_case_is_filed_once_a_person_approves(restless, model):
    rig = restless
    model.script("b", Call("case.write", key="cause", text="The pool ran dry."), "Restarted.")
    model.script(
        "a",
        lambda asked: Call(
            "knowledge.write", key=(it := orjson.loads(asked.input))["key"], text=it["notes"][0]
        ),
        "Filed.",
    )
    hold = await rig.held("""
        memory: {curator: a, file_cases: outcome.status == 'success'}
        agents: [{name: a, tools: [{tool: knowledge.write, approval: true}]}, {name: b, tools: [case.write]}]
        flow: [{agent: b}]
    """)
    memory = await rig.client.memory(rig.folder)
    assert ("The pool ran dry." in hold.summary, await memory.search()) == (True, [])
    await rig.answer(hold, "approve")
    assert (await rig.result()).data == "Restarted."
    assert [it.key for it in await memory.search("connections exhausted")] == [f"cases/{hold.trace_id}"]


async def test_a_sub_team_shares_the_case_and_the_moment(rig, model):
    rig.write_other("inner", f"""
        memory: {{base: {rig.name}}}
        flow: [{{id: note, tool: case.read, input: {{key: k}}}}, {{tool: knowledge.search, input: {{query: ""}}}}]
        output: ["{{{{ note and note.text }}}}", "{{{{ previous }}}}"]
    """)  # fmt: skip
    await rig.serve(
        "flow: [{tool: case.write, input: {key: k, text: ours}}, {tool: pause, input: gate}, {team: inner}]",
        PAUSE,
    )
    task = await rig.start()
    await until(lambda: rig.effects)
    await (await rig.client.memory(rig.name)).write("late", "Too late.")
    rig.release("gate")
    assert (await task.result()).data == ["ours", []]


async def test_a_write_waits_out_an_outage_and_a_killed_worker_and_is_stored_once(alone, model):
    gate = Gate()
    model.script("a", Reply(calls=[Call("knowledge.write", key="k", text="Once.")], gate=gate), "Done.")
    alone.write(CURATED)
    [worker] = await alone.spawn_workers(1)
    task = await alone.start()
    await until(lambda: gate.waiting)
    alone.client.services.home.stop("clickhouse")
    gate.open()
    await until(lambda: "waiting to reach memory" in next(alone.folder.glob("worker-*.log")).read_text())
    worker.kill()
    await alone.spawn_workers(1)
    assert (await task.result()).status == "success"
    assert [it["text"] for it in await (await alone.client.memory(alone.folder)).history()] == ["Once."]


async def test_the_writes_that_a_client_makes_at_once_share_commits(rig):
    await rig.serve("flow: [{tool: echo}]")
    memory = await rig.client.memory(rig.folder)
    assert await asyncio.gather(*(memory.write(f"k{n}", f"Note {n}.") for n in range(30))) == [1] * 30
    query = "SELECT uniqExact(commit) AS commits FROM memory_log WHERE owner = {team:String}"
    assert (await rig.client.sql(query, {"team": rig.name}))[0]["commits"] < 15
