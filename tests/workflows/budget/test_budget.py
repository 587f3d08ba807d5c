import pytest
from hypothesis import given
from hypothesis import strategies as st
from rig import until

from retinue.schemas.envelope import Spend
from retinue.schemas.payloads.child_protocol import ChildReport
from retinue.schemas.payloads.coordination import Amount
from retinue.schemas.team_file.budget import Budget
from retinue.testing import Gate, HttpReply, Reply
from retinue.workflows.policy.budget import BudgetAccount
from retinue.workflows.state.children import Child
from retinue.workflows.state.parts import Loan


@given(st.lists(st.tuples(st.integers(1, 60), st.floats(0, 1), st.booleans())))
def test_no_order_of_calls_passes_a_budget(calls):
    purse, in_flight = BudgetAccount(owner="x", budget=Budget(tokens=100)), []
    for most, share, settle_one in calls:
        if not purse.shortfall(need := Spend(input_tokens=most)):
            purse.reserve(need)
            in_flight.append((need, Spend(input_tokens=int(most * share))))
        if settle_one and in_flight:
            purse.settle(*in_flight.pop(0))
        assert purse.spent.tokens + sum(need.tokens for need, _ in in_flight) <= 100


@pytest.mark.services
@pytest.mark.parametrize("budget", ["{tokens: 600}", "{usd: 0.0009}"])
async def test_fifty_slow_branches_stay_inside_a_budget_with_room_for_three(rig, model, budget):
    gate = Gate()
    model.always("a", Reply("ok", tokens=(60, 100), gate=gate))
    await rig.serve(f"budget: {budget}\nflow: [{{for_each: input, concurrency: 50, do: [{{agent: a}}]}}]")
    task = await rig.start(list(range(50)))
    await until(lambda: gate.waiting == 3)
    gate.open()
    envelope = await task.result()
    assert envelope.error.code == "budget_exceeded"
    assert (envelope.meta.tokens, model.tokens, envelope.meta.cost_usd) == (480, 480, 0.00078)


async def test_a_branch_that_does_not_fit_waits_for_the_others_to_settle(rig, model):
    model.always("a", Reply("ok", tokens=(5, 1)))
    team = "budget: {tokens: 600}\nflow: [{for_each: input, concurrency: 50, do: [{agent: a}]}]"
    envelope = await rig.run(team, list(range(50)))
    assert (envelope.data, envelope.meta.tokens) == (["ok"] * 50, 300)


async def test_an_agents_budget_covers_all_its_steps_in_a_task(rig, model):
    model.always("a", Reply("ok", tokens=(50, 50)))
    envelope = await rig.run(
        "agents: [{name: a, budget: {tokens: 300}}]\nflow: [{agent: a}, {agent: a}, {agent: a}]"
    )
    assert envelope.error.message.startswith("`a` has spent 200 of its 300 tokens")


async def test_unknown_usage_is_charged_in_full_and_a_refusal_is_free(rig, model):
    model.script("a", HttpReply(429, "slow down"), Reply(gate=Gate()), Reply("ok", reports_usage=False))
    envelope = await rig.run("agents: [{name: a, timeout: 2s}]\nflow: [{agent: a}]")
    rows = await rig.rows("model_calls", "outcome, estimated, output_tokens")
    assert [tuple(row.values()) for row in rows] == [
        ("error", False, 0),
        ("timeout", True, 100),
        ("ok", True, 100),
    ]
    assert envelope.meta.tokens >= model.tokens


@pytest.mark.services
async def test_three_agents_and_two_tasks_add_up_to_the_servers_own_count(rig, model):
    for agent in "abc":
        model.always(agent, lambda request: Reply("ok", tokens=(int(request.input), 3), cached_tokens=2))
    await rig.serve("""
        llm: {provider: scripted, model: m, price: {input: 1, output: 2, cache_read: 0.5}}
        agents: [{name: a}, {name: b}, {name: c}]
        flow: [{parallel: [{agent: a}, {agent: b}, {agent: c}]}]
    """)
    tasks = [await rig.start(10), await rig.start(20)]
    assert [(await task.result()).meta.tokens for task in tasks] == [39, 69]
    assert sorted(await rig.column("tasks", "input_tokens + output_tokens")) == [39, 69]
    assert model.tokens == 108
    by_agent = await rig.client.sql(f"SELECT cost_usd FROM cost_by_agent WHERE team = '{rig.name}'")
    assert by_agent == [{"cost_usd": 0.00004}] * 3


async def test_an_unpriced_model_costs_null_and_never_zero(rig, model):
    model.script("a", "ok")
    assert (await rig.run("llm: scripted:m\nflow: [{agent: a}]")).meta.cost_usd is None
    assert await rig.column("tasks", "cost_usd") == await rig.column("model_calls", "cost_usd") == [None]


@given(
    st.lists(
        st.tuples(st.sampled_from(["lend", "call", "settle", "return", "tell", "hear"]), st.integers(1, 40))
    )
)
def test_however_signals_cross_a_parent_accounts_for_all_that_its_child_spends(moves):
    parent, own, loan = (
        BudgetAccount(owner="x", budget=Budget(tokens=200)),
        BudgetAccount(owner="y", budget=Budget()),
        Loan(),
    )
    child, grants, statements = Child("c", [parent], []), [], []
    for move, size in moves:
        need = Spend(input_tokens=size)
        if move == "lend" and not parent.shortfall(need):
            parent.reserve(need)
            child.grant(need, 1)
            grants.append(child.granted)
        elif move == "call" and loan.unused(own).tokens >= size:
            own.reserve(need)
        elif move == "settle" and own.reserved:
            own.settle(own.reserved[0], Spend(input_tokens=min(size, own.reserved[0].tokens)))
        elif move == "return":
            loan.give_back(own)
            statements.append(ChildReport(child="c", spent=own.spent, returned=loan.returned))
        elif move == "tell" and statements:
            child.take(statements.pop(0))
        elif move == "hear" and grants:
            loan.granted = grants.pop(0)
        assert (
            Amount.of(own.spent, *own.reserved).tokens
            <= Amount.of(parent.spent, *parent.reserved).tokens
            <= 200
        )
