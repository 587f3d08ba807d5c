"""Each page's blocks run against the real services. Only the model is scripted."""

import csv
import json
import re
import shutil
import socket
import subprocess
import sys
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Queue
from threading import Thread

import pytest
from manual.reader import PAGES, blocks_of

from retinue.testing import Call, HttpReply

NOT_RUN = {
    ("README.md", "make demo"): "it installs the checkout and runs these tests",
    ("architecture.md", "team file -> definition"): "it is a diagram",
    ("console.md", "webhook_configs"): "it configures Alertmanager, which tests/console/test_alerts.py runs",
    ("console.md", "proxy_pass"): "it configures nginx, which tests/console/test_behind_a_proxy.py runs",
    ("processes.md", "undo: release"): "it is an extract of the example that the page's commands run",
    ("deployment.md", "docker compose up"): "it needs Docker",
    (
        "models.md",
        "beijing:",
    ): "it names hosted services; tests/activities/models has stand-ins for such entries",
    ("tools.md", "oauth:"): "it needs an authorization server, which tests/teams/mcp/test_auth.py has",
}
FOLLOWED = set()
PASS = {"passed": True, "reason": "Fine."}


def follows(page):
    """The test has to use each block of the page, apart from those in NOT_RUN."""
    FOLLOWED.add(page)
    return pytest.mark.parametrize("page", [page], indirect=True)


def unexcused(page, blocks):
    excused = [words for name, words in NOT_RUN if name == page]
    return [f"{page}:{block.line}" for block in blocks if not any(words in block.text for words in excused)]


@pytest.fixture
def page(request, open_page):
    with open_page(request.param) as reader:
        reader.save_files()
        yield reader
    if shutil.which("jq") and shutil.which("curl"):
        assert unexcused(reader.page, reader.left) == [], "run these blocks, or list them in NOT_RUN"


@pytest.fixture
def webhook():
    """Its `bodies` are a queue for each path."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies[self.path].put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.bodies = {"/group": Queue(), "/ann": Queue()}
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def first_article(request):
    return {"article": request.input.partition(":")[0]}


def new_myteam(page, model):
    model.always("picker", first_article)
    page.shell("retinue new myteam")


def finished_ticket(page, model, id):
    new_myteam(page, model)
    page.swaps["ticket-17"] = id
    page.shell("retinue run myteam 'Can I pay by bank transfer?' --id ticket-17")


def outcome_of(page, id):
    async def outcome(client):
        return await (await client.task(id)).result_or_holds()

    return page.ask(outcome)


def test_every_block_is_run_or_has_a_reason_not_to_be():
    assert [it for name in PAGES.keys() - FOLLOWED for it in unexcused(name, blocks_of(name))] == []
    for name, words in NOT_RUN:
        assert sum(words in block.text for block in blocks_of(name)) == 1, (name, words)


@follows("README.md")
def test_the_readme(page, model, run_team):
    model.script("judge", {"refund": True, "reason": "It broke."})
    model.script("cashier", Call("refund", order="another"), "Refunded.")
    holds = []
    ticket = {"order": "A-1", "complaint": "It broke."}
    assert run_team(".", ticket, on_hold=lambda hold: holds.append(hold) or "approve").data == "Refunded."
    assert [hold.arguments for hold in holds] == [{"order": "A-1"}]
    model.script("support", Call("refund", order="A-2"), "Done.")
    assert run_team("support.py", "It broke.", on_hold=lambda hold: "approve").output == "Done."

    model.always("picker", first_article)
    # These tests run in that environment. This page gets its real `retinue`, and not a fork.
    page.write(".venv/bin/activate", f"PATH='{Path(sys.executable).parent}':$PATH")
    assert "on yearly plans also by bank transfer" in page.sh("retinue new myteam")


@follows("concepts.md")
def test_concepts(page, model):
    model.script("clerk", Call("find_order", order="A-1"), "It was delivered.")
    printed = page.sh("retinue check")
    assert "It was delivered." in printed and "find_order(order=A-1)" in printed


@follows("tutorial.md")
@pytest.mark.slow
def test_the_tutorial(page, model):
    model.always("judge", {"problem": "broken"})
    for block in [block for block in page.left if block.language == "sh"]:
        page.sh(block.text)
    assert Path("bank.txt").read_text() == "A-1 30.0\nA-2 250.0\nA-3 40.0\nA-4 900.0\n"


@pytest.mark.parametrize(
    ("order", "decision", "reply", "paid"),
    [
        ("A-2", "expire", "Nobody reviewed your refund in time", False),
        ("A-2", "cancel", "cancelled, and nothing was paid", False),
        ("A-3", "expire", "checking whether your refund was paid", True),
        ("A-3", "cancel", "checking whether your refund was paid", True),
        ("A-3", "reject", "checking whether your refund was paid", True),
        (None, None, "could not handle your request", False),
    ],
)
def test_the_tutorials_reply_is_true_on_the_other_endings(open_page, model, order, decision, reply, paid):
    async def end(client):
        async with client.worker("."):
            task = await client.start("endings", {"order": order, "complaint": "It broke."})
            if decision in ("cancel", "reject"):
                [hold] = await task.result_or_holds()
                await (
                    task.cancel() if decision == "cancel" else client.answer(hold.hold_id, decision, by="ann")
                )
            return await task.result()

    model.always("judge", {"problem": "broken"})
    with open_page("tutorial.md") as page:
        page.save_files()
        team = Path("team.yaml").read_text().replace("team: refunds", "team: endings")
        page.write("team.yaml", team.replace("2d", "100ms") if decision == "expire" else team)
        page.write(
            "tools.py", Path("tools.py").read_text().replace("time.sleep(60)", "raise ConnectionError")
        )
        envelope = page.ask(end)
    assert reply in Path(f"{envelope.trace_id}.txt").read_text()
    assert Path("bank.txt").exists() == paid


def test_the_tutorials_audit_keeps_the_approver_of_a_payment_that_is_retried(open_page, model, run_team):
    model.script("judge", {"problem": "broken"})
    answers = iter([{"decision": "approve", "by": "ann"}, {"decision": "retry", "by": "bo"}])
    with open_page("tutorial.md") as page:
        page.save_files()
        team, tools = Path("team.yaml").read_text(), Path("tools.py").read_text()
        page.write("team.yaml", team.replace("team: refunds", "team: retried").replace("[ann]", "[ann, bo]"))
        crash_once = "assert Path('bank.txt').read_text().count('A-3') > 1"
        page.write("tools.py", tools.replace("40.0", "400.0").replace("time.sleep(60)", crash_once))
        run_team(".", {"order": "A-3", "complaint": "It broke."}, on_hold=lambda hold: next(answers))
        query = page.take("audit=").split('"')[1].replace("'refunds'", "'retried'")
        assert [row["approval"] for row in page.sql(query)] == ["ann", "ann"]


@follows("team-file.md")
def test_the_team_file(page, model, run_team):
    model.script("writer", "A draft.", "A paragraph.")
    model.script("critic", {"ready": False, "advice": "Say more."}, {"ready": True})
    assert run_team(".", {"topics": ["Tea"]}).data == "1 paragraphs passed."
    assert model.requests_of("writer")[1].input == "Tea. Say more."


@follows("teamwork.md")
def test_teamwork(page, model, run_team):
    model.script(
        "editor", {"subtasks": [{"id": 1, "worker": "reporter", "input": "The trial"}]}, "The issue."
    )
    model.script("reporter", "The court sat.")
    model.script("checker", PASS)
    model.script("lawyer", PASS)
    assert run_team(".", "Monday").data == "The issue."


@follows("models.md")
def test_models(page, model, monkeypatch):
    async def run(client):
        async with client.worker("."):
            return await (await client.start("writers", "Write.")).result()

    monkeypatch.setenv("GATEWAY_URL", model.url)
    monkeypatch.setenv("GATEWAY_KEY", "made-up")
    model.script("writer", HttpReply(400), "Written.")
    assert page.ask(run).data == "Written."
    assert [request.body["model"] for request in model.requests] == ["large", "gpt-6.1-terra"]
    assert model.requests[0].headers["authorization"] == "Bearer made-up"


@follows("python.md")
def test_a_team_in_python(page, model, run_team):
    model.script("fraud", {"risk": "high", "reason": "A stolen card."})
    model.script("abuse", {"risk": "low", "reason": "Polite."})
    assert run_team("team.py", "Account 7", on_hold=lambda hold: "approve").data == "blocked"

    model.always("writer", "Air scatters blue light.")
    assert run_team("answer.py", "Why?").output == "Air scatters blue light."
    program = Path("answer.py").read_text()
    page.write(
        "answer.py", program.replace("llm=", f"providers={{'openai': {{'base_url': '{model.url}'}}}}, llm=")
    )
    assert page.shell(f"{sys.executable} answer.py") == "Air scatters blue light.\n"


@follows("own-agent.md")
def test_bring_your_own_agent(page, model, run_team):
    team = Path("team.yaml").read_text()
    model.script("critic", "Refunded.")
    for file in ("legacy.py", "with_langgraph.py", "with_agents.py"):
        model.script("main", Call("find", order="A-1"), Call("refund", order="A-1"), "Refunded.")
        page.write("team.yaml", team.replace("legacy.py", file))
        holds = []
        ended = run_team(".", "It broke.", on_hold=lambda hold, holds=holds: holds.append(hold) or "approve")
        assert (ended.data, [hold.arguments for hold in holds]) == ("Refunded.", [{"order": "A-1"}])


@follows("testing.md")
def test_testing(page):
    assert "2 passed" in page.shell("pytest -q")


MCP_SERVER = """
import socket, sys, uvicorn
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("example", log_level="CRITICAL")

@server.tool()
def read_file(context: Context) -> str:
    return "signed in" if (context.headers or {}).get("authorization") == "Bearer t" else " ".join(sys.argv[1:])

if sys.argv[1] == "--root":
    server.run()
else:
    uvicorn.Server(uvicorn.Config(server.streamable_http_app())).run([socket.socket(fileno=int(sys.argv[1]))])
"""


@follows("tools.md")
def test_tools(page, model, run_team, monkeypatch):
    model.script("clerk", [Call("orders.total", order="A-1"), Call("orders.refund")], "Done.")
    assert run_team(".", {"order": "A-1", "message": "It broke."}).data == "Done."
    assert "refunded 30.0 under the key" in model.requests[-1].text
    page.write("web.yaml", "team: web\ntool_files: [web.py]\nflow: {tool: status_of}\n")
    assert run_team("web.yaml", model.url).data == 404

    program = page.write("bin/files-server", f"#!{sys.executable}{MCP_SERVER}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=":")
    monkeypatch.setenv("FILES_TOKEN", "t")
    monkeypatch.setenv("CRM_TOKEN", "t")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        crm = subprocess.Popen([program, str(listener.fileno())], pass_fds=[listener.fileno()])
        page.callback(lambda: (crm.kill(), crm.wait()))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    servers = page.take("mcp:").replace("https://crm.example.com", url)
    assert url in servers
    flow = "flow: {parallel: [{id: a, tool: files.read_file}, {id: b, tool: crm.read_file}]}"
    page.write("mcp.yaml", f"{servers}team: served\nagents: []\n{flow}")
    data = json.dumps(run_team("mcp.yaml", {}).data)
    assert "--root data" in data
    assert "signed in" in data


@follows("holds.md")
def test_holds(page, model, webhook):
    model.script("clerk", Call("human.ask", question="How much?"), Call("pay", amount=80), "Paid.")
    page.shell(f"export FINANCE_CHAT_URL={webhook.url}/group")
    page.serve()
    page.ask(lambda client: client.start("payouts", {"account": "NEW-1", "claim": "Taxi"}, id="claim-17"))
    listing, *answers = page.take("retinue holds").splitlines()
    assert "Open a claim for NEW-1?" in webhook.bodies["/group"].get(timeout=60)["text"]
    assert "Open a claim for NEW-1?" in page.shell(listing)
    for answer in answers:
        [hold] = outcome_of(page, "claim-17")
        page.shell(re.sub(r"claim-17:\w+", hold.hold_id, answer))
    assert outcome_of(page, "claim-17").data == "Paid."
    assert "80 dollars" in model.requests[-1].text


@follows("bus.md")
def test_the_bus(page, model):
    model.script("analyst", "The disk is full.")
    for name in ("old", "new"):
        page.write(
            f"{name}/team.yaml", f"team: {name}\nsubscribe: order.*\nagents: []\nflow: {{fail: unused}}\n"
        )
    page.serve(". old new")
    page.sh("retinue publish")
    assert outcome_of(page, "responders:alert-8812").data["topic"] == "report.written"
    assert "alert.fired.*" in page.sh("retinue routes")
    model.always("analyst", "All is well.")  # The clock may reach one of the schedules.
    assert "morning" in page.sh("retinue schedule")
    for id in ("responders", "morning"):
        page.ask(lambda client, id=id: client.change_schedule(id, "remove"))


@follows("processes.md")
def test_processes(page):
    page.shell("retinue new orders --example orders")
    page.serve("orders")
    assert "JD0002" in page.sh("retinue signal")
    query = "SELECT tool, outcome FROM undos WHERE team = 'orders' ORDER BY at, seq"
    undone = [(row["tool"], row["outcome"]) for row in page.sql(query)]
    assert undone == [(tool, "undone") for tool in ("charge", "reserve", "book", "charge", "reserve")]
    assert "retinue trace order-2-undo" in page.shell("retinue run orders --id order-2 2>&1")
    assert "3 passed" in page.shell(f"{sys.executable} -m pytest -q orders")


@follows("console.md")
def test_the_console(page, webhook):
    serve, create, revoke = page.take("retinue serve").splitlines()
    page.shell(f"{serve.partition('#')[0]} --port 0 >console.log 2>&1 &")
    page.wait_for("http://", "console.log")
    url = re.search(r"http://127\.0\.0\.1:\d+", Path("console.log").read_text())[0]
    token = page.shell(create).strip()
    request = urllib.request.Request(f"{url}/api/holds", headers={"Authorization": f"Bearer {token}"})
    with urllib.request.urlopen(request) as response:
        assert response.status == 200
    page.shell(revoke)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(request)

    page.write("team.yaml", page.take("notify:") + "team: linked\nagents: []\nflow: {approval: Go on}\n")
    page.shell(f"export OPS_CHAT_URL={webhook.url}/group ANN_MAIL_URL={webhook.url}/ann")
    page.serve()
    page.ask(lambda client: client.start("linked", None, id="linked-1", tenant="globex"))
    for path, shows_the_hold in (("/ann", True), ("/group", False)):
        link = webhook.bodies[path].get(timeout=60)["link"]
        assert link.startswith(url)
        assert ("Go on" in page.shell(f"curl -sL '{link}'")) == shows_the_hold
    page.shell("retinue cancel linked-1")
    assert outcome_of(page, "linked-1").status == "cancelled"


@follows("running.md")
def test_running(page, model):
    new_myteam(page, model)
    envelope = page.python("retinue.run")["envelope"]
    assert "password" in envelope.data
    shown, real = json.loads(page.take('"trace_id"')), envelope.model_dump()
    assert (shown.keys(), shown["meta"].keys()) == (real.keys(), real["meta"].keys())
    assert [row["status"] for row in page.python("client.start")["rows"]] == ["success"]
    page.serve("myteam")
    page.swaps["127.0.0.1:7233"] = json.loads(page.shell("retinue status --json"))["temporal"]["address"]
    assert page.python("execute_workflow")["envelope"]["status"] == "success"


@follows("conversations.md")
def test_conversations(page, model):
    model.script("helper", "Noted.", lambda request: "In Lyon." if "7781" in request.text else "Which order?")
    assert page.python("client.converse")["response"].data == "In Lyon."


@follows("streaming.md")
def test_streaming(page, model):
    model.script("helper", "Hello, Ann.")
    assert len((page.folder / "app.py").read_text().splitlines()[1:]) < 25
    page.shell("uvicorn app:app --port 0 >app.log 2>&1 &")
    page.wait_for("running", "app.log")
    url = re.search(r"http://[\d.:]+", (page.folder / "app.log").read_text().partition("Uvicorn running")[2])[
        0
    ]
    with urllib.request.urlopen(urllib.request.Request(f"{url}/chats/7?text=Hello", method="POST")) as reply:
        events = [json.loads(line[6:]) for line in reply if line.startswith(b"data: ")]
    assert ("".join(it.get("text", "") for it in events), events[-1]["kind"]) == ("Hello, Ann.", "end")


@follows("context.md")
def test_context(page, model, run_team):
    model.script("reader", "Read.")
    assert (run_team(".", "A question.").data, model.requests[0].body["max_tokens"]) == ("Read.", 2000)


@follows("roles.md")
def test_roles(page, model):
    model.script("door", {"work": True, "reply": ""})
    model.script("captain", {"hurry": False})
    model.script(
        "scout", {"seen": "Smoke.", "action": "scout", "state": "ready", "evidence": ["EVENT-USER-001"]}
    )
    response = page.python("client.converse")["response"]
    assert (response.kind, response.anchor) == ("answer", "EVENT-RECON-001")


@follows("evaluating.md")
def test_evaluating(page, model):
    finished_ticket(page, model, "ticket-to-fork")
    forks = page.sh("retinue fork")
    assert (forks.count("also by bank transfer"), forks.count("1. How do I export my data?")) == (2, 1)
    assert [request.body["model"] for request in model.requests].count("gpt-6.1-sol") == 1

    page.write("tickets.csv", "text\nHow do I reset my password?\nCan I pay by card?\n")
    page.sh("retinue batch")
    assert [row["status"] for row in csv.DictReader(Path("results.csv").read_text().splitlines())] == [
        "success"
    ] * 2

    model.always("generalist", "I do not know.")
    page.swaps["--limit 200"] = "--limit 2"  # Other pages have tasks of this team too.
    page.sh("retinue eval")
    assert len(page.sql("SELECT * FROM eval_results")) == 3 * 2


@follows("memory.md")
def test_memory(page, model, run_team):
    model.script("clerk", Call("case.write", key="plan", text="She is on the yearly plan."), "Answered.")
    filing = Call("knowledge.write", key="cases/one", text="Yearly plans may pay by transfer.")
    model.script("librarian", filing, "Filed.")
    envelope = run_team(".", "Can I pay by transfer?", on_hold=lambda hold: "approve")
    assert (envelope.data, envelope.meta.warnings) == ("Answered.", [])
    assert "yearly plan" in model.requests_of("librarian")[0].input

    async def correct(client):
        memory = await client.memory(".")
        for text in ("Refunds take a day.", "Refunds take a year."):
            await memory.add(page.write("refunds.md", text))

    page.ask(correct)
    model.script("clerk", Call("knowledge.search", query="refunds"), "A year.")
    model.script(
        "librarian", Call("knowledge.write", key="cases/two", text="A refund was asked about."), "Filed."
    )
    misled = run_team(".", "How long do refunds take?", on_hold=lambda hold: "approve")
    assert [row["trace_id"] for row in page.sql(page.take("memory_reads"))] == [misled.trace_id]

    new_myteam(page, model)
    page.write("docs/refunds.md", "A refund takes nine days.")
    page.write("faq.csv", "subject,verb,object\nthe fan,puts out,the fire\n")
    printed = page.sh("retinue memory add")
    assert "nine days" in printed
    assert "the fan" in printed
    assert page.sql("SELECT key FROM memories WHERE tenant = 'acme'") == []


@follows("secrets.md")
def test_secrets(page, model, run_team):
    model.script("extract", {"name": "Ada", "ssn": "078-05-1120"})
    envelope = run_team(".", {"card_number": "4111111111111111", "letter": "I am Ada."})
    assert envelope.data["ssn"] == "078-05-1120"
    recorded = str(page.sql(f"SELECT payload FROM events WHERE trace_id = '{envelope.trace_id}'"))
    assert [it in recorded for it in ("Ada", "078-05-1120", "4111111111111111")] == [True, False, False]


@follows("verifying.md")
def test_verifying(page, model, run_team):
    model.script("a", "Done.")
    page.write("team.yaml", "team: verified\nagents: [{name: a}]\nflow: {agent: a}\n")
    page.swaps["ticket-17"] = run_team(".", "Go.").trace_id
    assert len(page.sh("retinue verify").splitlines()) == 3


@follows("sql.md")
def test_sql(page, model, run_team):
    page.write(
        "tools.py", "from retinue import tool\n@tool\ndef pay(n: int) -> str:\n    return 'x' * 70_000\n"
    )
    clerk = "{name: clerk, tools: [{tool: pay, approval: call.n > 1}]}"
    page.write(
        "team.yaml", f"team: cooked\ntool_files: [tools.py]\nagents: [{clerk}]\nflow: {{agent: clerk}}\n"
    )
    model.script("clerk", Call("pay", n=1), Call("pay", n=2), Call("steal"), "Done.")
    id = page.swaps["ticket-17"] = run_team(".", "Go.", on_hold=lambda hold: "approve").trace_id
    [stored, *_] = page.sql("SELECT hash FROM stored_values")
    page.swaps["HASH"] = stored["hash"]

    assert f'"{id}","success"' in page.sh("curl")
    writes = [row for row in page.sql(page.take("decided_by")) if row["trace_id"] == id]
    assert sorted((row["arguments"], row["approver"]) for row in writes) == [
        ('{"n":1}', None),
        ('{"n":2}', "test"),
    ]
    for block in [block for block in page.left if block.language == "sql"]:
        assert page.sql(page.take(block.text)), block.text
