"""References to documents. As with an image, only tools and the worker see a document's bytes."""

import re
from collections.abc import Iterator
from typing import Any, Final, Literal

from pydantic import Field, ValidationError

from retinue.schemas.base import Frozen, omitted
from retinue.schemas.values.image import has_schema

PDF: Final = "application/pdf"
TEXT: Final = "text/plain"

DOCUMENT_SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "document": {"type": "string"},
        "stored": {"type": "string"},
        "pages": {"type": "integer"},
        "text_bytes": {"type": "integer"},
    },
    "required": ["document", "stored", "pages", "text_bytes"],
    "additionalProperties": False,
}

# A provider shows its model each page of a PDF as a picture, beside the text, and most count under 2,000.
_PAGE_TOKENS = 3000
# The words around a document's text.
_FRAME_BYTES = 300
_FLAT_MAPPING = re.compile(r"\{[^{}]{100,250}\}")


class DocumentReference(Frozen):
    """It has the document's size, so that a workflow can reserve tokens for it. The worker checks that size."""

    document: Literal["application/pdf", "text/plain"]
    stored: str = Field(pattern="^[0-9a-f]{64}$")
    pages: int = Field(ge=0)
    text_bytes: int = Field(ge=0)


class Attachment(Frozen):
    """A document in a message."""

    reference: DocumentReference
    as_file: bool = omitted(False)
    """An agent with `vision` gets the PDF itself. Any other gets the text."""

    @property
    def size_bytes(self) -> int:
        """An upper bound on its tokens."""
        pictures = self.reference.pages * _PAGE_TOKENS if self.as_file else 0
        return self.reference.text_bytes + _FRAME_BYTES + pictures


def attachments_in(text: str, *, has_vision: bool) -> list[Attachment]:
    """The documents that a JSON text refers to."""
    found = {}
    for mapping in _FLAT_MAPPING.findall(text) if '"text_bytes"' in text else ():
        try:
            reference = DocumentReference.model_validate_json(mapping)
        except ValidationError:
            continue
        found[reference] = Attachment(reference=reference, as_file=has_vision and reference.document == PDF)
    return list(found.values())


def document_mappings(data: Any, key: Literal["stored", "base64"]) -> Iterator[dict[str, Any]]:
    """The documents inside `data`: those that are references, or those that have their bytes."""
    others = {"pages", "text_bytes" if key == "stored" else "text"}
    is_one = isinstance(data, dict) and "document" in data and data.keys() - others == {"document", key}
    if is_one and data["document"] in (PDF, TEXT) and isinstance(data[key], str):
        yield data
    elif isinstance(data, dict | list):
        for part in data.values() if isinstance(data, dict) else data:
            yield from document_mappings(part, key)


def has_documents(schema: Any) -> bool:
    return has_schema(schema, DOCUMENT_SCHEMA)
