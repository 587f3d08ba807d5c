"""The protocol's own filesystem and `everything` servers, from npm. `make test` installs them."""

import base64
import json
import random
import sys
from pathlib import Path

import pytest
from rig import write_team

from retinue import RetinueError, load_team
from retinue.testing import Call

PROGRAMS = Path(sys.prefix, "mcp-servers/node_modules/.bin")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PROGRAMS.is_dir(), reason="npm has not installed them"),
]

PICTURE = b"\x89PNG" + random.Random(1).randbytes(24_000)
EVERYTHING = f"mcp: {{all: {{command: ['{PROGRAMS}/mcp-server-everything']}}}}\n"


def files(effects="{read_media_file: read}"):
    return f"mcp: {{files: {{command: ['{PROGRAMS}/mcp-server-filesystem', .], effects: {effects}}}}}\n"


def results_in(request):
    return [it["content"] for it in request.body["messages"] if it["role"] == "tool"]


async def test_an_agent_sees_an_image_as_one_and_gets_no_base64(rig, model):
    (rig.folder / "cat.png").write_bytes(PICTURE)
    (rig.folder / "cat.pdf").write_bytes(b"%PDF" + PICTURE)
    model.script("a", [Call("files.read_media_file", path=f"cat.{it}") for it in ("png", "pdf")], "A cat.")
    await rig.run(
        files() + "agents: [{name: a, vision: true, tools: [files.read_media_file]}]\nflow: [{agent: a}]"
    )
    picture, document = results_in(model.requests[1])
    assert (len(picture) < 200, len(document) < 300, "cat.pdf" in document) == (True, True, True)
    assert model.requests[1].text.count(base64.b64encode(PICTURE).decode()) == 1
    assert model.requests[1].body["messages"][-1]["content"][0]["type"] == "image_url"


async def test_a_step_passes_an_image_to_a_tool(rig):
    (rig.folder / "cat.png").write_bytes(PICTURE)
    tools = "from retinue import Image\n@tool(effect='read')\ndef size(picture: Image): return len(picture.content)"
    flow = (
        "flow: [{id: s, tool: files.read_media_file}, {tool: size, input: {picture: '{{ s.content[0] }}'}}]"
    )
    assert (await rig.run(files() + flow, "cat.png", tools)).data == len(PICTURE)


def test_check_suggests_effects_for_the_tools_in_use(tmp_path):
    grants = "[files.read_text_file, files.create_directory, files.move_file, files.read_media_file]"
    loaded = load_team(
        write_team(tmp_path, files() + f"agents: [{{name: a, tools: {grants}}}]\nflow: [{{agent: a}}]")
    )
    [advice] = [str(it) for it in loaded.warnings if "mcp_hints" in str(it)]
    assert "`effects: {read_text_file: read, create_directory: idempotent}`" in advice
    assert loaded.definition.tools["files.read_text_file"].effect == "write"


async def test_text_around_an_image_links_and_data_all_reach_the_agent(rig, model):
    tools = ["all.get-tiny-image", "all.get-resource-links", "all.get-structured-content"]
    model.script("a", [Call(tools[0]), Call(tools[1], count=1), Call(tools[2], location="Chicago")], "Seen.")
    await rig.run(EVERYTHING + f"agents: [{{name: a, tools: {json.dumps(tools)}}}]\nflow: [{{agent: a}}]")
    around, links, weather = results_in(model.requests[1])
    assert [type(it) for it in json.loads(around)] == [str, dict, str]
    assert "Resource 1" in links
    assert json.loads(weather).keys() == {"temperature", "conditions", "humidity"}


@pytest.mark.services
async def test_a_form_is_a_question_whose_answer_outlasts_the_worker(rig):
    rig.write(EVERYTHING + "flow: [{tool: all.trigger-elicitation-request}]")
    [worker] = await rig.spawn_workers(1)
    hold = await rig.hold(await rig.start())
    assert (hold.kind, "name: Your full, legal name" in hold.summary) == ("question", True)
    worker.kill()
    await rig.spawn_workers(1)
    with pytest.raises(RetinueError, match="name"):
        await rig.answer(hold, "resolve", data={"integer": 7})
    await rig.answer(hold, "resolve", data={"name": "Ann", "integer": 7})
    said = (await rig.result()).data
    assert ("Name: Ann" in said, "Favorite Integer: 7" in said) == (True, True)
    assert await rig.column("holds", "kind") == ["question"]
