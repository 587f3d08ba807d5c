"""A PDF or a text file, as a tool takes and returns it."""

import base64
import json
from typing import Any

from pydantic_core import core_schema

from retinue.documents.pdf import pages_of
from retinue.schemas.limits import DOCUMENT_BYTES, in_units
from retinue.schemas.values.document import DOCUMENT_SCHEMA, PDF, TEXT


class Document:
    """A PDF or a text file, as a tool's parameter or result. `text` is what could be read of it."""

    def __init__(self, content: bytes | str) -> None:
        self.content = content.encode() if isinstance(content, str) else content
        if len(self.content) > DOCUMENT_BYTES:
            raise ValueError(f"the document is over {in_units(DOCUMENT_BYTES)}, which is the limit")
        self.pages = 0
        if isinstance(content, bytes) and content.lstrip().startswith(b"%PDF-"):
            pages = pages_of(content)
            self.media_type, self.pages = PDF, len(pages)
            texts = [f"[Page {it.number}]\n{it.text or '[This page has no text.]'}" for it in pages]
            self.text = "\n\n".join(texts) if any(page.text for page in pages) else ""
        else:
            self.media_type, self.text = TEXT, _text_of(self.content)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        written = core_schema.plain_serializer_function_ser_schema(cls.inline)
        return core_schema.no_info_plain_validator_function(cls.from_inline, serialization=written)

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: Any) -> dict[str, Any]:
        return dict(DOCUMENT_SCHEMA)

    def inline(self) -> dict[str, Any]:
        """The document as JSON with its bytes, which is how it is stored, and how it passes to and from a tool."""
        inline = {"document": self.media_type, "base64": base64.b64encode(self.content).decode()}
        return inline | ({"text": self.text, "pages": self.pages} if self.media_type == PDF else {})

    @classmethod
    def from_inline(cls, given: Any) -> "Document":
        """Rebuild a document from the JSON that `inline` returns. Raises `ValueError` for anything else."""
        match given:
            case Document():
                return given
            case {"document": "application/pdf", "base64": str(), "text": str(), "pages": int()}:
                # A PDF is read only once, so that no worker needs the library, and all see the same text.
                document = cls.__new__(cls)
                document.content, document.media_type = base64.b64decode(given["base64"]), PDF
                document.text, document.pages = given["text"], given["pages"]
                return document
            case {"document": "text/plain", "base64": str()}:
                document = cls("")
                document.content = base64.b64decode(given["base64"])
                document.text = _text_of(document.content)
                return document
        raise ValueError("this is not a document")


def _text_of(content: bytes) -> str:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError("this is neither a PDF nor UTF-8 text; save it as one of those")
    return text
