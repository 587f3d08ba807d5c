"""Signs events, so that someone who can write to ClickHouse cannot forge a chain that verifies."""

import hmac
from collections.abc import Sequence


def signature(event_hash: str, key: str) -> str:
    return hmac.digest(key.encode(), event_hash.encode(), "sha256").hex()


def is_signed(event_hash: str, given: str, keys: Sequence[str]) -> bool:
    return any(hmac.compare_digest(signature(event_hash, key).encode(), given.encode()) for key in keys)
