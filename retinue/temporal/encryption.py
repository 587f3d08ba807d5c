"""Encrypts what Temporal keeps, through its codec interface, and large values that may hold a secret."""

import base64
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from retinue.schemas.errors import RetinueError

if TYPE_CHECKING:
    from temporalio.converter import DataConverter

ENCODING = b"binary/encrypted"
NO_KEY = "Temporal's payloads are encrypted; set RETINUE_PAYLOAD_KEY"

_NONCE_BYTES = 12
_SHORTEST_KEY = 32


def data_converter(keys: Sequence[str] = ()) -> "DataConverter":
    """For a Temporal client. With AES-256-GCM under the first key, if there is one; any of them decrypts."""
    from temporalio.api.common.v1 import Payload
    from temporalio.converter import DataConverter, DefaultFailureConverterWithEncodedAttributes, PayloadCodec

    from retinue.temporal.payloads import PayloadConverter

    if not keys:
        return DataConverter(payload_converter_class=PayloadConverter)
    if min(map(len, keys)) < _SHORTEST_KEY:
        raise RetinueError(
            f"RETINUE_PAYLOAD_KEY needs {_SHORTEST_KEY} random characters; try: openssl rand -hex 32"
        )
    ciphers = {_id_of(key): AESGCM(hashlib.sha256(key.encode()).digest()) for key in keys}
    own = _id_of(keys[0])

    def encrypted(payload: Payload) -> Payload:
        nonce = os.urandom(_NONCE_BYTES)
        data = nonce + ciphers[own].encrypt(nonce, payload.SerializeToString(), None)
        return Payload(metadata={"encoding": ENCODING, "encryption-key-id": own}, data=data)

    def decrypted(payload: Payload) -> Payload:
        if payload.metadata.get("encoding") != ENCODING:
            return payload
        try:
            cipher = ciphers[payload.metadata.get("encryption-key-id", b"")]
            return Payload.FromString(
                cipher.decrypt(payload.data[:_NONCE_BYTES], payload.data[_NONCE_BYTES:], None)
            )
        except (KeyError, InvalidTag):
            raise RetinueError(
                "a task is encrypted with another key; add it to RETINUE_PAYLOAD_KEY"
            ) from None

    class Codec(PayloadCodec):
        async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
            return list(map(encrypted, payloads))

        async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
            return list(map(decrypted, payloads))

    return DataConverter(
        payload_converter_class=PayloadConverter,
        payload_codec=Codec(),
        failure_converter_class=DefaultFailureConverterWithEncodedAttributes,
    )


def sealed(plain: bytes) -> tuple[bytes, str]:
    """The text to store, and its key. The key derives from the content, so equal values stay equal."""
    key = hashlib.sha256(b"retinue value " + plain).digest()
    return base64.b64encode(AESGCM(key).encrypt(bytes(_NONCE_BYTES), plain, None)), key.hex()


def unsealed(stored: bytes, key: str) -> bytes:
    return AESGCM(bytes.fromhex(key)).decrypt(bytes(_NONCE_BYTES), base64.b64decode(stored), None)


def _id_of(key: str) -> bytes:
    return hashlib.sha256(f"retinue key {key}".encode()).hexdigest()[:8].encode()


@contextmanager
def asking_for_the_key() -> Iterator[None]:
    """Temporal's SDK meets a payload that it cannot decrypt with a `KeyError`."""
    try:
        yield
    except KeyError as error:
        if ENCODING.decode() not in str(error):
            raise
        raise RetinueError(NO_KEY) from None
