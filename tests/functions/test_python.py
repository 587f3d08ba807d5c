"""Teams that are plain Python: instances in and out, resources, private values, and types."""

import asyncio
import subprocess
import sys
from dataclasses import dataclass
from datetime import date
from typing import Annotated

import aiohttp
import pytest
from pydantic import BaseModel, Field, SecretStr, field_validator
from rig import until, write_team

import retinue
from retinue import (
    Agent,
    Client,
    Context,
    RetinueError,
    Team,
    TeamError,
    ToolContext,
    load_team,
    resource,
    tool,
)
from retinue.testing import Call


class Question(BaseModel):
    text: str
    due: date


class Answer(BaseModel):
    total: int
    on: date

    @field_validator("total")
    @classmethod
    def _is_even(cls, total):
        if total % 2:
            raise ValueError("the total has to be even")
        return total


QUESTION, ANSWER = Question(text="How much?", due=date(2030, 1, 2)), Answer(total=2, on=date(2030, 1, 2))
LLM = "openai:gpt-6.1-terra"


async def run(rig, team, input=None, **options):
    loaded = rig.model.serving(load_team(team))
    async with rig.client.worker(loaded):
        rig.tasks.append(await rig.client.start(loaded, input, **options))
        return await rig.result()


async def test_a_classs_validator_sends_the_agent_back_and_the_result_is_an_instance(rig, model):
    model.script("clerk", {"total": 3, "on": "2030-01-02"}, {"total": 2, "on": "2030-01-02"})
    team = Team(rig.name, Agent("clerk", output_schema=Answer), input_schema=Question, llm=LLM)
    ended = await run(rig, team, QUESTION)
    assert (ended.output, ended.data) == (ANSWER, {"total": 2, "on": "2030-01-02"})
    assert "the total has to be even" in model.requests[1].text
    assert ended == retinue.Envelope.model_validate_json(ended.model_dump_json())


@pytest.mark.parametrize("where", ["simulator", pytest.param("real", marks=pytest.mark.services)])
async def test_a_team_of_one_function_takes_and_gives_instances_all_the_way(rig, model, where):
    model.script("clerk", ANSWER.model_dump(mode="json"))
    clerk = Agent("clerk", output_schema=Answer)

    @tool(effect="read")
    def double(answer: Answer) -> Answer:
        return answer.model_copy(update={"total": answer.total * 2})

    @retinue.team(rig.name, llm=LLM, agents=[clerk], tools=[double])
    async def desk(context: Context, question: Question) -> Answer:
        assert question == QUESTION
        doubled = await context.call(double, answer=await context.ask(clerk, question))
        return doubled.model_copy(update={"total": doubled.total + 2})

    assert (await run(rig, desk, QUESTION)).output == Answer(total=6, on=ANSWER.on)
    refused = await run(rig, desk, {"text": "?"})
    with pytest.raises(RetinueError, match="has no output, since it ended as failed with invalid_input"):
        _ = refused.output


async def test_a_secret_in_an_instance_is_not_turned_into_asterisks(rig):
    class Login(BaseModel):
        password: SecretStr

    with pytest.raises(RetinueError, match="give it as text in `private`"):
        await rig.client.start("any", [Login(password="hunter2")])


class Line(BaseModel):
    count: int = Field(1, serialization_alias="quantity")


async def test_an_instance_that_would_lose_a_field_is_refused_before_anything_runs(rig):
    called = []

    @tool(effect="read")
    def echo(line: Line) -> Line:
        called.append(line)
        return line

    @tool(effect="read")
    def count(line: Line) -> int:
        called.append(line)
        return line.count

    @retinue.team(rig.name, tools=[echo, count])
    async def till(context, input):
        calls = context.call(echo, line={"count": 3}), context.call(count, line=Line(count=3))
        return [str(it) for it in await asyncio.gather(*calls, return_exceptions=True)]

    lost = "`Line.count` is written to JSON as `quantity`"
    assert [lost in it for it in (await run(rig, till)).data] == [True, True]
    assert called == []
    with pytest.raises(RetinueError, match=lost):
        await rig.client.start("any", {"lines": [Line(count=3)]})

    @retinue.team(rig.name)
    async def gives(context, input) -> list[Line]:
        return []

    with pytest.raises(TeamError, match=lost):
        load_team(gives)


async def test_a_last_tool_whose_class_would_lose_a_field_gives_its_data(rig):
    @tool(effect="read")
    def line() -> Line:
        return Line(count=3)

    team = Team(rig.name, [line])
    assert (await run(rig, team)).output == {"quantity": 3}


async def test_an_approval_sees_the_keys_that_the_tools_schema_has(rig):
    @tool
    def order(line: Line) -> int:
        return line.count

    @retinue.team(rig.name, tools=[retinue.grant(order, approval="call.line.count > 5")])
    async def till(context, count):
        return await context.call(order, line={"count": count})

    assert (await run(rig, till, 2)).data == 2
    assert load_team(till).tools["order"].normalize_arguments({"line": {"count": 9}}) == {
        "line": {"count": 9}
    }


class Receipt(BaseModel):
    token: SecretStr


@pytest.mark.parametrize(("kind", "cause"), [(Line, "`Line.count` is written"), (Receipt, "as asterisks")])
def test_an_undo_that_would_get_a_damaged_result_is_refused(kind, cause):
    @tool
    def void(result: kind) -> None: ...

    @tool(undo=void)
    def charge() -> kind: ...

    @retinue.team("till", tools=[charge])
    async def till(context, input): ...

    with pytest.raises(TeamError, match=f"would not get the whole result of `charge`.*{cause}"):
        load_team(till)


@dataclass
class Parcel:
    sent: date


async def test_a_tool_that_returns_a_dataclass_gives_an_instance(rig):
    @tool(effect="read")
    def parcels() -> list[Parcel]:
        return [Parcel(ANSWER.on)]

    @retinue.team(rig.name, tools=[parcels])
    async def depot(context, input):
        return (await context.call(parcels))[0].sent.year

    assert (await run(rig, depot)).data == 2030


async def test_a_resource_is_opened_once_for_each_worker_and_closed_with_it(rig):
    log = []

    @resource
    async def session():
        async with aiohttp.ClientSession() as opened:
            log.append("open")
            yield opened
        log.append("closed")

    @tool(effect="read")
    async def ping(http: Annotated[aiohttp.ClientSession, session]) -> int:
        async with http.get(rig.model.url) as response:
            return response.status

    @retinue.team(rig.name, tools=[ping])
    async def pings(context, input, http: Annotated[aiohttp.ClientSession, session]):
        return [await context.call(ping), await context.call(ping), http.closed]

    assert load_team(pings).tools["ping"].spec.parameter_names == []
    assert ((await run(rig, pings)).data, log) == ([404, 404, False], ["open", "closed"])


async def test_two_resources_from_one_factory_are_two(rig):
    def database(name):
        return resource(lambda name=name: name)

    live, staging = database("live"), database("staging")

    @retinue.team(rig.name)
    async def both(context, input, one: Annotated[str, live], other: Annotated[str, staging]):
        return [one, other]

    assert (await run(rig, both)).data == ["live", "staging"]


async def test_a_result_that_does_not_fit_the_functions_annotation_fails_the_step(rig):
    @retinue.team(rig.name, on_failure="fail")
    async def wrong(context, input) -> Answer:
        return {"total": 2}

    error = (await run(rig, wrong)).error
    assert (error.code, "`on`: Field required" in error.message) == ("invalid_output", True)


async def test_a_resource_that_does_not_open_stops_the_worker_from_starting(rig):
    code = "from typing import Annotated\nfrom retinue import resource\n"
    code += "@resource\ndef pool(): raise OSError('no route')\n"
    with pytest.raises(RetinueError, match="the resource `pool` did not open: OSError: no route"):
        await rig.serve("flow: [{tool: use}]", code + "@tool\ndef use(it: Annotated[int, pool]): pass")


async def test_an_isolated_tool_opens_its_resources_for_its_own_call(rig):
    code = """
from typing import Annotated
from retinue import resource

@resource
def pid():
    yield os.getpid()
    did("closed")

@tool(effect="read", isolated=True)
def use(opener: Annotated[int, pid]): return opener == os.getpid()
"""
    assert ((await rig.run("flow: [{tool: use}]", None, code)).data, rig.effects) == (True, ["closed"])


@pytest.mark.services
@pytest.mark.parametrize("share_loop", [True, False])
async def test_an_applications_own_session_works_on_a_shared_loop_and_is_explained_otherwise(rig, share_loop):
    async with aiohttp.ClientSession() as http, Client(rig.settings, share_loop=share_loop) as client:

        @tool(effect="read", retries=0)
        async def ping() -> int:
            async with http.get(rig.model.url) as response:
                return response.status

        ended = await client.run(Team(rig.name, ping, on_failure="fail"))
    assert ended.data == 404 if share_loop else "share_loop=True" in ended.error.message


async def test_private_values_reach_tools_and_functions_and_no_model_or_ledger(rig, model):
    model.script("clerk", Call("leak"), "done")
    token, seen = "made-up-token-of-ann", []

    @tool(effect="read", retries=0)
    def leak(context: ToolContext):
        seen.append(context.private["token"])
        raise OSError(f"GET /?token={context.private['token']} failed")

    async def look(context, input):
        seen.append(context.private["token"])

    below = Team("below", [retinue.code(look), Agent("clerk", tools=[leak])], llm=LLM)
    ended = await run(rig, Team(rig.name, below), "hi", private={"token": token})
    assert (ended.data, seen) == ("done", [token] * 2)
    assert "token=[hidden]" in model.requests[-1].text
    assert token not in str(rig.simulation.database.tables)


async def test_a_cached_read_is_not_given_to_a_caller_with_other_private_values(rig):
    await rig.serve(
        "flow: [{tool: who}]",
        '@tool(effect="read", cache="1h")\ndef who(context: ToolContext): return context.private["user"]',
    )
    assert [(await (await rig.start(private={"user": it})).result()).data for it in "ab"] == ["a", "b"]


@pytest.mark.parametrize(
    ("run", "code", "said"),
    [
        ("main", "", "does not name a function"),
        ("gone.py:main", "", "there is no file `gone.py`"),
        ("tools.py:mian", "async def main(context, input): pass", "did you mean `main`"),
        ("tools.py:main", "def main(context, input): pass", "is not an async function"),
        ("tools.py:main", "async def main(input): pass", r"does not take `\(context, input\)`"),
        ("tools.py:main', tools: [ecko], id: 'x", "async def main(a, b): pass", "did you mean `echo`"),
        ("tools.py:main', agents: 'nobody", "async def main(a, b): pass", "unknown agent `nobody`"),
    ],
)
def test_a_mistake_in_a_code_step_is_found_before_it_runs(tmp_path, run, code, said):
    with pytest.raises(TeamError, match=f"team.yaml:1.*{said}"):
        load_team(write_team(tmp_path, f"flow: [{{run: '{run}'}}]", code))


TYPED = """
from typing import assert_type
from pydantic import BaseModel
import retinue
from retinue import Agent, Context, Team, ask, tool

class Answer(BaseModel):
    total: int

@tool
async def count(n: int) -> Answer:
    return Answer(total=n)

clerk = Agent("clerk", output_schema=Answer)

@retinue.team(agents=[clerk], tools=[count])
async def desk(context: Context, question: str) -> list[Answer]:
    asked = assert_type(await context.ask(clerk, question), Answer)
    return [asked, assert_type(await context.call(count, n=1), Answer)]

assert_type(retinue.run(desk, "hi").output, list[Answer])
assert_type(retinue.run(Team("one", clerk)).output, Answer)
assert_type(retinue.run(Team("two", [count, ask(clerk)], output_type=Answer)).output, Answer)
Agent("typo", retrys=1)  # type: ignore[call-arg]
"""


@pytest.mark.slow
def test_a_type_checker_knows_the_results_type_and_the_builders_keywords(tmp_path, pytestconfig):
    (file := tmp_path / "typed.py").write_text(TYPED)
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", file], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout


@pytest.mark.services
async def test_a_worker_with_reload_serves_each_change_and_outlasts_a_broken_file(rig):
    def write(body):
        rig.write("flow: [{run: 'tools.py:main'}]", f"async def main(context, input): {body}")

    async def answer(count):
        await until(lambda: log.read_text().count("Serving") == count)
        return (await (await rig.start()).result()).data

    write("return 1")
    log = rig.folder / "worker.log"
    worker = rig.spawn("worker", rig.folder, "--reload", stderr=log.open("w"))
    try:
        assert await answer(1) == 1
        write("return (")
        await until(lambda: "SyntaxError" in log.read_text())
        write("return 2")
        assert await answer(2) == 2
    finally:
        worker.terminate()
        assert await asyncio.to_thread(worker.wait, 30) == 0
