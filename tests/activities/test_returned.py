"""What tools take and give is read exactly, or refused."""

from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from rig import write_team

from retinue import RetinueError, TeamError, load_team, tables
from retinue.activities.tools.results import Results
from retinue.cli.inputs import read_input
from retinue.memory.files import read_files
from retinue.testing import Call

BIG = 25000000000000000001


@dataclass
class Box:
    inside: object


class Money:
    def __str__(self):
        return "5"


@pytest.mark.parametrize(
    ("returned", "data"),
    [
        ({"any_late": np.False_, "late": np.int64(0)}, {"any_late": False, "late": 0}),
        (Box(np.array([[0.1, np.nan]], dtype=np.float32)), {"inside": [[0.1, None]]}),
        ({np.int64(1): np.datetime64("2026-01-02T03:04:05", "ns")}, {"1": "2026-01-02T03:04:05.000000000"}),
        (pd.DataFrame({"n": range(100), "x": 0.5}), [{"n": n, "x": 0.5} for n in range(100)]),
        (
            pd.DataFrame({"n": [2**60 + 1], "x": 0.5}, index=pd.Index(["A-1"], name="order")),
            [{"order": "A-1", "n": 2**60 + 1, "x": 0.5}],
        ),
        (
            pd.DataFrame({"at": pd.to_datetime(["2026-01-02", None]), "n": pd.array([1, None])}),
            [{"at": "2026-01-02T00:00:00", "n": 1}, {"at": None, "n": None}],
        ),
        (pd.Series([3, 4], index=["a", "b"]), {"a": 3, "b": 4}),
        ([pd.NaT, pd.NA], [None, None]),
        ([2**64 - 1, Decimal("0.1234567890123456789012")], [2**64 - 1, "0.1234567890123456789012"]),
        (["a\ud83d", "\ud83d\ude00", Path("caf\udce9.txt")], ["a\ufffd", "😀", "caf\ufffd.txt"]),
        ({"caf\udce9": 1}, {"caf\ufffd": 1}),
    ],
    ids=lambda _: "",
)
def test_a_value_keeps_its_meaning(returned, data):
    assert repr(Results().of_return(returned)) == repr(data)


@pytest.mark.parametrize(
    ("returned", "said"),
    [
        ({"total": Money()}, "class Money; return text"),
        ([BIG], f"{BIG} cannot be kept exactly"),
        (float("inf"), "Infinity cannot be kept exactly"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns of one name"),
    ],
    ids=lambda _: "",
)
def test_any_other_is_refused_by_name_and_counts_as_made(returned, said):
    fault = Results().of_return(returned)
    assert (said in fault.message, fault.completed) == (True, True), fault


async def test_a_numpy_false_does_not_run_a_write(rig):
    tools = "import numpy\n@tool(effect='read')\ndef look(): return {'late': numpy.False_}\n"
    tools += "@tool\ndef pay(): did('pay')"
    envelope = await rig.run("flow: [{id: s, tool: look}, {tool: pay, when: s.late}]", tools=tools)
    assert (envelope.status, rig.effects) == ("success", [])


async def test_a_models_long_integer_reaches_the_tool_whole(rig, model):
    model.script("a", Call("find", f'{{"order": {BIG}}}'), "ok")
    tools = "@tool(effect='read')\ndef find(order: int): did(order)"
    await rig.run("agents: [{name: a, tools: [find]}]\nflow: [{agent: a}]", tools=tools)
    assert rig.effects == [str(BIG)]


def test_json_lines_keep_every_digit_or_refuse_the_row(tmp_path):
    lines = [BIG, "0.1234567890123456789012", 2**63, "0.10000000000000001", "19.990000000000000000"]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(f'{{"n": {it}}}' for it in lines))
    read = [
        row.data["n"] if row.data else "cannot be kept exactly" in row.problem
        for row in tables.read(file).rows
    ]
    assert read == [True, True, 2**63, 0.1, 19.99]


async def test_a_strict_model_takes_valid_json(rig):
    tools = """
        import datetime, decimal, enum, pydantic

        class Kind(enum.Enum):
            CARD = "card"

        class Payment(pydantic.BaseModel, strict=True):
            kind: Kind
            on: datetime.date
            amount: decimal.Decimal

        @tool
        def pay(payment: Payment): return f"{payment.kind.name} {payment.on.year} {payment.amount!r}"
    """
    given = {"payment": {"kind": "card", "on": "2026-01-02", "amount": "19.99"}}
    assert (await rig.run("flow: [{tool: pay}]", given, tools)).data == "CARD 2026 Decimal('19.99')"


SHOP = """
class Shop:
    def __init__(self, name): self.name = name

    @tool(effect="read")
    def find(self, order: str): return f"{self.name} {order}"

    async def count(self, order: str): return len(self.name + order)

shop = Shop("north")
count = tool(effect="read")(shop.count)
"""


async def test_a_method_is_a_tool(rig):
    envelope = await rig.run("flow: {parallel: [{tool: find}, {tool: count}]}", "A-1", SHOP)
    assert envelope.data == {"find": "north A-1", "count": 8}


@pytest.mark.parametrize(
    ("more", "said"), [("other = Shop('south')", "two objects"), ("find = Shop.find", "is a method")]
)
def test_a_method_needs_one_object(tmp_path, more, said):
    with pytest.raises(TeamError, match=said):
        load_team(write_team(tmp_path, "flow: [{tool: find}]", SHOP + more))


async def test_an_answer_that_the_users_class_would_refuse_is_refused(rig, model):
    (rig.folder / "built.py").write_text(f"""
import datetime, pydantic
from retinue import Agent, Team

class Post(pydantic.BaseModel):
    published: datetime.date
    tags: list[str] = []
    note: str | None = None

team = Team("{rig.name}", Agent("a", output_schema=Post), llm="p:m", providers={{"p": {{"base_url": "{model.url}"}}}})
""")
    good = {"published": "2026-01-02", "note": None}
    model.script("a", good | {"published": "next Tuesday"}, good | {"tags": None}, good)
    await rig.enter_async_context(rig.client.worker(rig.folder / "built.py"))
    assert (await (await rig.start()).result()).data == good
    assert "'next Tuesday' is not a 'date'" in model.requests[1].text
    assert "`tags`: None is not of type 'array'" in model.requests[2].text


def test_front_matter_whose_aliases_nest_stays_text(tmp_path):
    levels = [f"l{n}: &l{n}\n" + f"  - # one\n    *l{n - 1}\n" * 9 for n in range(1, 12)]
    (tmp_path / "bomb.md").write_text("---\nl0: &l0 x\n" + "".join(levels) + "---\nHello.")
    [draft] = read_files({tmp_path / "bomb.md": "test"}).drafts.values()
    assert (draft.data, draft.text.startswith("---\nl0"), draft.text.endswith("Hello.")) == ({}, True, True)


async def test_an_answer_with_a_number_that_would_be_rounded_is_refused(rig, model):
    model.script("a", '{"n": 25000000000000000001}', 'Not 25000000000000000001 but {"n": 2.5}')
    envelope = await rig.run("agents: [{name: a, output_schema: {n: float}}]\nflow: [{agent: a}]")
    assert (envelope.data, "too many digits to keep" in model.requests[1].text) == ({"n": 2.5}, True)


def test_a_commands_input_is_exact_or_refused():
    with pytest.raises(RetinueError, match="cannot be kept exactly"):
        read_input('{"n": 25000000000000000001}')
