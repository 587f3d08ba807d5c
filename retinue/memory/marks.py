"""Finds the words on which two texts must agree before they count as having the same meaning."""

import re

from retinue.memory.words import HAN, plain, stem

_DECISIVE = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]+teen|twenty|thirty|forty|fifty|"
    "sixty|seventy|eighty|ninety|hundred|thousand|million|billion|half|once|twice|dozen|first|second|third|"
    "fourth|fifth|sixth|seventh|eighth|ninth|tenth|last|next|today|tomorrow|yesterday|"
    "(?:mon|tues|wednes|thurs|fri|satur|sun)day|january|february|march|april|june|july|august|september|"
    "october|november|december|dollar|euro|pound|cent|minute|hour|day|week|month|year|true|false|null"
)
_NEGATION = re.compile(r"\b(?:not|no|never|without|cannot|none)\b|n['’]t\b|[不没无非未别]", re.IGNORECASE)
_MARK = re.compile(
    "|".join(
        [
            r"[^\s\"',{}\[\]()\u2e80-\uffff]+",
            r"[零〇一二两三四五六七八九十百千万亿半甲乙丙丁]+",
            r"「[^」]*」|“[^”]*”|《[^》]*》",
        ]
    )
)
_FILLER = re.compile("an?|the|is|are|be|s|do|does|can|may|that|please|also|i|my|的|了|吗|呢|请")
_PLAIN_WORD = re.compile(r"[^\W\d_A-Z\u2e80-\uffff]*")
_OPENING_WORD = re.compile(
    "how|what|where|when|why|which|who|can|could|would|will|should|do|does|did|is|are|was|were|has|have|i|"
    "my|we|our|the|a|an|it|this|there|please|hi|hello|thanks|if|tell|help|all|don|doesn|isn|won",
    re.IGNORECASE,
)


def marks_of(text: str, *, english_only: bool) -> list[str]:
    """A text's numbers, identifiers, names, dates and negations, in order.

    An embedder that knows only English sees all other scripts as alike, so for it those have to agree too.
    """
    text = plain(text)
    found = []
    for token in _MARK.findall(text):
        word = token.rstrip(".?!:;")
        if re.fullmatch(f"(?:{_DECISIVE})s?", word, re.IGNORECASE):
            found.append(word.casefold())
        elif not (_PLAIN_WORD.fullmatch(word) or _OPENING_WORD.fullmatch(word)):
            found.append(word)
    foreign = re.findall(r"[^\W\x00-\u024f]+", text) if english_only else []
    return [*found, *foreign, *["not"] * len(_NEGATION.findall(text))]


def wording_of(text: str) -> list[str]:
    """A text's stemmed words in order, without filler words."""
    words = re.findall(rf"[{HAN}]|[^\W{HAN}]+", _NEGATION.sub(" not ", plain(text)).casefold())
    return [stem(word) for word in words if not _FILLER.fullmatch(word)]


def is_in_same_order(ours: list[str], theirs: list[str]) -> bool:
    """Whether the words that both lists have are in the same order.

    To an embedder, moving money from A to B is much like moving it from B to A.
    """
    return [word for word in dict.fromkeys(ours) if word in theirs] == [
        word for word in dict.fromkeys(theirs) if word in ours
    ]


def says_the_same(one: str, other: str) -> bool:
    """Whether two texts have the same wording and numbers.

    Vectors cannot show that, since a correction is very close in meaning to what it corrects.
    """
    numbers = [re.findall(r"[-+<>]?\s?\d[\d.,]*\d|[-+<>]?\d|[$€£¥%]", plain(text)) for text in (one, other)]
    return wording_of(one) == wording_of(other) and numbers[0] == numbers[1]
