"""Extracts entities and relations from plain sentences, and follows the relations from a question."""

import re
from collections.abc import Awaitable, Callable

from retinue.memory.words import HAN, plain, sentences_of, stem
from retinue.schemas.memory import Lead, Link, Relation

MOST_HOPS = 4
MOST_LEADS = 30

_MOST_PER_ENTRY = 50
_LONGEST_SENTENCE = 120
_LONGEST_NAME = 8

_ARTICLE = r"(?:the|an?|our|its|his|her|their|each|every)"
_PARTICLE = r"(?:out|up|off|down|on|in|into|to|for|from|with|by|of|at)"
_NAME = r"[\w'’./-]+(?: [\w'’./-]+){0,3}?"
_VERBS = (
    "own|hold|keep|need|require|use|run|call|cause|fix|manage|maintain|contain|host|serve|know|guard|"
    "block|feed|depend|belong|report|live|work|write|read|store|approve|lead|connect|send|handle"
)
# There is no parser, so a verb is recognised from a list, or by its ending and the small word after it.
_VERB = "|".join(
    [
        rf"(?:is|are|was|were|can|will|must)(?: not)?(?: (?!{_ARTICLE} )[a-z]+(?= {_ARTICLE} | {_PARTICLE} ))?",
        r"(?:has|have|had|held|kept|put|took|gave|made|led|ran|knew|wrote|sent)(?: no)?",
        rf"(?:(?:does|do|did) not |never |cannot )(?!{_ARTICLE} )[a-z]+",
        rf"(?:{_VERBS})(?:s|es|d|ed)",
        rf"[a-z]{{2,}}(?:s|ed)(?= {_ARTICLE} | {_PARTICLE} )",
    ]
)
_ENGLISH = re.compile(
    rf"(?:{_ARTICLE} )?(?P<subject>{_NAME}) (?P<verb>(?:{_VERB})(?: {_PARTICLE})?) "
    rf"(?:{_ARTICLE} )?(?P<object>{_NAME}(?: [\w'’./-]+){{0,2}})",
    re.IGNORECASE,
)
_CHINESE = re.compile(
    r"(?P<subject>\w{1,12}?)(?P<verb>(?:不|没)?(?:能够?|可以|会)?"
    "(?:持有|拥有|掌管|保管|拿着|熄灭|扑灭|依赖于?|属于|位于|住在|负责|管理|导致|引起|需要|使用|包含|调用|"
    "运行在|克制|守护|看守|认识|害怕|打败|修复|挡住|阻挡|是|有)[着了]?)(?P<object>\\w{1,16})"
)
_IDENTIFIER = re.compile(
    r"`([^`\n]{2,60})`|\b([A-Z][a-z0-9]+[A-Z]\w*|[A-Za-z][\w.]*[-_][\w.-]*\d\w*)\b", re.ASCII
)
_PRONOUN = re.compile(
    "i|you|he|she|it|we|they|this|that|there|what|who|if|这|那|[我你他她它]们?", re.IGNORECASE
)


def relations_in(text: str) -> list[Relation]:
    """The relations in a text's short statements of the form subject, verb, object."""
    found = []
    for sentence in sentences_of(text)[: 10 * _MOST_PER_ENTRY]:
        bare = plain(sentence).strip("-*•# .。!;")
        if len(bare) <= _LONGEST_SENTENCE:
            match = (_CHINESE if re.search(f"[{HAN}]", bare) else _ENGLISH).fullmatch(bare)
            if match and not _PRONOUN.fullmatch(match["subject"].partition(" ")[0]):
                found.append(Relation(**match.groupdict()))
    return found[:_MOST_PER_ENTRY]


def entities_in(text: str, relations: list[Relation]) -> list[str]:
    named = [name for relation in relations for name in (relation.subject, relation.object)]
    named += [name for groups in _IDENTIFIER.findall(text) if (name := "".join(groups).strip())]
    return list(dict.fromkeys(named))[: 2 * _MOST_PER_ENTRY]


def aliases_of(name: str) -> list[str]:
    """The names by which an entity is found: its whole name, and then its head, as `fire` for `the mountain's fire`."""
    name = re.sub(rf"^{_ARTICLE} ", "", plain(name).strip(), flags=re.IGNORECASE)
    head = re.split(" of ", name)[0].rpartition(" ")[2].rpartition("的")[2]
    return list(dict.fromkeys(filter(None, [" ".join(_words(name)), " ".join(_words(head))])))


async def leads_from(
    question: str, hops: int, links_of: Callable[[list[str]], Awaitable[list[Link]]]
) -> list[Lead]:
    """The entities related to those that a question names.

    The search is breadth first, so each comes with a shortest path. `links_of` takes the names that
    `aliases_of` gives.
    """
    words = _words(question)[:200]
    phrases = {
        " ".join(words[at : at + size]) for size in range(1, _LONGEST_NAME + 1) for at in range(len(words))
    }
    links = await links_of(sorted(phrases))
    names = list(dict.fromkeys(name for link in links for name in (link.subject, link.object)))
    asked = [name for name in names if phrases.intersection(aliases_of(name)[:1])]
    # Drop the heads of exact matches: a question about the red fan is not about the blue one.
    heads = {aliases_of(name)[-1] for name in asked}
    asked += [name for name in names if (phrases - heads).intersection(aliases_of(name))]

    frontier = [Lead(entity=name, path=[]) for name in asked]
    reached, leads = {aliases_of(name)[0] for name in asked}, list[Lead]()
    for hop in range(hops):
        if hop and frontier:
            links = await links_of([alias for lead in frontier for alias in aliases_of(lead.entity)])
        further = []
        for lead in frontier:
            for link in (link for link in links if link not in lead.path):
                for near, far in ((link.subject, link.object), (link.object, link.subject)):
                    name = "".join(aliases_of(far)[:1])
                    if name not in reached and _is_same(lead.entity, near):
                        reached.add(name)
                        further.append(Lead(entity=far, path=[*lead.path, link]))
        frontier = further[: MOST_LEADS - len(leads)]
        leads += frontier
    return leads


def _is_same(one: str, other: str) -> bool:
    ours, theirs = aliases_of(one), aliases_of(other)
    return bool(ours and theirs) and (ours[0] in theirs or theirs[0] in ours)


def _words(text: str) -> list[str]:
    return [stem(word) for word in re.findall(rf"[{HAN}]|[^\W{HAN}]+", re.sub(r"['’]s\b", "", plain(text)))]
