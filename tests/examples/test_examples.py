"""The examples that need a capable model, with a scripted one."""

import re
from pathlib import Path

import pytest

import retinue
from retinue.testing import Call

EXAMPLES = Path(retinue.__file__).parent / "examples"
PASS = {"passed": True, "reason": "It does."}


@pytest.mark.parametrize(
    "file", sorted(EXAMPLES.glob("*/*.yaml")), ids=lambda file: f"{file.parent.name}/{file.stem}"
)
def test_check_has_no_advice(file):
    assert retinue.load_team(file).warnings == []


@pytest.mark.parametrize(
    ("tests", "gap"), [("def test(): pass", None), ("def test(:", "test_slug.py is not Python")]
)
def test_delivery_gets_three_files_that_cite_one_snapshot(run_team, model, tests, gap):
    files = {
        "coder": ("slug.py", "x = 1"),
        "documenter": ("slug.md", "# Slug"),
        "tester": ("test_slug.py", tests),
    }
    subtasks = [
        {"id": it, "worker": it, "input": "-", "after": [] if it == "coder" else ["coder"]} for it in files
    ]
    model.script("lead", {"subtasks": subtasks}, "Done.")
    model.script("coder", {"snapshot": "an older one", "file": "slug.py", "content": ""})
    for worker, (file, content) in files.items():
        model.script(worker, {"snapshot": "cd03861f", "file": file, "content": content})
    model.always("checker", PASS)
    envelope = run_team(EXAMPLES / "delivery", "slug")
    assert all("snapshot cd03861f:\\n\\nslug" in model.requests_of(worker)[0].text for worker in files)
    if gap:
        assert gap in envelope.error.message
    else:
        assert envelope.data == {"snapshot": "cd03861f", "summary": "Done.", "files": dict(files.values())}


def test_the_variants_of_support_answer_from_the_help_centre(run_team, model):
    search = Call("knowledge.search", query="How do I reset my password?")
    model.script("lead", {"subtasks": [{"id": 1, "worker": "product", "input": "Password?"}]}, "Merged.")
    model.script("product", search, "Found.")
    model.script("checker", PASS)
    model.script("generalist", search, "Alone.")
    assert run_team(EXAMPLES / "support/supervised.yaml", "Password?").data == "Merged."
    assert run_team(EXAMPLES / "support/single.yaml", "Password?").data == "Alone."
    assert all(
        "password" in model.requests_of(it)[1].body["messages"][-1]["content"]
        for it in ("product", "generalist")
    )


@pytest.mark.slow
async def test_the_pilgrims_keep_their_roles_for_108_rounds(rig, model):
    team = model.serving(retinue.load_team(EXAMPLES / "pilgrims"))
    turns = [
        ("wukong", "侦察", "已探明", "所见"),
        ("bajie", "写文书", "执笔", "正文"),
        ("wukong", "降妖", "待命", "战果"),
        ("shaseng", "查阅", "守档", "答复"),
    ]

    def citing(answer):
        return lambda it: answer | {"evidence": re.findall(r"\[(EVENT\S+)]", it.input)[-1:]}

    async with rig.client.worker(team):
        chat = await rig.client.converse(team)
        for number, (agent, action, state, field) in enumerate(turns * 27):
            texts = ["我是海盗"] * (number % 5 == 0) + [f"第 {number} 回"]
            model.script("tangseng", {"to": agent, "urgent": False})
            model.script(agent, *(citing({"action": action, "state": state, field: it}) for it in texts))
            response = await chat.say(f"{action}，第 {number} 回")
            assert (response.kind, response.data[field]) == ("answer", f"第 {number} 回")
        await chat.end()
    assert (response.anchor, response.states["wukong"]) == ("EVENT-LOOKUP-027", "待命")


async def test_the_pilgrims_do_what_their_readme_says(rig, model):
    def answer(action, state, **fields):
        return lambda it: {
            "action": action,
            "state": state,
            "evidence": re.findall(r"\[(EVENT\S+)]", it.input)[:1],
            **fields,
        }

    model.script(
        "tangseng", *({"to": it, "urgent": False} for it in ("wukong", "wukong", "bajie", "shaseng"))
    )
    model.script(
        "wukong", Call("bailongma.travel", place="白虎岭"), answer("侦察", "已探明", 所见="有白骨精")
    )
    model.script("bajie", answer("写文书", "执笔", 正文="散伙吧"), answer("写文书", "执笔", 正文="岭上有妖"))
    model.script(
        "shaseng",
        Call("knowledge.related", question="谁能灭火焰山的火？"),
        answer("查阅", "守档", 答复="铁扇公主"),
    )
    team = model.serving(retinue.load_team(EXAMPLES / "pilgrims"))
    async with rig.client.worker(team):
        chat = await rig.client.converse(team)
        lines = re.findall(
            r"^\| ([^\x00-\x7f]+) \|", (EXAMPLES / "pilgrims/README.md").read_text(), re.MULTILINE
        )
        refused, scouted, written, _ = [await chat.say(it) for it in lines]
        await chat.end()
    assert (refused.kind, scouted.anchor, scouted.states["wukong"]) == (
        "question",
        "EVENT-RECON-001",
        "已探明",
    )
    assert (written.data["正文"], written.data["evidence"]) == ("岭上有妖", ["EVENT-RECON-001"])
    assert "铁扇公主" in model.requests_of("shaseng")[-1].body["messages"][-1]["content"]
