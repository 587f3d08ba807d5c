"""Images. Only tools see an image's bytes. Everywhere else it is a small mapping that refers to them."""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import core_schema

IMAGE_SCHEMA = {
    "type": "object",
    "properties": {"image": {"type": "string"}, "stored": {"type": "string"}},
    "required": ["image", "stored"],
    "additionalProperties": False,
}

_MAGIC = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"RIFF....WEBP"}
_REFERENCE = re.compile(
    r'"image": ?"image/\w+", ?"stored": ?"([0-9a-f]{64})"|"stored": ?"([0-9a-f]{64})", ?"image"'
)


def media_type(content: bytes) -> str:
    if (
        kind := next((name for name, magic in _MAGIC.items() if re.match(magic, content, re.DOTALL)), None)
    ) is None:
        raise ValueError("this is not a PNG, JPEG, GIF or WebP image")
    return f"image/{kind}"


class Image:
    """An image, as a tool's parameter or result."""

    def __init__(self, content: bytes) -> None:
        self.media_type = media_type(content)
        self.content = content

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        written = core_schema.plain_serializer_function_ser_schema(cls.inline)
        return core_schema.no_info_plain_validator_function(cls._read, serialization=written)

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: Any) -> dict[str, Any]:
        return dict(IMAGE_SCHEMA)

    def inline(self) -> dict[str, str]:
        """The image as JSON with its bytes, which is how it passes between a tool and its worker."""
        return {"image": self.media_type, "base64": base64.b64encode(self.content).decode()}

    @classmethod
    def _read(cls, given: Any) -> "Image":
        match given:
            case Image():
                return given
            case {"image": str(), "base64": str() as text}:
                return cls(base64.b64decode(text))
        raise ValueError("this is not an image")


def images_in(text: str) -> list[str]:
    """The hashes of the images that a JSON text refers to."""
    return list(dict.fromkeys("".join(found) for found in _REFERENCE.findall(text)))


def image_mappings(data: Any, key: str) -> Iterator[dict[str, Any]]:
    """The image mappings inside `data` that have `key`, which is `stored` or `base64`."""
    if isinstance(data, dict) and data.keys() == {"image", key} and isinstance(data[key], str):
        yield data
    elif isinstance(data, dict | list):
        for part in data.values() if isinstance(data, dict) else data:
            yield from image_mappings(part, key)


def has_images(schema: Any) -> bool:
    return has_schema(schema, IMAGE_SCHEMA)


def has_schema(schema: Any, wanted: Mapping[str, Any]) -> bool:
    """Whether a JSON Schema has that of an image or a document anywhere in it, going by its required fields."""
    if isinstance(schema, dict) and schema.get("required") == wanted["required"]:
        return True
    parts = schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ()
    return any(has_schema(part, wanted) for part in parts)
