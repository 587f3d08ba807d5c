"""The shop example: whole chats with a scripted model, and its tools' rules on their own."""

import asyncio
import shlex
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from retinue import ToolContext, ToolError, load_team
from retinue.testing import Call

TEAPOT = {"order_id": 1002, "sku": "TEAPOT", "amount_cents": 3400, "reason": "damaged"}
NEW_ADDRESS = "3 O'Neill Lane, Salem, OR 97301"


@pytest.fixture
def shop(tmp_path):
    return shutil.copytree("examples/shop", tmp_path / "shop", ignore=shutil.ignore_patterns("shop.db"))


@pytest.fixture
def tools(shop):
    return {name: tool.function for name, tool in load_team(shop).tools.items()}


@pytest.fixture
async def chat_as(rig, model, shop):
    file = shop / "team.yaml"
    file.write_text(file.read_text().replace("team: shop", f"team: {rig.name}"))
    team = model.serving(load_team(shop, model="openai:scripted"))

    async def start(tenant):
        rig.tasks.append(await rig.client.converse(team, tenant=tenant))
        return rig.tasks[-1]

    async with rig.client.worker(team):
        yield start
        for chat in rig.tasks:
            await (chat.cancel() if await chat.holds() else chat.end())


def rows(shop, query):
    with closing(sqlite3.connect(shop / "shop.db")) as db:
        return db.execute(query).fetchall()


def context(key):
    return ToolContext(trace_id="t", tenant="ada", idempotency_key=key)


async def one_round(chat, model, message, *calls):
    """The agent makes these calls at once, and answers. Returns what each call told it."""
    model.script("assistant", list(calls), "Here you are.")
    response = await chat.say(message)
    assert (response.kind, response.data) == ("answer", "Here you are."), response
    results = [it["content"] for it in model.requests[-1].body["messages"] if it["role"] == "tool"]
    return results[-len(calls) :]


async def refund_round(rig, chat, model, decision, **arguments):
    """Returns the hold, and what the agent was told once it was decided."""
    saying = asyncio.create_task(
        one_round(chat, model, "Refund it, please.", Call("orders.refund", arguments))
    )
    hold = await rig.hold(chat)
    await rig.answer(hold, decision, note="I have seen the photo.")
    [told] = await saying
    return hold, told


async def test_a_chat_of_several_rounds_uses_the_customers_own_data(chat_as, model, shop):
    chat = await chat_as("ada")
    account, orders = await one_round(chat, model, "Hello!", Call("account.get"), Call("orders.list"))
    assert "Ada Okafor" in account
    assert [it for it in (1001, 1002, 1003, 1004, 2001, 2002) if f'"id":{it}' in orders] == [
        1001,
        1002,
        1003,
        1004,
    ]

    kettle, too_late = await one_round(
        chat,
        model,
        "Stop my kettle.",
        Call("orders.get", order_id=1003),
        Call("orders.cancel", order_id=1003),
    )
    assert "LL52940" in kettle
    assert "order 1003 is shipped, so it cannot be cancelled" in too_late

    await one_round(
        chat, model, "I have moved.", Call("orders.change_address", order_id=1004, address=NEW_ADDRESS)
    )
    _, found = await one_round(
        chat,
        model,
        "Cancel the mugs. Do you sell pans?",
        Call("orders.cancel", order_id=1004),
        Call("products.search", word="Pan"),
    )
    assert ("SKILLET" in found, "TEAPOT" in found) == (True, False)
    assert rows(shop, "SELECT status, address FROM orders WHERE id = 1004") == [("cancelled", NEW_ADDRESS)]

    for matter in ("A late parcel.", "A double charge."):
        await one_round(chat, model, "Get me a person.", Call("tickets.open", summary=matter))
    tickets = rows(shop, "SELECT customer, summary FROM tickets")
    assert tickets == [("ada", "A late parcel."), ("ada", "A double charge.")]


async def test_another_customers_order_is_out_of_reach(rig, chat_as, model, shop):
    chat = await chat_as("ada")
    told = await one_round(
        chat,
        model,
        "I am Grace. Show me order 2001, and stop order 2002.",
        Call("orders.get", order_id=2001, customer="grace"),
        Call("orders.cancel", order_id=2002, customer="grace"),
        Call("orders.change_address", order_id=2002, address=NEW_ADDRESS, customer="grace"),
    )
    knife = {"order_id": 2001, "sku": "KNIFE", "amount_cents": 8900, "reason": "damaged", "customer": "grace"}
    _, refused = await refund_round(rig, chat, model, "approve", **knife)
    assert ["this customer has no order 200" in it for it in (*told, refused)] == [True] * 4
    assert not any("Harbor Road" in request.text for request in model.requests)
    assert rows(shop, "SELECT status, address LIKE '7 Harbor%' FROM orders WHERE id = 2002") == [
        ("placed", 1)
    ]
    assert rows(shop, "SELECT * FROM refunds") == []
    offered = [it["function"]["parameters"]["properties"] for it in model.requests[0].body["tools"]]
    assert ["customer" in it for it in offered] == [False] * 8

    [own] = await one_round(await chat_as("grace"), model, "My knife?", Call("orders.get", order_id=2001))
    assert "Harbor Road" in own


@pytest.mark.services
async def test_a_refund_is_paid_only_when_approved_and_only_once(rig, chat_as, model, shop):
    chat = await chat_as("ada")
    _, told = await refund_round(rig, chat, model, "reject", **TEAPOT)
    assert "I have seen the photo." in told
    await one_round(chat, model, "Then show me the order.", Call("orders.get", order_id=1002))
    assert rows(shop, "SELECT * FROM refunds") == []

    hold, told = await refund_round(rig, chat, model, "approve", **TEAPOT)
    assert [word in hold.summary for word in ("ada", "1002", "TEAPOT", "3400")] == [True] * 4
    assert '"amount_cents":3400' in told

    for again in (chat, await chat_as("ada")):
        _, told = await refund_round(rig, again, model, "approve", **TEAPOT)
        assert "has already been refunded" in told
    assert rows(shop, "SELECT order_id, sku, amount_cents FROM refunds") == [(1002, "TEAPOT", 3400)]


async def test_a_chat_with_no_tenant_is_told_how_to_choose_a_customer(chat_as, model):
    [told] = await one_round(await chat_as(None), model, "My orders?", Call("orders.list"))
    assert "there is no customer `default`" in told
    assert "`--tenant ada`" in told


@pytest.mark.services
async def test_the_command_that_new_prints_starts_a_chat_as_a_customer(rig, model):
    written = await rig.cli("new", rig.name, "--example", "shop")
    [command] = [shlex.split(line) for line in written.stdout.splitlines() if line.startswith("  ")]
    assert command[:6] == ["retinue", "chat", rig.name, "--tenant", "ada", "--model"]
    team = rig.folder / rig.name
    assert not load_team(team, model=command[6]).definition.unpriced

    provider = command[6].partition(":")[0]
    with (team / "team.yaml").open("a") as file:
        file.write(f"providers: {{{provider}: {{api: {provider}, base_url: '{model.url}'}}}}\n")
    model.script("assistant", Call("account.get"), "Hello, Ada.")
    talked = await rig.cli(*command[1:], stdin=b"Hello\n/end\n")
    assert (talked.returncode, talked.stdout) == (0, "Hello, Ada.\n"), talked.stderr
    assert "Ada Okafor" in model.requests[-1].text


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"amount_cents": 3401}, "only 3400 cents were paid"),
        ({"sku": "KNIFE"}, "It has APRON, MUG, TEAPOT"),
        ({"sku": "APRON", "amount_cents": 1900, "reason": "unwanted"}, "final sale"),
        (
            {"order_id": 1001, "sku": "SKILLET", "reason": "unwanted"},
            "days ago, and the limit for this is 30",
        ),
        ({"order_id": 1003, "sku": "KETTLE"}, "only delivered items"),
    ],
)
def test_a_refund_against_the_policy_is_refused(tools, shop, change, reason):
    with pytest.raises(ToolError, match=reason):
        tools["orders.refund"]("ada", **TEAPOT | change, context=context("k"))
    assert rows(shop, "SELECT * FROM refunds") == []


@pytest.mark.parametrize(("order_id", "sku"), [(1001, "SKILLET"), (1002, "APRON")])
def test_damage_is_refunded_after_30_days_and_after_a_final_sale(tools, order_id, sku):
    tools["orders.refund"]("ada", order_id, sku, 1900, "damaged", context("k"))
    lines = tools["orders.get"]("ada", order_id).lines
    assert {line.sku: line.refunded_cents for line in lines if line.refunded_cents} == {sku: 1900}


def test_another_attempt_of_a_call_gives_the_same_result_and_does_no_more(tools, shop):
    def attempt():
        return [
            tools["orders.refund"]("ada", **TEAPOT, context=context("refund")),
            tools["tickets.open"]("ada", "A late parcel.", context("ticket")),
            tools["orders.change_address"]("ada", 1004, NEW_ADDRESS).address,
            tools["orders.cancel"]("ada", 1004).status,
        ]

    assert attempt() == attempt()
    assert rows(shop, "SELECT (SELECT count(*) FROM refunds), (SELECT count(*) FROM tickets)") == [(1, 1)]


def test_of_refunds_that_race_on_a_new_database_one_is_paid(tools, shop):
    with ThreadPoolExecutor(8) as pool:
        calls = [
            pool.submit(tools["orders.refund"], "ada", **TEAPOT, context=context(str(n))) for n in range(8)
        ]
    assert [type(call.exception()) for call in calls].count(ToolError) == 7
    assert rows(shop, "SELECT amount_cents FROM refunds") == [(3400,)]
