import asyncio
import base64
import io
import os
import shutil

import PIL.Image
import pytest
from aiohttp import web

from retinue import RetinueError, load_team
from retinue.testing import Call


def png(side):
    PIL.Image.frombytes("L", (side, side), os.urandom(side * side)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def pictures(request):
    parts = [
        part for it in request.body["messages"] if isinstance(it["content"], list) for part in it["content"]
    ]
    return [base64.b64decode(it["image_url"]["url"].partition(",")[2]) for it in parts if "image_url" in it]


@pytest.mark.services
async def test_agents_and_tools_pass_images_by_reference(rig, model):
    given = await rig.client.put_image(content := png(400))
    model.script(
        "a",
        Call("halve", picture=given),
        {"best": given | {"stored": "0" * 64}},
        lambda it: f'{{"best": {next(m["content"] for m in it.body["messages"] if m["role"] == "tool")}}}',
    )
    tools = """
        from retinue import Image

        @tool(effect="idempotent")
        def halve(picture: Image) -> Image:
            return Image(picture.content[:100])
    """
    body = """
        input_schema: {photo: image}
        agents: [{name: a, vision: true, tools: [halve], output_schema: {best: image}}]
        flow: [{agent: a}]
    """
    envelope = await rig.run(body, {"photo": given}, tools)
    assert (await rig.client.get_image(envelope.data["best"]["stored"])).content == content[:100]
    assert [pictures(it) for it in model.requests[:2]] == [[content], [content, content[:100]]]
    assert sum(it.ByteSize() for it in await rig.history_events(envelope.trace_id)) < len(content)
    with pytest.raises(RetinueError, match="not a PNG"):
        await rig.client.put_image(b"<svg/>")


@pytest.mark.services
@pytest.mark.parametrize(("scores", "asks"), [([0.3, 0.9], False), ([0.1, 0.2, 0.3], True)])
async def test_the_illustrator_draws_again_below_the_threshold_and_then_asks(
    rig, model, run_team, monkeypatch, scores, asks
):
    prompts, drawn = [], []

    async def generate(request):
        prompts.append((await request.json())["prompt"])
        drawn.append(png(8))
        return web.json_response({"created": 0, "data": [{"b64_json": base64.b64encode(drawn[-1]).decode()}]})

    app = web.Application()
    app.router.add_post("/v1/images/generations", generate)
    await (runner := web.AppRunner(app)).setup()
    rig.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("IMAGE_URL", f"http://127.0.0.1:{runner.addresses[0][1]}/v1")
    model.script(
        "director", {"subject": "A fan", "style": "ink", "must_show": ["a rock"], "must_not_show": ["text"]}
    )
    model.script("critic", *({"score": it, "advice": "Redder."} for it in scores))
    holds = []
    envelope = await asyncio.to_thread(
        run_team, "examples/illustrator", "A fan", on_hold=lambda it: holds.append(it) or "approve"
    )
    assert (bool(holds), prompts[1].endswith("Leave out: text. Redder.")) == (asks, True)
    assert [pictures(it) for it in model.requests_of("critic")] == [[it] for it in drawn]
    assert (await rig.client.get_image(envelope.data["picture"]["stored"])).content == drawn[-1]


def test_the_illustrators_clip_variant_checks_and_names_models_that_fastembed_has(tmp_path):
    from fastembed import ImageEmbedding, TextEmbedding

    folder = shutil.copytree("examples/illustrator", tmp_path / "copy")
    text = (folder / "team.yaml").read_text().replace("{agent: critic,", "{id: critic, tool: image.clip,")
    (folder / "team.yaml").write_text(text)
    names = load_team(folder).tools["image.clip"].function.__globals__["CLIP"]
    for kind, name in zip((ImageEmbedding, TextEmbedding), names, strict=True):
        assert name in [it["model"] for it in kind.list_supported_models()]
