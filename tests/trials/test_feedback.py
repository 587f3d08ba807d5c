"""Feedback, the cases that are made of it, and the fairness of an evaluation."""

import re

import orjson
import pytest
from rig import until
from served import Served

from retinue import RetinueError
from retinue.trials.comparison import Comparison
from retinue.trials.evaluation import Score


async def test_the_newest_rating_counts_and_a_bad_answer_is_never_the_one_to_expect(rig, model):
    model.always("a", lambda it: it.input.upper())
    await rig.serve("flow: [{agent: a}]")
    x, y, z = [(await (await rig.start(text)).result()).trace_id for text in "xyz"]
    trial = (await (await rig.start("t", trial="dry")).result()).trace_id
    for id, score in [(x, 0), (x, 0.9), (y, 0.2), (trial, 0)]:
        await rig.client.feedback(id, score, by="ann")

    async def cases(rating):
        return await rig.client.cases(team=rig.name, feedback=rating)

    assert await cases("good") == [{"input": "x", "expected": "X", "trace_id": x}]
    assert ((bad := await cases("bad")), bad.left_out) == ([{"input": "y", "trace_id": y}], {"a trial": 1})
    assert [(it["input"], it["expected"]) for it in await cases(None)] == [("x", "X"), ("z", "Z")]
    await rig.client.feedback(y, 0, by="ann", expected="why")
    await rig.client.feedback(y, 0, by="bo", note="I agree.")
    assert [it["expected"] for it in await cases(None)] == ["X", "why", "Z"]
    for wrong, said in [
        ({"score": 5}, "score"),
        ({"round": 2}, "has no round 2"),
        ({"id": "none"}, "no task"),
    ]:
        with pytest.raises(RetinueError, match=said):
            await rig.client.feedback(**{"id": z, "score": 1, "by": "ann"} | wrong)


async def test_a_large_value_makes_no_case_but_a_field_named_stored_does(rig):
    await rig.serve('flow: [{tool: echo, input: {value: "{{ input }}"}}]')
    for input in ("x" * 100_000, {"stored": "in the attic"}):
        await (await rig.start(input)).result()
    cases = await rig.client.cases(team=rig.name)
    assert ([it["input"] for it in cases], cases.left_out) == (
        [{"stored": "in the attic"}],
        {"stored apart": 1},
    )


@pytest.mark.services
async def test_a_round_that_an_app_rates_bad_is_evaluated_with_its_earlier_messages(rig, model):
    model.script("a", "Hello, Ada.", "I do not know.", "Ada")
    await rig.serve("flow: [{agent: a}]")
    served = await Served.start(rig)
    token, other = await served.token("app"), await served.token("app", "other")
    id = (await served.ask("POST", "/api/conversations", token, json={"team": rig.name}))[1]["id"]
    rig.tasks.append(await rig.client.conversation(id))
    for text in ("I am Ada.", "Who am I?"):
        await served.ask("POST", f"/api/conversations/{id}/messages", token, json={"input": text})
    await rig.tasks[0].end()
    rating = {"score": 0, "round": 2, "expected": "Ada"}
    assert [
        (await served.ask("POST", f"/api/tasks/{id}/feedback", it, json=rating))[0] for it in (other, token)
    ] == [
        404,
        201,
    ]
    await rig.cli("tasks", "--team", rig.name, "--feedback", "bad", "--export", "cases.jsonl")
    ran = await rig.cli("eval", rig.name, "--cases", "cases.jsonl", "--json")
    assert orjson.loads(ran.stdout)["teams"][0]["accuracy"]["value"] == 1
    shown = [it["content"] for it in model.requests_of("a")[-1].body["messages"][1:]]
    assert shown == ["I am Ada.", "Hello, Ada.", "Who am I?"]


@pytest.mark.services
async def test_two_versions_take_turns_and_the_report_says_what_the_budget_left_out(rig, model):
    model.always("a", lambda it: it.input)
    for version in ("old", "new"):
        rig.write_other(
            version, f"team: {rig.name}\nagents: [{{name: a, instructions: {version}}}]\nflow: [{{agent: a}}]"
        )
    (rig.folder / "cases.csv").write_text("\n".join(["text,expected", *(f"w{n},w{n}" for n in range(10))]))
    options = ["old/", "new/", "--cases", "cases.csv", "--concurrency", 2, "--report", "r.html"]
    await rig.cli("eval", *options)
    order = "".join("o" if "old" in it.text else "n" for it in model.requests_of("a"))
    assert order == "oonnnnoooonnnnoooonn"
    linked = re.findall(r'href="http://[^/]+/tasks/([^"]+)"', (rig.folder / "r.html").read_text())
    assert sorted(linked) == sorted(await until(lambda: rig.column("tasks", "trace_id")))

    await rig.cli("eval", *options, "--concurrency", 1, "--tokens", 420)
    report = (rig.folder / "r.html").read_text()
    assert re.search(r"The figures leave out [1-9] of the 10 cases, because the budget ran out\.", report)


def test_a_team_is_called_faster_only_if_it_is_so_in_every_turn():
    def verdict(latency_of_turn):
        def scores(label, latencies):
            same = {"correct": True, "to_person": False, "status": "success", "tokens": 1, "cost_usd": 0}
            return [
                Score.model_construct(**same, turn=n // 8, latency_ms=latencies[n // 8]) for n in range(40)
            ]

        return " ".join(Comparison({"a": scores("a", latency_of_turn), "b": scores("b", [100] * 5)}).verdict)

    assert "faster" not in verdict([900, 101, 99, 101, 99])
    assert "b is faster" in verdict([900, 150, 150, 150, 150])
