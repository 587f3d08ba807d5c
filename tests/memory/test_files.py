"""The entries that PDF, Word, HTML and Excel files give."""

import sys

import openpyxl
import pytest
from papers import SCAN, pdf, word

from retinue import load_team
from retinue.memory.embedders import Embedder, EmbedderError
from retinue.memory.files import read_files


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (file := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_files({file: "source"})

    return read


def entries(files):
    return [(it.key, it.heading, it.text) for it in files.drafts.values()]


def test_a_pdf_gives_an_entry_for_each_page_and_names_the_pages_that_are_pictures(read):
    files = read("manual.PDF", pdf("Open the lid.", "", SCAN, "Pull the lever.", password=""))
    assert entries(files) == [
        ("manual.PDF#page=1", "manual, page 1", "Open the lid."),
        ("manual.PDF#page=4", "manual, page 4", "Pull the lever."),
    ]
    assert (files.problems, files.left_out[0].endswith("may be scans: 3")) == ([], True)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.pdf", pdf(SCAN), "it has no text, so it may be a scan"),
        ("a.pdf", pdf("Secret.", password="x"), "it needs a password"),
        ("a.pdf", pdf("Cut.")[:300], "it cannot be read as PDF"),
        ("a.docx", b"text", "it cannot be read as a Word file"),
        ("a.html", "<p>café</p>".encode("cp1252"), "this is not UTF-8 text"),
        ("a.html", "<script>draw()</script>", "it has no text"),
        ("a.csv", "id,text\n1.23457E+11,Hello", "a spreadsheet has dropped its digits"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_be_read_is_reported_and_keeps_its_earlier_entries(read, name, content, said):
    files = read(name, content)
    assert (files.drafts, files.incomplete, said in files.problems[0]) == ({}, {name}, True), files.problems


def test_without_the_extra_a_document_is_named_and_keeps_its_earlier_entries(read, monkeypatch):
    content = pdf("Hello.")
    monkeypatch.setitem(sys.modules, "pypdf", None)
    files = read("a.pdf", content)
    assert (files.problems, files.incomplete, "retinue[documents]" in files.left_out[0]) == (
        [],
        {"a.pdf"},
        True,
    )


def test_a_word_file_gives_an_entry_for_each_heading(read):
    paragraphs = ["For staff.", "# Refunds", "## Limits", "Up to 5 * 20 EUR.", "# Returns", "## Limits"]
    assert entries(read("rules.docx", word(*paragraphs, table=[["Item", "Days"], ["TV", "30"]]))) == [
        ("rules.docx#rules", "rules", "For staff."),
        ("rules.docx#Limits", "Refunds > Limits", "Up to 5 * 20 EUR."),
        ("rules.docx#Limits #2", "Returns > Limits", "| Item | Days |\n| --- | --- |\n| TV | 30 |"),
    ]


def test_a_page_gives_what_a_reader_sees_in_the_encoding_that_it_declares(read):
    page = """<head><meta charset="gb2312"><title>Help</title><style>p {}</style><body>Welcome.
        <h1>退款 <a href="#r">¶</a></h1><script>x = "<h2>"</script><p>七天 &amp; <img alt="a box" src="data:AAAA">
        <pre># no heading</pre>"""
    assert entries(read("help.htm", page.replace("¶", "&para;").encode("gb2312"))) == [
        ("help.htm#Help", "Help", "Welcome."),
        ("help.htm#退款", "退款", "七天 & a box\n\n```\n# no heading\n```"),
    ]


def test_a_workbook_gives_the_rows_of_each_visible_sheet(tmp_path):
    book = openpyxl.Workbook()
    for name in ("EU", "US", "Old"):
        (sheet := book.create_sheet(name)).append(["ID", "Text", "Price"])
        sheet.append([1, f"Sold in {name}.", 2.5])
    book["Sheet"].append(["Please read this before you change anything!"])
    book["Old"].sheet_state = "hidden"
    book.save(file := tmp_path / "faq.xlsx")
    files = read_files({file: "source"})
    assert {key: it.data["price"] for key, it in files.drafts.items()} == {
        "faq.xlsx#EU/1": 2.5,
        "faq.xlsx#US/1": 2.5,
    }
    assert files.left_out == [f"{file}[Old]: the whole sheet, which is hidden"]


@pytest.mark.services
async def test_a_hit_has_its_page_and_a_page_that_has_left_the_file_is_removed(rig):
    await rig.enter_async_context(rig.client.worker())
    memory = await rig.client.memory(rig.write("flow: [{tool: knowledge.search}]"))
    (file := rig.folder / "manual.pdf").write_bytes(
        pdf("The garden has roses.", "The red lever resets the boiler.")
    )
    await memory.add(file)
    hit, *_ = await memory.search("heating is broken")
    assert (hit.heading, hit.data) == ("manual, page 2", {"page": 2})
    file.write_bytes(pdf(SCAN))
    assert (await memory.add(file)).kept == 2
    file.write_bytes(pdf("The garden has roses."))
    assert (await memory.add(file)).removed == 1


async def test_an_embedder_of_sentence_transformers_has_its_own_index_and_names_its_extra(rig, monkeypatch):
    def embedder(name):
        team = load_team(rig.write(f"memory: {{embedder: '{name}'}}\nflow: [{{tool: knowledge.search}}]"))
        return Embedder(team.definition.embedding, rig.folder)

    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert embedder("local:a/b").id != embedder("sentence-transformers:a/b").id
    with pytest.raises(EmbedderError, match=r"retinue\[sentence-transformers]"):
        await embedder("sentence-transformers:a/b").vectors(["你好"])


@pytest.mark.parametrize(
    ("page", "text"),
    [
        (
            "$25<sup>1</sup>, not <strike>35</strike><p hidden>9<p style='display: none'>8",
            "$25^1^, not ~~35~~",
        ),
        ("<ol start=3><li><h3>C#</h3>Go<li>Stop</ol>", "3. C#\n   Go\n4. Stop"),
        (
            "<table><tr><td rowspan=2>EU<td>A|B<td>1<tr><td colspan=2>Pro</table>",
            "| EU | A\\|B | 1 |\n| --- | --- | --- |\n| EU | Pro | Pro |",
        ),
        (b"<meta charset=iso-8859-1><p>\x805", "€5"),
        ("<p>x" * 2000, "\n\n".join("x" * 2000)),
    ],
    ids=range(5),
)
def test_a_page_keeps_its_meaning(read, page, text):
    assert entries(read("a.html", page)) == [("a.html#a", "a", text)]
