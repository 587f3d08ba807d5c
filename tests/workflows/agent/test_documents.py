"""PDFs and text files in a task's input, in a conversation, and to and from tools."""

import base64
import json

import pytest
from papers import SCAN, pdf

from retinue import RetinueError
from retinue.testing import Call, Reply

INVOICE = pdf("Invoice 7781.", "The total is 250 EUR.")
TOOLS = """
from retinue import Document

@tool(effect="read")
def shout(file: Document) -> Document:
    return Document(f"{file.pages} pages: {file.text.upper()}")
"""


def files(request):
    parts = [
        part for it in request.body["messages"] if isinstance(it["content"], list) for part in it["content"]
    ]
    return [base64.b64decode(it["file"]["file_data"].partition(",")[2]) for it in parts if "file" in it]


@pytest.mark.services
async def test_an_agent_gets_a_documents_text_or_with_vision_the_file_and_the_history_has_neither(rig, model):
    (rig.folder / "invoice.pdf").write_bytes(INVOICE)
    given = json.loads((await rig.cli("document", "put", "invoice.pdf")).stdout)
    model.always("a", "read")
    model.always("b", "seen")
    body = "input_schema: {file: document}\nagents: [{name: a}, {name: b, vision: true}]\n"
    envelope = await rig.run(body + "flow: [{agent: a}, {agent: b, input: '{{ input }}'}]", {"file": given})
    plain, seeing = model.requests
    assert ("[Page 2]\nThe total is 250 EUR." in plain.input, files(plain)) == (True, [])
    assert ("250 EUR" in seeing.input, files(seeing)) == (False, [INVOICE])
    assert not any(b"250 EUR" in it.SerializeToString() for it in await rig.history_events(envelope.trace_id))
    await rig.cli("document", "get", given["stored"], "copy.pdf")
    assert (rig.folder / "copy.pdf").read_bytes() == INVOICE
    assert "retinue document put" in (await rig.cli("run", ".", "@invoice.pdf")).stderr


async def test_tools_take_and_return_documents_and_an_answer_names_only_one_that_was_given(rig, model):
    given = await rig.client.put_document(INVOICE)

    def result(request):
        return next(it["content"] for it in request.body["messages"] if it["role"] == "tool")

    model.script(
        "a",
        Call("shout", file=given),
        {"best": given | {"stored": "0" * 64}},
        lambda it: {"best": json.loads(result(it).partition("\n")[0])},
    )
    body = "agents: [{name: a, tools: [shout], output_schema: {best: document}}]\nflow: [{agent: a}]"
    envelope = await rig.run(body, given, TOOLS)
    assert "2 pages: [PAGE 1]\nINVOICE 7781." in result(model.requests[1])
    assert "a document that you were not given" in model.requests[2].text
    assert (await rig.client.get_document(envelope.data["best"]["stored"])).text.startswith("2 pages")


async def test_a_document_stays_in_a_conversation(rig, model):
    model.always("a", "ok")
    await rig.serve("flow: [{agent: a}]")
    rig.tasks.append(chat := await rig.client.converse(rig.name))
    await chat.say(
        {"text": "Read this.", "file": await rig.client.put_document("The code is 4711.".encode("utf-16"))}
    )
    await chat.say("What was the code?")
    assert [it.text.count("The code is 4711.") for it in model.requests] == [1, 1]


async def test_a_document_beside_a_large_input_is_shown(rig, model):
    model.always("a", "ok")
    given = {"notes": "x " * 50_000, "file": await rig.client.put_document("The code is 4711.")}
    await rig.run("input_schema: {notes: string, file: document}\nflow: [{agent: a}]", given)
    assert "The code is 4711." in model.requests[0].input


async def test_a_documents_size_is_reserved_and_cannot_be_understated(rig, model):
    model.always("a", Reply("ok", tokens=(30_000, 1)))
    given = await rig.client.put_document("word " * 20_000)
    envelope = await rig.run("on_failure: fail\nbudget: {tokens: 20000}\nflow: [{agent: a}]", given)
    assert envelope.error.code == "budget_exceeded"
    envelope = await (await rig.start(given | {"text_bytes": 5})).result()
    assert ("was altered" in envelope.error.message, model.requests) == (True, [])


async def test_a_scan_is_reported_and_what_is_no_document_is_refused(rig, model):
    model.always("a", "ok")
    envelope = await rig.run("flow: [{agent: a}]", await rig.client.put_document(pdf(SCAN)))
    assert ("has no text" in envelope.meta.warnings[0], "It may be a scan" in model.requests[0].input) == (
        True,
        True,
    )
    for content, said in [(b"PK\x03\x04\xff\0", "neither a PDF nor UTF-8"), (b"x" * 11 * 2**20, "the limit")]:
        with pytest.raises(RetinueError, match=said):
            await rig.client.put_document(content)
