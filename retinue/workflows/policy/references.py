"""Works out which of a conversation's last events "just now" or "the above" means."""

import re

from retinue.memory.words import plain, terms_of
from retinue.schemas.team_file.contract import Anchor, anchors_in

_LATEST = r"\bjust now\b|\byou just\b|\b(?:the |your )last (?:one|answer|result|reply)\b|刚才|刚刚|方才"
_EARLIER = (
    r"\bthe above\b|\babove(?=\s*(?:[.,;!?]|$))|\bfrom (?:before|earlier)\b|\bthe (?:previous|earlier)\b|"
    "上面|上述|先前|之前的"
)
# With the few words around it, which may say what is meant: "the list from before", "刚才的名单".
_REFERENCE = re.compile(
    rf"(?P<before>(?:\b[a-z]+ ){{0,2}})(?:(?P<latest>{_LATEST})|{_EARLIER})(?P<after> [a-z]+|[^\W\x00-\x7f]{{0,6}})",
    re.IGNORECASE,
)
_ORDINALS = [("1", "first", "一"), ("2", "second", "二"), ("3", "third", "三")]


def candidates(message: str, events: list[Anchor]) -> list[Anchor] | None:
    """The events that the message may refer to, newest first. None if it refers to nothing."""
    if not (reference := _REFERENCE.search(plain(message)[:4000])):
        return None
    # One Chinese character in common is chance.
    near = {term for term in terms_of(f"{reference['before']} {reference['after']}") if len(term) > 1}
    shared = {it.id: len(near.intersection(terms_of(f"{it.id} {it.text}"))) for it in events}
    best = [it for it in reversed(events) if shared[it.id] == max(shared.values())]
    return best[:1] if reference["latest"] else best


def chosen_option(message: str, options: list[Anchor]) -> Anchor | None:
    """The option that an answer to "which one?" names, by its number or its id."""
    words = re.sub(
        r"^(?:the|number|no\.?|第)\s*|\s*(?:one|个|条|项)?[.。!]*$", "", plain(message).strip().lower()
    )
    by_number = [it for it, names in zip(options, _ORDINALS, strict=False) if words in names]
    return next(
        iter(
            by_number
            or [it for it in options if [it.id] == anchors_in(message) and len(words) < len(it.id) + 8]
        ),
        None,
    )
