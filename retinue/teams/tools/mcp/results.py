"""Turns the result of an MCP tool into data. An image becomes an `Image`, and no model is given base64."""

import base64
import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import orjson
from mcp import types

from retinue.schemas.limits import in_units
from retinue.schemas.values.image import Image

MORE_KEY = "_content"
"""Under this key, an agent gets what a result says beside its structured content."""

# Anything shorter could be ordinary text that happens to equal it.
_SHORTEST_BLOB = 16
_BLOCK_KEYS = {"type", "data", "blob", "uri", "mimeType", "annotations", "_meta"}


def data_of(result: types.CallToolResult, *, is_wrapped: bool, is_for_an_agent: bool) -> Any:
    """A step gets the structured content, in the shape of the tool's schema. An agent gets the rest as well."""
    reader = _Reader(is_for_an_agent)
    parts = [reader.part(it) for it in result.content]
    if (structured := result.structured_content) is None:
        texts = [it for it in parts if isinstance(it, str)]
        # Flows that were written for release 0.1.0 rely on a result with text being text.
        if len(texts) == len(parts) or (texts and not is_for_an_agent):
            return "\n".join(it if isinstance(it, str) else "[image]" for it in parts)
        return parts[0] if len(parts) == 1 else parts
    data = reader.structured(structured)
    if is_for_an_agent:
        _digest(structured, known := set[bytes]())
        if more := [
            part for block, part in zip(result.content, parts, strict=True) if _is_news(block, known)
        ]:
            return (data if isinstance(data, dict) else {"result": data}) | {MORE_KEY: more}
    return data.get("result") if is_wrapped and isinstance(data, dict) else data


def error_text_of(result: types.CallToolResult) -> str:
    texts = [it.text for it in result.content if isinstance(it, types.TextContent)]
    said = data_of(result, is_wrapped=False, is_for_an_agent=True)
    return "\n".join(texts) or (str(said) if said else "the server reports an error")


def without_binary_schemas(schema: Any) -> Any:
    """A result's schema, with no type where the data may be an `Image` in place of a block of base64."""
    if isinstance(schema, list):
        return list(map(without_binary_schemas, schema))
    if not isinstance(schema, dict):
        return schema
    fields = schema.get("properties")
    if isinstance(fields, dict) and "mimeType" in fields and fields.keys() & {"data", "blob"}:
        return {}
    return {key: without_binary_schemas(part) for key, part in schema.items()}


@dataclass
class _Reader:
    is_for_an_agent: bool
    _blobs: dict[str, Any] = field(default_factory=dict)
    """What stands for each text of base64 that the content has."""

    def part(self, block: types.ContentBlock) -> Any:
        match block:
            case types.TextContent(text=text):
                return text
            case types.EmbeddedResource(resource=types.TextResourceContents(uri=uri, text=text)):
                return f"{uri}\n{text}" if self.is_for_an_agent else text
            case types.ResourceLink(uri=uri, name=name, description=description):
                about = ": ".join(filter(None, [name, description]))
                return f"{uri} ({about})" if self.is_for_an_agent else str(uri)
            case types.EmbeddedResource(resource=types.BlobResourceContents() as file):
                return self._binary(file.blob, file.mime_type, str(file.uri))
            case types.ImageContent() | types.AudioContent():
                return self._binary(block.data, block.mime_type)
        return f"[{block.type}]"

    def structured(self, data: Any) -> Any:
        match data:
            case {"type": "image" | "audio", "mimeType": str() as kind, "data": str() as blob}:
                return self._replacing(data, "data", self._binary(blob, kind))
            case {"uri": str() as uri, "blob": str() as blob} if "mimeType" in data or blob in self._blobs:
                return self._replacing(data, "blob", self._binary(blob, data.get("mimeType"), uri))
            case str() if self.is_for_an_agent and len(data) >= _SHORTEST_BLOB:
                return self._blobs.get(data, data)
            case dict():
                return {key: self.structured(part) for key, part in data.items()}
            case list():
                return list(map(self.structured, data))
        return data

    def _replacing(self, block: dict[str, Any], key: str, read: Any) -> Any:
        """A step keeps the bytes of what is not an image, so that it can pass them to another tool."""
        if not (isinstance(read, Image) or self.is_for_an_agent):
            return block
        return read if block.keys() <= _BLOCK_KEYS else block | {key: read}

    def _binary(self, blob: str, media_type: str | None, uri: str = "") -> Any:
        if blob not in self._blobs:
            described = [uri, media_type or "binary data", in_units(len(blob) * 3 // 4)]
            self._blobs[blob] = (
                f"[{', '.join(filter(None, described))}: left out, since it is no text or image]"
            )
            with suppress(ValueError):
                self._blobs[blob] = Image(base64.b64decode(blob))
        return self._blobs[blob]


def _is_news(block: types.ContentBlock, known: set[bytes]) -> bool:
    """Whether a block says what the structured content does not. Most servers send that twice."""
    match block:
        case types.TextContent(text=text):
            with suppress(orjson.JSONDecodeError):
                if _digest(orjson.loads(text), set()) in known:
                    return False
            return bool(text.strip()) and _digest(text, set()) not in known
        case (
            types.ImageContent(data=said)
            | types.AudioContent(data=said)
            | types.EmbeddedResource(resource=types.BlobResourceContents(blob=said))
            | types.EmbeddedResource(resource=types.TextResourceContents(text=said))
        ):
            return _digest(said, set()) not in known
    return True


def _digest(data: Any, found: set[bytes]) -> bytes:
    """The digest of some data. It is added to `found`, with that of each value inside."""
    if isinstance(data, dict):
        described: Any = {key: _digest(data[key], found) for key in sorted(data)}
    else:
        described = [_digest(it, found) for it in data] if isinstance(data, list) else data
    found.add(digest := hashlib.sha256(repr(described).encode()).digest())
    return digest
