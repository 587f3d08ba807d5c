"""An agent of each framework, changed only in its model and its tools, keeps the promises."""

import pytest
from rig import until

from retinue.testing import Call, Gate, Reply

TOOLS = '''
def reach(point):
    """Stay at this point for as long as the test wants the worker there."""
    if (HERE / f"stay-{point}").exists():
        did(point)
        while (HERE / f"stay-{point}").exists():
            time.sleep(0.02)

@tool(effect="read")
def find(order: str) -> dict:
    """Look an order up."""
    reach("find")
    return {"order": order, "paid": 19.5}

@tool
def refund(order: str, amount: float, note: str | None = None) -> str:
    """Pay money back.

    Args:
        order: The order's number.
        amount: In euros.
    """
    did(f"refund {order} {amount}")
    reach("refund")
    return "refunded"
'''

AGENTS = {
    "pydantic_ai": """
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

async def main(context, input):
    model = OpenAIChatModel(context.model, provider=OpenAIProvider(openai_client=context.openai()))
    agent = Agent(model, instructions="Help the customer.", tools=context.tools)
    answer = (await agent.run(input)).output
    await asyncio.to_thread(reach, "end")
    return answer
""",
    "langgraph": """
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

async def main(context, input):
    client = context.openai()
    model = ChatOpenAI(
        model=context.model, api_key="none", root_async_client=client, async_client=client.chat.completions
    )
    graph = create_agent(model, context.tools, system_prompt="Help the customer.")
    answer = (await graph.ainvoke({"messages": [{"role": "user", "content": input}]}))["messages"][-1].text
    await asyncio.to_thread(reach, "end")
    return answer
""",
    "openai_agents": """
from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, function_tool

async def main(context, input):
    model = OpenAIResponsesModel(context.model, context.openai())
    tools = [function_tool(it) for it in context.tools]
    agent = Agent(name="support", instructions="Help the customer.", model=model, tools=tools)
    answer = (await Runner.run(agent, input, run_config=RunConfig(tracing_disabled=True))).final_output
    await asyncio.to_thread(reach, "end")
    return answer
""",
}
FLOW = "flow: [{run: 'tools.py:main', tools: [find, {tool: refund, approval: true}]}]"

pytestmark = pytest.mark.parametrize("framework", AGENTS)


def results_in(request):
    return sum(message["role"] == "tool" for message in request.body["messages"])


def reply_to(request):
    replies = [Call("find", order="A-1"), Call("refund", order="A-1", amount=19.5), "It is paid back."]
    return replies[results_in(request)]


async def test_it_stops_at_the_budget_by_the_servers_own_bill(rig, model, framework):
    model.always("main", lambda it: Reply(calls=[Call("find", order=str(results_in(it)))], tokens=(900, 100)))
    ended = await rig.run(f"budget: {{tokens: 6000}}\n{FLOW}", "Refund A-1", TOOLS + AGENTS[framework])
    assert (ended.error.code, ended.meta.tokens) == ("budget_exceeded", model.tokens)
    assert 3000 <= model.tokens <= 6000


async def test_the_model_is_offered_the_tools_own_schema_and_is_told_of_a_rejection(rig, model, framework):
    model.always("main", reply_to)
    hold = await rig.held(FLOW, "Refund A-1", TOOLS + AGENTS[framework])
    assert (await rig.client.hold(hold.hold_id)).arguments == {"order": "A-1", "amount": 19.5, "note": None}
    await rig.answer(hold, "reject", note="too late")
    assert ((await rig.result()).status, rig.effects) == ("success", [])
    assert "a person refused this call: too late" in model.requests[-1].text
    offer = model.requests[0].body["tools"][1]
    parameters = offer.get("function", offer)["parameters"]["properties"]
    assert (parameters["order"]["type"], parameters["amount"]["type"]) == ("string", "number")


@pytest.mark.services
@pytest.mark.slow
async def test_after_a_kill_at_each_point_it_has_paid_once_and_the_ledger_has_every_request(
    rig, model, framework
):
    """One task is at each point when the worker is killed."""
    gates = {f"request-{n}": Gate() for n in range(3)}

    def gated(request):
        point = f"request-{results_in(request)}"
        reply = reply_to(request)
        if f"at {point}" in request.text and not gates[point].waiting:
            is_text = isinstance(reply, str)
            return Reply(reply if is_text else "", [] if is_text else [reply], gate=gates[point])
        return reply

    model.always("main", gated)
    rig.write(f"on_failure: hold\n{FLOW}", TOOLS + AGENTS[framework])
    [worker] = await rig.spawn_workers(1)
    tasks = {}

    async def start(point, is_there, *, approves):
        tasks[point] = await rig.start(f"Refund A-1 at {point}")
        if approves:
            await rig.answer(await rig.hold(tasks[point]), "approve")
        await until(is_there)

    for point, gate in reversed(gates.items()):
        await start(point, lambda gate=gate: gate.waiting, approves=point == "request-2")
    await start("approval", lambda: tasks["approval"].holds(), approves=False)
    for point in ("end", "refund", "find"):
        rig.release(f"stay-{point}")
        await start(point, lambda point=point: point in rig.effects, approves=point != "find")
    worker.kill()
    for file in rig.folder.glob("stay-*"):
        file.unlink()
    for gate in gates.values():
        gate.open()
    rig.spawn_worker()

    answered = {}
    for point, task in tasks.items():
        while isinstance(outcome := await task.result_or_holds(), list):
            answered[point] = outcome[0].kind
            await rig.answer(
                outcome[0],
                *(["resolve"] if outcome[0].kind == "in_doubt" else ["approve"]),
                **({"data": "refunded"} if outcome[0].kind == "in_doubt" else {}),
            )
        assert (outcome.data, outcome.meta.warnings) == ("It is paid back.", []), point
    assert answered == dict.fromkeys(["request-1", "request-0", "approval", "find"], "approval") | {
        "refund": "in_doubt"
    }
    assert rig.effects.count("refund A-1 19.5") == len(tasks)
    sent = [request.headers["x-retinue-request"] for request in model.requests]
    assert sorted(await rig.column("model_calls", "request_id")) == sorted(sent)
    assert len(sent) == 3 * len(tasks) + len(gates)
