"""What a step and an agent get of a result."""

import base64

import pytest
from mcp import types

from retinue import Image
from retinue.teams.tools.mcp.results import data_of

PNG = base64.b64encode(b"\x89PNG" + b"x" * 30).decode()
WAV = {"type": "audio", "mimeType": "audio/wav", "data": base64.b64encode(b"RIFF" + b"x" * 29).decode()}
COMMIT = {"uri": "repo://a.py", "blob": "0123456789abcdef" * 2, "author": "ann"}
LEFT_OUT = "[audio/wav, 33 bytes: left out, since it is no text or image]"


def text(said):
    return {"type": "text", "text": said}


def read(content, structured, is_for_an_agent):
    result = types.CallToolResult.model_validate({"content": content, "structuredContent": structured})
    return data_of(result, is_wrapped=list(structured or ()) == ["result"], is_for_an_agent=is_for_an_agent)


@pytest.mark.parametrize(
    ("content", "structured", "for_a_step", "for_an_agent"),
    [
        ([text('{\n "b": 2, "a": 1}')], {"a": 1, "b": 2}, {"a": 1, "b": 2}, {"a": 1, "b": 2}),
        ([text("1"), text("x")], {"result": [1, "x"]}, [1, "x"], [1, "x"]),
        ([text("It is stale.")], {"a": 1}, {"a": 1}, {"a": 1, "_content": ["It is stale."]}),
        ([text("It is stale.")], {"result": 5}, 5, {"result": 5, "_content": ["It is stale."]}),
        ([text("Listen."), WAV], None, f"Listen.\n{LEFT_OUT}", f"Listen.\n{LEFT_OUT}"),
        ([WAV], {"sound": WAV}, {"sound": WAV}, {"sound": LEFT_OUT}),
        ([WAV], {"sound": WAV["data"]}, {"sound": WAV["data"]}, {"sound": LEFT_OUT}),
        (
            [],
            {"sound": WAV | {"by": "ann"}},
            {"sound": WAV | {"by": "ann"}},
            {"sound": WAV | {"by": "ann", "data": LEFT_OUT}},
        ),
        ([], COMMIT, COMMIT, COMMIT),
        ([], None, "", ""),
    ],
)
def test_a_step_keeps_the_schemas_shape_and_an_agent_gets_everything_once(
    content, structured, for_a_step, for_an_agent
):
    assert (read(content, structured, False), read(content, structured, True)) == (for_a_step, for_an_agent)


def test_an_image_beside_structured_content_reaches_the_agent():
    [picture] = read([{"type": "image", "mimeType": "image/png", "data": PNG}], {"a": 1}, True)["_content"]
    assert (type(picture), picture.content) == (Image, base64.b64decode(PNG))


def test_a_steps_result_with_text_stays_text_and_a_lone_image_is_an_image():
    picture = {"type": "image", "mimeType": "image/png", "data": PNG}
    assert (read([text("Saved."), picture], None, False), type(read([picture], None, False))) == (
        "Saved.\n[image]",
        Image,
    )
