"""The trace masks a secret, and says which model calls were sent it."""

import pytest
from served import Served

from retinue.schemas.secrets import MASKED, SECRETS_SENT
from retinue.testing import Call

TOKEN = "tok-0123456789"
TOOLS = """
@tool(effect="read")
def login(token: str) -> str:
    return "welcome"

@tool(effect="read")
def whoami(token: str) -> str:
    return f"the owner of {token}"

@tool(effect="read", sensitive=True)
def vault() -> str:
    return "hunter2"
"""
TEAM = """
sensitive: [input.token]
agents:
  - name: a
    instructions: "%s"
    tools: [{tool: login, bind: &token {token: input.token}}, {tool: whoami, bind: *token}, vault]
flow: [{agent: a, input: "%s"}]
"""


def model_calls(span):
    return (
        [span]
        if span.kind == "model_call"
        else [call for child in span.children for call in model_calls(child)]
    )


@pytest.mark.parametrize(
    ("instructions", "given", "tool", "expected"),
    [
        ("", "{{ input }}", "login", [True, True, True]),
        ("Use {{ input.token }}.", "Go.", "login", [True, True, True]),
        ("", "Go.", "whoami", [False, True, True]),
        ("", "Go.", "vault", [False, True, True]),
        ("", "Go.", "login", [False, False, False]),
        ("", f"Is {MASKED} a word? {{{{ {{'token': none}} }}}}", "login", [False, False, False]),
    ],
)
async def test_just_the_calls_that_had_a_secret_are_marked(
    restless, model, instructions, given, tool, expected
):
    rig = restless
    model.script("a", Call(tool), Call("login"), "Done.")
    id = (await rig.run(TEAM % (instructions, given), {"token": TOKEN}, TOOLS)).trace_id
    assert [TOKEN in request.text or "hunter2" in request.text for request in model.requests] == expected
    calls, spans = await rig.client.prompts(id), model_calls(await rig.client.trace(id))
    assert [call["secrets_sent"] for call in calls] == [span.secrets_sent for span in spans] == expected
    assert TOKEN not in str(calls)


@pytest.mark.services
async def test_the_command_and_the_console_say_so(rig, model):
    model.script("a", "Done.")
    id = (await rig.run(TEAM % ("", "{{ input }}"), {"token": TOKEN}, TOOLS)).trace_id
    served = await Served.start(rig)
    _, page = await served.ask("GET", f"/tasks/{id}", await served.token("viewer"))
    printed = [(await rig.cli("trace", id, *flags)).stdout for flags in ([], ["--prompts"])]
    for text in (page, *printed):
        assert (SECRETS_SENT in " ".join(text.split()), TOKEN in text) == (True, False)
