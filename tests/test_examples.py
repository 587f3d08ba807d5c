"""The examples that need a capable model, with a scripted one."""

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
