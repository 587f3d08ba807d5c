"""Splits English and Chinese text into the index's units: terms, sentences and passages."""

import re
import textwrap
import unicodedata

HAN = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
"""Chinese characters, with Japanese and Korean, whose words are found in the same way."""

_PASSAGE_CHARACTERS = 400
_WORD = re.compile(rf"([{HAN}]+)|([^\W_{HAN}]+)")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|_")
_SENTENCE_END = re.compile(r"(?<=[.?!;])\s+|(?<=[。？！；])|\n\s*\n|\n(?=\s*(?:[-*•#|]|\d+[.)]))")
_COMMON = re.compile(
    "a|an|the|is|are|was|were|be|been|am|i|my|me|you|your|it|its|s|t|of|to|in|on|for|and|or|do|does|did|"
    "can|could|would|this|that|with|at|as|by|we|our|have|has|had|的|了|吗|呢|是"
)


def plain(text: str) -> str:
    """Convert full-width letters, digits and brackets to ordinary ones."""
    return unicodedata.normalize("NFKC", text)


def spaced(name: str) -> str:
    """Split names such as `PodCrashLooping` and `card_arrival` into words."""
    return _HUMP.sub(" ", name)


def stem(word: str) -> str:
    word = word.casefold()
    ending = next((suffix for suffix in ("ing", "ed", "es", "s", "e") if word.endswith(suffix)), "")
    return word.removesuffix(ending) if len(word) - len(ending) >= 3 else word


def terms_of(text: str) -> list[str]:
    """A text's terms. Chinese has no spaces, so each character and each pair of characters is a term."""
    found: list[str] = []
    for run, word in _WORD.findall(plain(text)):
        if run:
            found += [*run, *(run[start : start + 2] for start in range(len(run) - 1))]
        else:
            found += [word, *spaced(word).split()]
    return list(dict.fromkeys(stem(term[:64]) for term in found if not _COMMON.fullmatch(term.casefold())))


def foreign_share(text: str) -> float:
    """The share of a text that is not in Latin script. A Chinese character counts as four letters."""
    weights = [4 if ord(letter) > 0x24F else 0 for letter in plain(text) if letter.isalpha()]
    return sum(weights) / (sum(weight or 1 for weight in weights) or 1)


def sentences_of(text: str) -> list[str]:
    return [sentence for part in _SENTENCE_END.split(text) if (sentence := " ".join(part.split()))]


def passages_of(text: str) -> list[str]:
    """Split a text into runs of whole sentences, each short enough for one vector to represent."""
    passages = [""]
    for sentence in sentences_of(text):
        is_long = len(sentence) > _PASSAGE_CHARACTERS
        for piece in _pieces(sentence) if is_long else [sentence]:
            starts_a_section = piece.startswith("#") and len(passages[-1]) > _PASSAGE_CHARACTERS / 4
            if passages[-1] and (starts_a_section or len(passages[-1]) + len(piece) > _PASSAGE_CHARACTERS):
                passages.append("")
            passages[-1] = f"{passages[-1]} {piece}".lstrip()
    return passages


def _pieces(sentence: str) -> list[str]:
    # Given one endless word, `wrap` would copy the rest of it for each line.
    stretch = 20 * _PASSAGE_CHARACTERS
    return [
        piece
        for start in range(0, len(sentence), stretch)
        for piece in textwrap.wrap(sentence[start : start + stretch], _PASSAGE_CHARACTERS)
    ]
