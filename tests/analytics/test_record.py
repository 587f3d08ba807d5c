import socket
from dataclasses import replace

import aiohttp
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from rig import Rig, environment, until

from retinue import RetinueError, TeamError, load_team
from retinue.schemas.secrets import MASKED
from retinue.teams.expressions.explanation import Explainer
from retinue.testing import Call, HttpReply
from retinue.workflows.policy.masking import Masker

CARD = "4111 1111 1111 1234"


async def everything_stored(rig):
    """Each row of each table, as text."""
    tables = await rig.client.sql(
        "SELECT name FROM system.tables WHERE database = 'retinue' AND engine LIKE '%Tree'"
    )
    return str([await rig.client.sql(f"SELECT * FROM `{it['name']}`") for it in tables])


async def listening(rig, received):
    async def take(request):
        received.append(await request.read())
        return web.Response()

    app = web.Application()
    app.router.add_post("/{path:.*}", take)
    await (runner := web.AppRunner(app)).setup()
    rig.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return f"http://127.0.0.1:{runner.addresses[0][1]}"


@pytest.mark.parametrize(
    ("condition", "because"),
    [
        ("not (d.confidence > 0.8 and d.risk == 'low')", 'd.confidence 0.9 > 0.8, d.risk "low" == "low"'),
        ("d.risk == 'low' and d.confidence > 0.95", "d.confidence 0.9 <= 0.95"),
        ("d.none or d.items | length > 5", "d.none is none, d.items|length 2 <= 5"),
        ("0 < d.confidence < 0.5", "0 < d.confidence 0.9 >= 0.5"),
        ("d.missing is defined", "d.missing none is not defined"),
        ("d.pin == 7", f"d.pin {MASKED} == 7"),
    ],
)
def test_a_condition_is_explained_by_the_parts_that_decided_it(condition, because):
    names = {"d": {"confidence": 0.9, "risk": "low", "none": None, "items": [1, 2], "pin": 7}}
    assert Explainer(names, [], ["pin"], 1000).evaluate("{{ " + condition + " }}")["because"] == because


@pytest.mark.services
async def test_trace_says_why_an_approval_was_skipped(rig, model):
    model.script("a", {"confidence": 0.9})
    envelope = await rig.run("""
        agents: [{name: a, output_schema: {confidence: float}}]
        flow: [{agent: a}, {approval: Sure?, when: not a.confidence > 0.8}]
    """)
    assert "approval skipped: a.confidence 0.9 > 0.8" in (await rig.cli("trace", envelope.trace_id)).stdout
    assert await rig.rows("decisions", "held, read") == [{"held": False, "read": '{"a.confidence":0.9}'}]


async def test_each_prompt_can_be_shown_and_no_text_is_stored_twice(restless, model):
    rig = restless
    model.script("a", *(Call("echo", value=f"turn-{number}") for number in range(6)), "Enough.")
    body = "agents: [{name: a, instructions: Mind the gap., tools: [echo]}]\nflow: [{agent: a}]"
    calls = await rig.client.prompts((await rig.run(body, "Go on.")).trace_id)
    for call, request in zip(calls, model.requests, strict=True):
        shown = "\n".join(it["text"] for it in call["prompt"])
        sent = [line for it in request.body["messages"] for line in (it.get("content") or "").split("\n")]
        assert [line for line in sent if line not in shown] == []
    assert [calls[0]["reply"], calls[-1]["reply"]] == ['echo({"value":"turn-0"})', "Enough."]
    stored = "".join(await rig.column("events", "payload", "kind = 'model_call'"))
    assert (stored.count("Mind the gap."), stored.count("Go on.")) == (1, 0)


@pytest.mark.parametrize(
    "quoted",
    [
        "4111111111111234",
        "4111-1111-1111-1234",
        'o\'brien "jr"',
        'O\'Brien \\"Jr\\"',
        "pin 987.",
        "4111 1111 1…",
    ],
)
def test_a_secret_is_masked_however_it_is_quoted(quoted):
    secrets = Masker(fields=["card", "name", "pin"])
    secrets.learn_marked({"card": CARD, "holder": [{"name": 'O\'Brien "Jr"', "pin": 987}]})
    assert (secrets.text(f"<{quoted}>").count(MASKED), secrets.text("order 19876")) == (1, "order 19876")


@pytest.mark.parametrize("mark", ["input.crad", "nowhere.card", "a.card"])
def test_a_mark_that_would_mask_nothing_is_refused(rig, mark):
    with pytest.raises(TeamError):
        load_team(rig.write(f"input_schema: {{card: string}}\nsensitive: [{mark}]\nflow: [{{agent: a}}]"))


async def test_a_marked_secret_or_a_key_is_in_no_table_notice_or_log(alone, model, monkeypatch):
    rig, notices = alone, []
    monkeypatch.setenv("VAULT_TOKEN", "sk-live-0123456789abcdef")
    rig.write_other("inner", "flow: [{tool: echo, input: {value: '{{ input }}'}}]")
    rig.write(
        f"""
        on_failure: hold
        sensitive: [input.card, a.ssn]
        holds: {{notify: ["{await listening(rig, notices)}"]}}
        agents:
          - {{name: a, tools: [vault, crash, case.write, echo], output_schema: {{ssn: string, say: string}}}}
        flow:
          - {{tool: echo, when: input.card != '', input: {{value: 1}}}}
          - {{agent: a, input: '{{{{ input }}}}'}}
          - {{team: inner, input: "{{{{ a.say }}}}"}}
          - {{publish: paid, input: "Card {{{{ input.card }}}}"}}
          - {{tool: echo, input: {{value: "{{{{ input.card }}}} {{% for n in range(20000) %}}pad {{% endfor %}}"}}}}
          - approval: "Charge {{{{ input.card }}}} of {{{{ a.ssn }}}}?"
          - fail: "Declined: {{{{ input.card }}}}"
        """,
        """
        @tool(effect="read", sensitive=True)
        def vault(account: str) -> dict:
            return {"password": "hunter2-hunter2"}

        @tool(effect="read", retries=0)
        def crash(text: str):
            raise ValueError(f"{text} with {os.environ['VAULT_TOKEN']}")
        """,
    )
    digits = CARD.replace(" ", "")
    model.script(
        "a",
        HttpReply(500, f"cannot read {digits}"),
        [
            Call("vault", account="acct-778899"),
            Call("crash", text=digits),
            Call("case.write", key="k", text=CARD),
        ],
        "The number is 078-05-1120.",
        {"ssn": "078-05-1120", "say": f"Use hunter2-hunter2 for acct-778899, {digits} and 078051120."},
    )
    await rig.spawn_workers(1)
    hold = await rig.hold(await rig.start({"card": CARD, "note": f"my card is {CARD}"}))
    await until(lambda: notices)
    await rig.answer(hold, "approve", note=f"{CARD} is fine")
    assert (await rig.result()).error.message == f"Declined: {CARD}"
    assert all(it in model.requests[-1].text for it in (CARD, "hunter2"))
    await until(lambda: rig.rows("deliveries"))

    log = next(rig.folder.glob("worker-*.log")).read_text()
    seen = await everything_stored(rig) + hold.summary + str(notices) + log
    assert ("ValueError" in log, f"my card is {MASKED}" in seen) == (True, True)
    assert [
        it for it in (CARD, digits, "078-05", "078051120", "hunter2", "778899", "sk-live") if it in seen
    ] == []
    assert (
        "sk-live"
        not in str([it.events for it in await rig.histories(hold.trace_id)]) + model.requests[-1].text
    )


async def test_bodies_expire_the_audit_stays_and_only_a_recorded_expiry_verifies(alone, model):
    rig = alone
    model.always("a", "A private answer.")
    flow = "flow: [{agent: a}, {tool: big, input: {order: 7}}, {id: last, agent: a, input: short}]"
    old = await rig.run(
        flow, "A private question.", "@tool\ndef big(order: int):\n    return 'private ' * 20_000"
    )
    fork = await rig.client.fork(old.trace_id, "last")
    rig.tasks.append(fork)
    await fork.result()
    database = await rig.client.services.database()
    before = (
        await rig.rows("model_calls", "input_tokens, cost_usd"),
        await rig.rows("tool_calls", "tool, arguments"),
    )

    assert await rig.client.expire("1ms") > 0
    assert "private" not in (await everything_stored(rig)).replace("private_ttl", "")
    assert before == (
        await rig.rows("model_calls", "input_tokens, cost_usd"),
        await rig.rows("tool_calls", "tool, arguments"),
    )
    assert (await rig.client.verify()).findings == []
    assert (await rig.client.prompts(old.trace_id))[0]["reply"] == "[expired]"

    rig.verifies = False
    new = await rig.start("Later.")
    await new.result()
    await database.change(
        "ALTER TABLE retinue.event_log UPDATE payload = '', salt = '' WHERE payload != ''", {}
    )
    assert [(it.trace_id, it.problem) for it in (await rig.client.verify()).findings] == [(new.id, "changed")]


async def test_a_worker_expires_bodies_on_its_setting(alone):
    alone.write("flow: [{tool: echo}]")
    alone.spawn("worker", alone.folder, env=environment(alone.settings, RETINUE_RETENTION="1s"))
    await (await alone.start("Hello.")).result()

    async def is_bare():
        rows = await alone.rows("events", "kind, payload")
        return "task_ended" in [it["kind"] for it in rows] and not any(it["payload"] for it in rows)

    await until(is_bare)


async def test_with_a_payload_key_temporal_holds_no_plain_text(alone, model):
    """On shared services, its histories would stop any later test that reads them all without the key."""
    rig = alone
    model.always("a", "A hidden answer.")
    async with Rig(replace(rig.settings, payload_keys=("k" * 32,)), model, rig.folder) as keyed:
        hold = await keyed.held(
            "flow: [{agent: a}, {approval: 'Hidden?'}, {fail: hidden}]", "A hidden input."
        )
        await keyed.answer(hold, "approve")
        assert (await keyed.result()).error.message == "hidden"
        await keyed.audit()
        events = await keyed.history_events(hold.trace_id)
    assert b"idden" not in b"".join(it.SerializeToString() for it in events)
    assert "RETINUE_PAYLOAD_KEY" in (await rig.cli("verify", hold.trace_id)).stderr
    with pytest.raises(RetinueError, match="set RETINUE_PAYLOAD_KEY"):
        await rig.client.agents(team=keyed.name)


@pytest.mark.services
async def test_a_worker_sends_spans_and_shows_metrics(rig, model):
    model.script("a", Call("echo", value=1), "Done.")
    rig.write("agents: [{name: a, tools: [echo]}]\nflow: [{for_each: '[1]', do: [{agent: a}]}]")
    with socket.create_server(("127.0.0.1", 0)) as free:
        bodies, port = [], free.getsockname()[1]
    more = {"OTEL_EXPORTER_OTLP_ENDPOINT": await listening(rig, bodies), "OTEL_BSP_SCHEDULE_DELAY": "100"}
    more["OTEL_RESOURCE_ATTRIBUTES"] = "service.name=night-shift"
    rig.spawn("worker", rig.folder, "--metrics", f"127.0.0.1:{port}", env=environment(rig.settings, **more))
    envelope = await (await rig.start()).result()

    def all_spans():
        requests = map(ExportTraceServiceRequest.FromString, bodies)
        found = [
            span
            for it in requests
            for of in it.resource_spans
            for scope in of.scope_spans
            for span in scope.spans
        ]
        return {it.span_id: it for it in found} if len(found) >= 6 else None

    spans = await until(all_spans)
    assert {(it.name, it.parent_span_id and spans[it.parent_span_id].name) for it in spans.values()} == {
        (f"invoke_workflow {rig.name}", b""),
        ("for_each for_each", f"invoke_workflow {rig.name}"),
        ("invoke_agent a", "for_each for_each"),
        ("chat m", "invoke_agent a"),
        ("execute_tool echo", "invoke_agent a"),
    }
    assert {it.trace_id.hex() for it in spans.values()} == set(
        await rig.column("tasks", "replaceAll(task_id, '-', '')")
    )
    usage = [
        it.value.int_value
        for span in spans.values()
        for it in span.attributes
        if it.key in ("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens")
    ]
    assert sum(usage) == envelope.meta.tokens
    assert "gen_ai.usage.cache_read.input_tokens" in str(spans)
    [sender] = ExportTraceServiceRequest.FromString(bodies[0]).resource_spans
    assert {it.key: it.value.string_value for it in sender.resource.attributes}[
        "service.name"
    ] == "night-shift"
    async with aiohttp.ClientSession() as session, session.get(f"http://127.0.0.1:{port}/metrics") as page:
        lines = (await page.text()).splitlines()
    counted = [it for it in lines if it.startswith("retinue_tokens_total{")]
    assert any(it.startswith("retinue_model_call_latency_ms_bucket") and 'le="60000"' in it for it in lines)
    assert sum(int(it.split()[-1]) for it in counted) == envelope.meta.tokens
