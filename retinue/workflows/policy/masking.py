"""Learns a task's secrets, and masks them in text and data.

A secret spreads: a model quotes a card's number, and an error repeats it. So a task learns the values of
its marked fields and sensitive tools, and masks them in whatever text they appear.
"""

import re
from functools import lru_cache
from typing import Any

from retinue.schemas.limits import KIB
from retinue.schemas.secrets import MASKED, Secrets
from retinue.schemas.values.value import as_text, encode, leaves_in

_MOST_CHARACTERS = 32 * KIB
_SHORTEST = 3
_SHORTEST_UNMARKED = 4
# A shorter secret is masked only as a word of its own.
_DISTINCTIVE = 6
_SEPARATOR = r"[\s.-]{0,3}"


class Masker(Secrets):
    """Adds no field to `Secrets`, so it is stored and sent as one."""

    def note_unseen(self) -> None:
        """A secret is in a stored value, where the workflow cannot read it."""
        self.opaque = True

    def learn(self, data: Any, shortest: int = _SHORTEST_UNMARKED) -> None:
        """Treat every value inside `data` as a secret."""
        texts = (as_text(it).strip() for it in leaves_in(data) if not isinstance(it, bool | None))
        new = dict.fromkeys(text for text in texts if len(text) >= shortest)
        values = list(dict.fromkeys(self.values) | new)
        if sum(map(len, values)) > _MOST_CHARACTERS:
            self.opaque = True
        else:
            self.values = [it for it in values if it != MASKED]

    def learn_marked(self, data: Any) -> None:
        if self.fields and isinstance(data, dict | list):
            for key, part in data.items() if isinstance(data, dict) else enumerate(data):
                if key in self.fields:
                    self.learn(part, _SHORTEST)
                else:
                    self.learn_marked(part)

    def adopt(self, other: Secrets) -> None:
        self.fields = list(dict.fromkeys([*self.fields, *other.fields]))
        self.opaque |= other.opaque
        self.learn(other.values, _SHORTEST)

    def text(self, text: str) -> str:
        if self.opaque:
            return text and MASKED
        for name in self.fields:
            text = re.sub(rf'("{re.escape(name)}": ?)(?:"(?:[^"\\]|\\.)*"?|[\w.+-]+)', rf'\1"{MASKED}"', text)
        for value in sorted(self.values, key=len, reverse=True):
            text = _pattern(value).sub(MASKED, text)
        return self._mask_prefixes(text) if "…" in text else text

    def is_in(self, text: str) -> bool:
        """Whether a text has anything to mask. A marked field that is null has no secret."""
        text = re.sub(r'": ?null', "", text)
        return self.text(text) != text

    def masked(self, data: Any) -> Any:
        if not self or data is None:
            return data
        if self.opaque:
            return MASKED
        if isinstance(data, dict):
            return {self.text(key): part for key, part in self.masked_fields(data).items()}
        if isinstance(data, list):
            return [self.masked(part) for part in data]
        if isinstance(data, str):
            return self.text(data)
        return MASKED if as_text(data).removesuffix(".0") in self._numbers() else data

    def masked_fields(self, data: dict[str, Any]) -> dict[str, Any]:
        return {
            key: MASKED if key in self.fields and it is not None else self.masked(it)
            for key, it in data.items()
        }

    def _numbers(self) -> set[str]:
        return {re.sub(r"[\s-]|\.0$", "", value) for value in self.values if value[-1].isdigit()} | set(
            self.values
        )

    def _mask_prefixes(self, text: str) -> str:
        """Mask the first part of a secret, where a text that was cut short ends in one."""
        parts = text.split("…")
        for index, part in enumerate(parts[:-1]):
            for value in self.values:
                start = part.find(value[:_SHORTEST], max(len(part) - len(value), 0))
                while start >= 0 and not value.startswith(part[start:]):
                    start = part.find(value[:_SHORTEST], start + 1)
                part = part if start < 0 else part[:start] + MASKED
            parts[index] = part
        return "…".join(parts)


@lru_cache(maxsize=4096)
def _pattern(value: str) -> re.Pattern[str]:
    """Matches a secret in any letter case and spacing, inside JSON too, and a long number however it is grouped."""
    digits = re.sub(r"[\s.-]", "", value)
    if len(digits) >= 8 and digits.isdecimal():
        return re.compile(_SEPARATOR.join(digits))
    spellings = dict.fromkeys([value, encode(value).decode()[1:-1], repr(value)[1:-1]])
    either = "|".join(r"\s+".join(map(re.escape, it.split())) for it in spellings)
    is_word = len(value) < _DISTINCTIVE
    return re.compile(f"(?<![A-Za-z0-9])(?:{either})(?![A-Za-z0-9])" if is_word else either, re.IGNORECASE)
