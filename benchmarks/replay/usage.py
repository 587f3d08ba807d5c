"""Counts tokens, caches prefixes as OpenAI does, and prices the result."""

import hashlib
from dataclasses import dataclass

BYTES_PER_TOKEN = 4
CACHE_MINIMUM_TOKENS = 1024
CACHE_STEP_TOKENS = 128

# USD per million tokens: GPT-4o's list prices, with cached input at a tenth.
INPUT_PRICE = 2.50
CACHED_PRICE = INPUT_PRICE / 10
OUTPUT_PRICE = 10.00


@dataclass(frozen=True)
class Usage:
    input_tokens: int
    cached_tokens: int
    """The part of the input that the cache had."""
    output_tokens: int

    @property
    def usd(self) -> float:
        fresh = self.input_tokens - self.cached_tokens
        return (
            fresh * INPUT_PRICE + self.cached_tokens * CACHED_PRICE + self.output_tokens * OUTPUT_PRICE
        ) / 1e6


def count_tokens(text: str) -> int:
    return -(-len(text.encode()) // BYTES_PER_TOKEN)


class PrefixCache:
    """One account's cache. Conversations share it, and nothing in it expires."""

    def __init__(self) -> None:
        self._prefixes: set[bytes] = set()

    def use(self, prompt: str) -> int:
        """Stores the prompt, and returns how many of its first tokens were stored already."""
        data, step = prompt.encode(), CACHE_STEP_TOKENS * BYTES_PER_TOKEN
        prefix, cached_tokens = hashlib.sha256(), 0
        for end in range(step, len(data) + 1, step):
            prefix.update(data[end - step : end])
            if (key := prefix.digest()) in self._prefixes:
                cached_tokens = end // BYTES_PER_TOKEN
            self._prefixes.add(key)
        return cached_tokens if cached_tokens >= CACHE_MINIMUM_TOKENS else 0
