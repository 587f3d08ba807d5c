"""Reads HTML and Word files as Markdown, with a section for each heading."""

import io
import re
import zipfile
from dataclasses import dataclass
from typing import Any

from retinue.documents.libraries import Unreadable, reading
from retinue.schemas.limits import DATA_FILE_BYTES, in_units

_NOT_SHOWN = ["head", "title", "script", "style", "template", "svg"]
# A parser replaces NUL wherever a page has one, so only a heading can begin with this.
_HEADING = re.compile("\0([1-6])([^\0]*)\0")


@dataclass(frozen=True)
class Section:
    headings: list[str]
    """Its own heading, after those above it. The text before the first heading has none."""
    text: str


def sections_of_html(content: bytes, encoding: str | None) -> list[Section]:
    with reading("HTML"):
        from bs4 import BeautifulSoup
        from bs4.dammit import EncodingDetector

        unmarked, marked = EncodingDetector.strip_byte_order_mark(content)
        declared = EncodingDetector.find_declared_encoding(unmarked, is_html=True)
        try:
            text = unmarked.decode(marked or encoding or declared or "utf-8")
        except UnicodeDecodeError as error:
            remedy = "save it as UTF-8, or name its encoding with --encoding"
            raise Unreadable(f"this is not {error.encoding.upper()} text; {remedy}") from None
        return _sections(BeautifulSoup(text.replace("\0", "\ufffd"), "html.parser"))


def sections_of_docx(content: bytes) -> list[Section]:
    with reading("a Word file"):
        import mammoth
        from bs4 import BeautifulSoup

        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(part.file_size for part in archive.infolist()) > DATA_FILE_BYTES:
                raise Unreadable(f"it unpacks to over {in_units(DATA_FILE_BYTES)}, which is the limit")
        converted = mammoth.convert_to_html(
            io.BytesIO(content),
            style_map="p[style-name='Title'] => h1:fresh",
            convert_image=mammoth.images.img_element(lambda _image: {}),
        )
        return _sections(BeautifulSoup(converted.value, "html.parser"))


def _sections(page: Any) -> list[Section]:
    from markdownify import MarkdownConverter

    title = " ".join(page.title.get_text().split()) if page.title else ""
    for element in page.find_all(_NOT_SHOWN):
        # A page may leave out `</head>`, and this parser then takes the body to be inside it.
        element.unwrap() if element.name == "head" else element.extract()
    for image in page.find_all("img"):
        image.replace_with(image.get("alt") or "")
    for heading in page.find_all(re.compile("^h[1-6]$")):
        # A heading inside a table's cell would cut the table in two.
        if not heading.find_parent("table") and (
            words := " ".join(heading.get_text().strip(" \n¶#").split())
        ):
            heading.replace_with(f"\0{heading.name[1]}{words}\0")
    converter = MarkdownConverter(escape_asterisks=False, escape_underscores=False, table_infer_header=True)
    first, *rest = _HEADING.split(converter.convert_soup(page))
    sections, above = [Section([title] if title else [], first.strip())], dict[str, str]()
    by_level = list(zip(rest[::3], rest[1::3], rest[2::3], strict=True))
    for place, (level, heading, text) in enumerate(by_level, 1):
        above = {higher: words for higher, words in above.items() if higher < level} | {level: heading}
        has_sections = place < len(by_level) and by_level[place][0] > level
        sections.append(Section(list(above.values()), text.strip() or ("" if has_sections else heading)))
    return [section for section in sections if section.text]
