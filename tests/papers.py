"""Makes small PDF and Word files."""

import io

import docx
from pypdf import PdfWriter
from pypdf.generic import ContentStream, DictionaryObject, NameObject

SCAN = object()


def pdf(*pages, password=None):
    """Each page is its text, an empty text for a blank one, or `SCAN` for a picture."""

    def dictionary(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = PdfWriter()
    font = dictionary(
        Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica")
    )
    for text in pages:
        page, drawing = writer.add_blank_page(595, 842), ContentStream(None, writer)
        page[NameObject("/Resources")] = dictionary(Font=dictionary(F1=font))
        picture = "q 595 0 0 842 0 0 cm BI /W 2 /H 1 /CS /G /BPC 8 ID ab EI Q"
        drawing.set_data((picture if text is SCAN else f"BT /F1 12 Tf 72 720 Td ({text}) Tj ET").encode())
        page.replace_contents(drawing)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(file := io.BytesIO())
    return file.getvalue()


def word(*paragraphs, table=()):
    """A paragraph that starts with `#` is a heading."""
    document = docx.Document()
    for text in paragraphs:
        marks, _, words = text.partition(" ")
        document.add_heading(words, len(marks)) if text.startswith("#") else document.add_paragraph(text)
    if table:
        for row, texts in zip(document.add_table(len(table), len(table[0])).rows, table, strict=True):
            for cell, text in zip(row.cells, texts, strict=True):
                cell.text = text
    document.save(file := io.BytesIO())
    return file.getvalue()
