"""Reads HTML and Word files as Markdown, with a section for each heading."""

import io
import zipfile
from dataclasses import dataclass
from typing import Any

from retinue.documents.libraries import Unreadable, reading
from retinue.schemas.limits import DATA_FILE_BYTES, in_units


@dataclass(frozen=True)
class Section:
    headings: list[str]
    """Its own heading, after those above it. The text before the first heading has none."""
    text: str


def sections_of_html(content: bytes, encoding: str | None) -> list[Section]:
    with reading("HTML"):
        import webencodings
        from bs4 import BeautifulSoup
        from bs4.dammit import EncodingDetector

        unmarked, marked = EncodingDetector.strip_byte_order_mark(content)
        declared = EncodingDetector.find_declared_encoding(unmarked, is_html=True)
        # A browser takes `iso-8859-1` to mean cp1252, and `gb2312` to mean GBK.
        meant = webencodings.lookup(declared or "utf-8")
        try:
            text = unmarked.decode(marked or encoding or (meant.codec_info.name if meant else declared or ""))
        except UnicodeDecodeError as error:
            remedy = "save it as UTF-8, or name its encoding with --encoding"
            raise Unreadable(f"this is not {error.encoding.upper()} text; {remedy}") from None
        return _sections(BeautifulSoup(text.replace("\0", "\ufffd"), "lxml"))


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
        return _sections(BeautifulSoup(converted.value, "lxml"))


def _sections(page: Any) -> list[Section]:
    from retinue.documents.markdown import HEADING, markdown_of

    title = " ".join(page.title.get_text().split()) if page.title else ""
    first, *rest = HEADING.split(markdown_of(page))
    sections, above = [Section([title] if title else [], first.strip())], dict[str, str]()
    by_level = list(zip(rest[::3], rest[1::3], rest[2::3], strict=True))
    for place, (level, heading, text) in enumerate(by_level, 1):
        above = {higher: words for higher, words in above.items() if higher < level} | {level: heading}
        has_sections = place < len(by_level) and by_level[place][0] > level
        sections.append(Section(list(above.values()), text.strip() or ("" if has_sections else heading)))
    return [section for section in sections if section.text]
