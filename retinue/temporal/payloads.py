"""Converts values to Temporal's payloads and back. The bytes are those of the SDK's converter for Pydantic."""

from typing import Any

from pydantic_core import to_json
from temporalio.api.common.v1 import Payload
from temporalio.contrib.pydantic import PydanticJSONPlainPayloadConverter
from temporalio.converter import (
    CompositePayloadConverter,
    DefaultPayloadConverter,
    JSONPlainPayloadConverter,
)


class _JsonConverter(PydanticJSONPlainPayloadConverter):
    def to_payload(self, value: Any) -> Payload:
        payload = Payload(data=to_json(value))
        # Protobuf's constructor would fill the map through Python code, which takes longer than the JSON does.
        payload.metadata["encoding"] = b"json/plain"
        return payload


_CONVERTERS = [
    _JsonConverter() if isinstance(converter, JSONPlainPayloadConverter) else converter
    for converter in DefaultPayloadConverter.default_encoding_payload_converters
]


class PayloadConverter(CompositePayloadConverter):
    """The SDK makes one for each run of a workflow. They share their parts, so a type's validator is built once."""

    def __init__(self) -> None:
        super().__init__(*_CONVERTERS)
