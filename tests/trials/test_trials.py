import csv
import random
import signal
import subprocess

import orjson
import pytest
from rig import until

from retinue import tables
from retinue.schemas.team_file.budget import Budget
from retinue.testing import Reply
from retinue.trials.cases import Case
from retinue.trials.export import write_rows
from retinue.trials.runner import Batch
from retinue.trials.statistics import mean_difference, share_difference


def test_exported_cells_are_never_formulas(tmp_path):
    write_rows(
        file := tmp_path / "out.csv", [{"data": {"=key": it}} for it in ["=1+1", " @x", "-2+3", "\t+1", -2]]
    )
    rows = list(csv.reader(file.open(encoding="utf-8-sig", newline="")))
    assert [it[0] for it in rows] == ["data.=key", "'=1+1", "' @x", "'-2+3", "'\t+1", "-2"]


@pytest.mark.services
async def test_an_interrupted_batch_repeats_no_row(rig):
    tools = """
        @tool
        def pay(n: int) -> int:
            return did(n) and n

        @tool(effect="read")
        def slow(n: int) -> int:
            if n > 5:
                wait_for("go")
            return n
    """
    rig.write("input_schema: {n: int}\nflow: [{tool: pay}, {tool: slow}]", tools)
    (rig.folder / "rows.csv").write_text("n\n" + "\n".join(map(str, [*range(12), 3, "x"])))
    arguments = ["batch", ".", "rows.csv", "--concurrency", "2"]
    first = rig.spawn(*arguments, cwd=rig.folder, stderr=subprocess.DEVNULL)

    async def two_are_stuck():
        return len(await rig.rows("tool_calls", where="tool = 'pay'")) == 8

    await until(two_are_stuck)
    first.send_signal(signal.SIGKILL)
    rig.release("go")
    (rig.folder / "rows.csv").write_text(
        (rig.folder / "rows.csv").read_text().replace("n\n", "N,checked by\n", 1)
    )
    ran = await rig.cli(*arguments, "--json", "--out", "out.csv")
    assert (ran.returncode, "rows.csv:15: `n` is x" in ran.stderr) == (1, True)
    assert [it["data"] for it in orjson.loads(ran.stdout)] == [*range(12), 3, None]
    assert sorted(map(int, rig.effects)) == sorted([*range(12), 3])


@pytest.mark.services
async def test_a_batch_keeps_to_its_budget_and_goes_on_with_a_larger_one(rig, model):
    model.always("a", Reply("ok", tokens=(60, 40)))
    await rig.serve(
        "input_schema: string\nflow: [{tool: once}, {agent: a}]",
        "@tool\ndef once(text):\n    return did(text) and text",
    )
    (rig.folder / "rows.jsonl").write_text("\n".join(f'"{n}"' for n in range(20)))

    async def done(tokens):
        ran = await rig.cli("batch", rig.name, "rows.jsonl", "--tokens", tokens, "--json")
        return ran.returncode, sum(it["status"] == "success" for it in orjson.loads(ran.stdout))

    assert (await done(1000), model.tokens) == ((1, 9), 900)
    assert (await done(3000), model.tokens, len(rig.effects)) == ((0, 20), 2000, 20)


async def test_rows_that_wait_for_a_person_share_one_budget_over_all_runs(rig, model):
    model.always("a", Reply("ok", tokens=(60, 40)))
    await rig.serve("flow: [{approval: Go?}, {agent: a}]")
    for count in (4, 8):
        batch = Batch(rig.client, rig.name, rig.name, budget=Budget(tokens=500))
        outcomes = await batch.run([Case(n, n) for n in range(count)])
    for task in [await rig.client.task(it.trace_id) for it in outcomes]:
        await rig.answer(await rig.hold(task), "approve")
        await task.result()
    assert model.tokens == 400


@pytest.mark.services
async def test_eval_compares_teams_runs_no_write_and_gates(rig, model):
    model.always(
        "a", lambda it: {"intent": "odd" if int(it.input) % 2 and it.body["model"] == "m" else "even"}
    )
    body = """
        input_schema: string
        on_failure: hold
        agents: [{name: a, output_schema: {intent: string}}]
        flow: [{agent: a}, {approval: Sure?, when: input == '0'}, {tool: pay}]
        output: {intent: "{{ a.intent }}", receipt: "{{ pay.number }}"}
    """
    tools = """
        from pydantic import BaseModel

        class Receipt(BaseModel):
            number: int

        @tool
        def pay() -> Receipt:
            did(1)
    """
    rig.write(body, tools)
    rows = [f"{n},{'Odd' if n % 2 else 'even'}" for n in range(20)] + ["21,<script>"]
    (rig.folder / "cases.csv").write_text("\n".join(["text,intent", *rows]))
    options = ["--cases", "cases.csv", "--expected", "intent", "--report", "r.html", "--threshold", "0.95"]
    ran = await rig.cli("eval", ".@scripted:worse", ".", *options, "--json")
    assert ran.returncode == 1, ran.stderr
    found = orjson.loads(ran.stdout)
    assert [(it["accuracy"]["value"] * 21, it["to_person"]["value"] * 21) for it in found["teams"]] == [
        (9, 1),
        (19, 1),
    ]
    assert found["verdict"].startswith(". is more accurate than .@scripted:worse: +47.6%")
    assert (rig.effects, "<script>" in (rig.folder / "r.html").read_text()) == ([], False)
    assert await rig.client.sql(f"SELECT sum(correct) AS n FROM eval_results WHERE team = '{rig.name}'") == [
        {"n": 28}
    ]


@pytest.mark.services
async def test_past_tasks_become_cases_that_a_judge_or_an_expression_scores(rig, model):
    model.always("a", lambda it: it.input.upper())
    model.always("judge", lambda it: {"passed": orjson.loads(it.input)["output"] == "X"})
    rig.write_other("judge", "agents: [{name: judge, output_schema: {passed: bool}}]\nflow: [{agent: judge}]")
    await rig.run("flow: [{agent: a}]", "x")
    await (await rig.start("y")).result()
    await rig.cli("tasks", "--team", rig.name, "--export", "cases.jsonl")

    async def evaluated(*more):
        return orjson.loads(
            (await rig.cli("eval", rig.name, *more, "--cases", "cases.jsonl", "--json")).stdout
        )

    assert (await evaluated(rig.name))["verdict"].startswith("There is no clear difference")
    for scoring in (["--judge", "judge/"], ["--score", "output == expected and input == 'y'"]):
        assert (await evaluated(*scoring))["teams"][0]["accuracy"]["value"] == 0.5
    assert (
        "no field `lable`"
        in (await rig.cli("eval", rig.name, "--cases", "cases.jsonl", "--field", "lable")).stderr
    )


def test_equal_teams_seldom_differ_and_three_cases_prove_nothing():
    chance = random.Random(1)

    def flags():
        return [float(chance.random() < 0.7) for _ in range(40)]

    assert sum(abs(share_difference(flags(), flags(), 0.95).sign) for _ in range(1000)) < 65
    assert (share_difference([1] * 3, [0] * 3, 0.95).sign, mean_difference([1] * 3, [0] * 3, 0.95).sign) == (
        0,
        0,
    )


@pytest.mark.services
async def test_a_batch_that_can_write_runs_nothing_of_a_file_that_is_unclear_and_a_preview_never_runs(rig):
    tools = (
        "@tool\ndef pay(order: str, amount: float) -> float:\n    return did(f'{order} {amount}') and amount"
    )
    rig.write("input_schema: {order: string, amount: float}\nflow: [{tool: pay}]", tools)
    (rig.folder / "pay.csv").write_text("Payments\norder;amount\nA;7\nB;2.500\nSumme;2.507\n")
    refused = await rig.cli("batch", ".", "pay.csv")
    assert (refused.returncode, rig.effects) == (2, [])
    assert (
        "pay.csv:4: `amount` is 2.500, which may be 2.5 or 2500; say which with --decimal" in refused.stderr
    )
    shown = await rig.cli("batch", ".", "pay.csv", "--decimal", "comma", "--preview", "--json")
    assert ([it["input"]["amount"] for it in orjson.loads(shown.stdout)], rig.effects) == ([7, 2500], [])
    assert shown.stderr.splitlines()[-4:] == [
        "Read 2 rows of pay.csv, with the columns order, amount.",
        "`amount` is read with a decimal comma.",
        "pay.csv:1: left out, since it is above the header: Payments",
        "pay.csv:5: left out, since it is the total of the rows above it",
    ]
    ran = await rig.cli("batch", ".", "pay.csv", "--decimal", "comma", "--out", "out.xlsx")
    assert (ran.returncode, sorted(rig.effects)) == (0, ["A 7.0", "B 2500.0"])
    assert [row.data["data"] for row in tables.read(rig.folder / "out.xlsx").rows] == [7, 2500]
