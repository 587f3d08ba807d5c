"""Runs a team written in a test, on the real services or in the simulator, and then audits its tasks."""

import asyncio
import gzip
import inspect
import os
import re
import socket
import subprocess
import sys
import textwrap
import uuid
from contextlib import AsyncExitStack
from functools import cache
from pathlib import Path

import processes
from pydantic import TypeAdapter
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer

from retinue import Client
from retinue.analytics.chains import chains_of, findings_in
from retinue.schemas.ledger.facts import FACTS_OF
from retinue.simulator import Simulation
from retinue.temporal.build import BUILD_ID
from retinue.worker import WORKFLOWS

TOOLS = '''
import asyncio, os, time
from pathlib import Path
from retinue import ToolContext, ToolError, tool

HERE = Path(__file__).parent

def did(what):
    """Leave a mark that outlives the process, and say how many such marks there are."""
    with (HERE / "effects").open("a") as effects:
        effects.write(f"{what}\\n")
    return (HERE / "effects").read_text().splitlines().count(str(what))

def wait_for(name):
    while not (HERE / name).exists():
        time.sleep(0.02)

@tool(effect="read")
def echo(value):
    return value
'''


async def until(condition, seconds=60):
    """Wait for a condition, sync or async, and return what it gave."""
    pause = 0.05
    async with asyncio.timeout(seconds):
        while True:
            if inspect.isawaitable(result := condition()):
                # It asks a service, which would otherwise spend much of a long wait on answering.
                result, pause = await result, min(pause * 1.25, 0.4)
            if result:
                return result
            await asyncio.sleep(pause)


def write_team(folder, body, tools="", *, name="t", base_url="http://127.0.0.1:9/v1"):
    """The body comes first, so its line numbers are the file's. Keys that it lacks are added."""
    body = textwrap.dedent(body).strip("\n")
    defaults = {
        "team": name,
        "providers": f'{{scripted: {{base_url: "{base_url}"}}}}',
        "llm": "{provider: scripted, model: m, max_tokens: 100, price: {input: 1, output: 2}}",
        "tool_files": "[tools.py]",
        "on_failure": "fail",
        "agents": "[{name: a}]" if "agent: a" in body else "[]",
    }
    added = [f"{key}: {value}" for key, value in defaults.items() if f"\n{key}:" not in f"\n{body}"]
    (folder / "team.yaml").write_text("\n".join([body, *added]).replace("MODEL_URL", base_url) + "\n")
    (folder / "tools.py").write_text(TOOLS + textwrap.dedent(tools))
    return folder


def environment(settings, **more):
    ours = ("RETINUE_", "TEMPORAL_", "PYTEST_")
    kept = {
        key: text for key, text in os.environ.items() if not (key.startswith(ours) or key.endswith("_KEY"))
    }
    url = {"RETINUE_CLICKHOUSE_URL": settings.clickhouse_url} if settings.clickhouse_url else {}
    key = {"RETINUE_LEDGER_KEY": ",".join(settings.ledger_keys)} if settings.ledger_keys else {}
    return kept | {"RETINUE_HOME": str(settings.home)} | url | key | more


async def replay(history, converter=pydantic_data_converter, **options):
    # The replayer would wait for ever on a run that no worker has begun.
    if not any(event.HasField("workflow_task_completed_event_attributes") for event in history.events):
        return
    try:
        # Without `debug_mode`, the SDK takes two seconds on a busy machine for a deadlock.
        replayer = Replayer(
            workflows=WORKFLOWS, data_converter=converter, build_id=BUILD_ID, debug_mode=True, **options
        )
        await replayer.replay_workflow(history)
    except Exception as error:
        error.add_note("\n".join([history.workflow_id, *map(described, history.events)]))
        raise


@cache
def _validator_of(kind):
    return TypeAdapter(FACTS_OF[kind])


def check_facts(kind, facts):
    """An event's facts have the type of its kind, and no key beyond it."""
    _validator_of(kind).validate_json(facts, strict=True, extra="forbid")


def described(event):
    kind = event.WhichOneof("attributes")
    activity = event.activity_task_scheduled_event_attributes.activity_type.name
    return f"{event.event_id} {kind.removesuffix('_event_attributes')} {activity}"


def record(history, file):
    """Without the names and paths of this machine."""
    text = history.to_json().replace(socket.gethostname(), "host")
    text = re.sub(r'"stackTrace": ".*"', '"stackTrace": ""', text)
    file.write_bytes(gzip.compress(f"{history.workflow_id}\n{text}".encode(), mtime=0))


class Rig(AsyncExitStack):
    def __init__(self, settings, model, folder, client=None):
        super().__init__()
        self.settings, self.model, self.folder = settings, model, folder
        self.name = f"t{uuid.uuid4().hex[:10]}"
        self.client = client or Client(settings)
        self.push_async_exit(self.client)
        self.tasks = []
        self.verifies = True
        self.is_cold = False
        """Its processes then do their own imports, as a user's do."""

    def write(self, body, tools=""):
        return write_team(self.folder, body, tools, name=self.name, base_url=self.model.url)

    def write_other(self, name, body, tools=""):
        """Another team, in a folder of that name. Returns the team's name."""
        (folder := self.folder / name).mkdir(parents=True, exist_ok=True)
        team = f"{self.name}-{folder.name}"
        tools = f"HERE = Path({str(self.folder)!r})\n" + textwrap.dedent(tools)
        write_team(folder, body, tools, name=team, base_url=self.model.url)
        return team

    async def serve(self, body, tools=""):
        await self.enter_async_context(self.client.worker(self.write(body, tools)))
        # Or the worker would wait for a call that a failed test has left in flight.
        self.push_async_callback(self._end_tasks)

    async def known(self):
        """Wait until the team that is served can be found by its name, in the ledger and in Temporal."""

        async def is_known():
            recorded = await self.client.sql(f"SELECT team FROM definitions WHERE team = '{self.name}'")
            has_coordinator = self.name in await self.client.served_teams()
            return recorded and has_coordinator and await self.client.tools(team=self.name)

        await until(is_known)

    async def start(self, input=None, **options):
        self.tasks.append(await self.client.start(self.name, input, **options))
        return self.tasks[-1]

    async def run(self, body, input=None, tools="", **options):
        await self.serve(body, tools)
        return await (await self.start(input, **options)).result()

    async def holds(self, task, count, seconds=60):
        async def enough():
            assert await task.is_running(), await task.result()
            return found if len(found := await task.holds()) >= count else None

        return await until(enough, seconds)

    async def hold(self, task=None):
        [hold] = await self.holds(task or self.tasks[-1], 1)
        return hold

    async def held(self, body, input=None, tools="", **options):
        """Serve a team that holds on failure, start a task, and wait for its hold."""
        await self.serve("on_failure: hold\n" + textwrap.dedent(body), tools)
        return await self.hold(await self.start(input, **options))

    async def answer(self, hold, decision, by="ann", **details):
        return await self.client.answer(hold.hold_id, decision, by=by, **details)

    async def reset(self, task, history, workflow_task, wait=True):
        """Returns the new run's first hold."""
        temporal = await self.temporal()
        ends = [e.event_id for e in history.events if e.HasField("workflow_task_completed_event_attributes")]
        run_id = history.events[0].workflow_execution_started_event_attributes.original_execution_run_id
        request = ResetWorkflowExecutionRequest(
            namespace=temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=task.id, run_id=run_id),
            workflow_task_finish_event_id=ends[workflow_task],
            reason="test",
            request_id=f"{task.id}-reset-{workflow_task}",
        )
        await temporal.workflow_service.reset_workflow_execution(request)
        return await self.hold(task) if wait else None

    async def result(self):
        return await self.tasks[-1].result()

    def spawn(self, *arguments, **options):
        """A `retinue` process, which is killed when the test ends."""
        options.setdefault("env", environment(self.settings))
        python = sys.executable if self.is_cold or "preexec_fn" in options else processes.python()
        process = processes.Process([python, "-m", "retinue", *map(str, arguments)], **options)
        self.callback(process.kill)
        return process

    def spawn_worker(self):
        return self.spawn("worker", self.folder)

    async def spawn_workers(self, count):
        """Returns when each is serving."""
        logs = [self.folder / f"worker-{uuid.uuid4().hex}.log" for _ in range(count)]
        workers = [self.spawn("worker", self.folder, stderr=log.open("w")) for log in logs]
        await until(lambda: all("Serving" in log.read_text() for log in logs))
        return workers

    async def cli(self, *arguments, stdin=b"", **variables):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = self.spawn(
            *arguments, env=environment(self.settings, **variables), cwd=self.folder, **pipes
        )
        out, err = await asyncio.to_thread(process.communicate, stdin)
        return subprocess.CompletedProcess(arguments, process.returncode, out.decode(), err.decode())

    @property
    def effects(self):
        file = self.folder / "effects"
        return file.read_text().splitlines() if file.exists() else []

    def release(self, name):
        (self.folder / name).touch()

    async def rows(self, view, columns="*", where="true"):
        order = {"tasks": "started_at", "holds": "opened_at"}.get(view, "at, seq")
        ours = "startsWith(team, {team:String})"
        query = f"SELECT {columns} FROM {view} WHERE {ours} AND ({where}) ORDER BY {order}"
        return await self.client.sql(query, {"team": self.name})

    async def column(self, view, name, where="true"):
        return [row["it"] for row in await self.rows(view, f"{name} AS it", where)]

    async def temporal(self):
        return await self.client.services.temporal()

    async def histories(self, task_id):
        """Of each run, the first one first."""
        temporal, found, run_id = await self.temporal(), [], None
        while run_id != "":
            found.insert(0, await temporal.get_workflow_handle(task_id, run_id=run_id).fetch_history())
            run_id = found[0].events[0].workflow_execution_started_event_attributes.continued_execution_run_id
        return found

    async def history_events(self, task_id):
        """Of all its runs, since Temporal may ask any task to continue as new."""
        return [event for history in await self.histories(task_id) for event in history.events]

    async def runs(self, task_id):
        return len(await self.histories(task_id))

    async def audit(self):
        """Each history replays on a cold worker, and each chain is whole."""
        histories = [history for task in self.tasks[:10] for history in await self.histories(task.id)]
        for history in histories:
            for event in history.events if len(histories) < 20 else ():
                started = event.child_workflow_execution_started_event_attributes
                if child := started.workflow_execution.workflow_id:
                    histories += await self.histories(child)
        for number, history in enumerate(histories):
            await replay(history, (await self.temporal()).data_converter)
            if (folder := os.environ.get("RECORD_HISTORIES")) and number < 3:
                record(history, Path(folder, f"{self.folder.name}-{number}.json.gz"))
        for task in self.tasks[:10] if self.verifies else ():
            findings = (await self.client.verify(task.id)).findings
            assert [it for it in findings if it.problem != "terminated"] == []
        for row in await self.rows("events", "kind, facts") if self.verifies else ():
            check_facts(row["kind"], row["facts"])

    async def _end_tasks(self):
        for task in self.tasks:
            if await task.is_running():
                await task.cancel()
                await asyncio.wait_for(task.result(), 20)


class SimulatedRig(Rig):
    """With no service, and in virtual time. Its SQL runs on ClickHouse's engine in this process."""

    def __init__(self, settings, model, folder, conditions=None):
        self.simulation = Simulation(conditions=conditions, settings=settings)
        super().__init__(settings, model, folder, self.simulation.client)
        self.push_async_exit(self.simulation)

    def spawn(self, *arguments, **options):
        raise AssertionError("another process cannot reach the simulator; mark the test `services`")

    async def runs(self, task_id):
        return sum(run.id == task_id for run in self.simulation.server.runs.values())

    async def audit(self):
        """Each history replays with the very same commands, and each chain is whole."""
        server = self.simulation.server
        server.replay_all()
        assert server.stalled == []
        for event in self.simulation.events():
            check_facts(event.kind, event.facts)
        for task in self.tasks if self.verifies else ():
            events = [it for it in self.simulation.events() if it.trace_id == task.id]
            is_at_work = any(
                it.is_running and it.start.workflow_type not in ("Steward", "Routes", "Registrar")
                for it in server.runs.values()
            )
            assert list(findings_in(chains_of(events), (), None, unfinished=is_at_work)) == []
