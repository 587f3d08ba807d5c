"""Reads the text of a PDF, page by page."""

import io
import unicodedata
from dataclasses import dataclass

from retinue.documents.libraries import Unreadable, reading

# A typesetter joins `fi` into one character, which no search for `file` would find.
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}


@dataclass(frozen=True)
class Page:
    number: int
    text: str
    is_blank: bool
    """Nothing is drawn on it. A page that has no text and is not blank is a scan or a picture."""


def pages_of(content: bytes) -> list[Page]:
    with reading("PDF"):
        from pypdf import PdfReader

        reader = PdfReader(io.BytesIO(content))
        # Many files are encrypted only to forbid printing, and open with an empty password.
        if reader.is_encrypted and not reader.decrypt(""):
            raise Unreadable("it needs a password; save a copy that has none")
        pages = []
        for number, page in enumerate(reader.pages, 1):
            text = _clean(page.extract_text())
            drawn = None if text else page.get_contents()
            is_blank = (
                not text and not (drawn is not None and len(drawn.get_data()) > 200) and not page.images
            )
            pages.append(Page(number, text, is_blank))
        return pages


def _clean(text: str) -> str:
    """A font with no table of its characters gives NULs and halves of characters, which become U+FFFD."""
    whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return whole.translate(_LIGATURES).replace("\0", "\ufffd").strip()
