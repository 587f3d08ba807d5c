"""Finds entries: by keywords and meaning together, by freshness, and along relations.

The vectors' signs and the rarer keywords each select some candidates. Only those are scored in full.
"""

import asyncio
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from retinue.memory import log
from retinue.memory.embedders import Vectors
from retinue.memory.index import Index, signs_of
from retinue.memory.log import EXPIRED, FOR_TENANT, IN_SIGHT, ON_SHELF
from retinue.memory.relations import aliases_of, leads_from
from retinue.memory.words import foreign_share, plain, spaced, terms_of
from retinue.schemas.memory import ALL_TENANTS, Access, Hit, Lead, Link

_QUERY_CHARACTERS = 2000
_MOST_TERMS = 100
_BY_MEANING = 60
_BY_KEYWORDS = 20
_MOST_POSTINGS = 5000
_KEYWORD_WEIGHT = 0.2
# Passages under one heading support one another: a second as good as the first adds ln 2 times this.
_SUPPORT = 0.035
_WHOLE_CHARACTERS = 2000
_LINKED_ENTRIES = 200

_TERMS = f"FROM memory_terms WHERE shelf = {{shelf:UInt64}} AND {FOR_TENANT}"
_LOGGED = f"FROM memory_log WHERE {ON_SHELF} AND {FOR_TENANT}"
# This filter only keeps dead versions from crowding out live ones. `log.current` decides what is visible.
_NOT_DEAD = f"""entry NOT IN (
    SELECT arrayJoin([if({IN_SIGHT}, replaces, entry), if({EXPIRED}, entry, 0)])
    {_LOGGED} AND (replaces != 0 OR NOT {IN_SIGHT} OR {EXPIRED})
)"""


@dataclass(frozen=True)
class SearchFilter:
    prefix: str = ""
    entity: str = ""
    within_seconds: float | None = None

    @property
    def parameters(self) -> dict[str, Any]:
        entity = "@" + "".join(aliases_of(self.entity)[:1])
        return {"prefix": self.prefix, "entity": entity, "within": round((self.within_seconds or 0) * 1000)}

    @property
    def condition(self) -> str:
        of_log = [
            *(["startsWith(key, {prefix:String})"] if self.prefix else []),
            *(["at >= subtractMilliseconds(now64(6), {within:Int64})"] if self.within_seconds else []),
        ]
        conditions = [f"entry IN (SELECT entry {_LOGGED} AND {' AND '.join(of_log)})"] if of_log else []
        conditions += (
            [f"entry IN (SELECT entry {_TERMS} AND term = {{entity:String}})"] if self.entity else []
        )
        return " AND ".join(conditions) or "true"


@dataclass(frozen=True)
class _Query:
    terms: list[str]
    counts: Counter[str]
    vector: Vectors
    keyword_weight: float
    limit: int


@dataclass
class _Candidate:
    key: str
    entry: int
    heading: str
    text: str
    score: float


async def search(index: Index, access: Access, query: str, limit: int, filters: SearchFilter) -> list[Hit]:
    """Search a shelf. The best hits come first, or with an empty query, the newest."""
    view = index.query_parameters(access) | filters.parameters
    if not (query := query.strip()[:_QUERY_CHARACTERS]):
        if filters.entity:
            await index.catch_up(access)
        newest = f"""SELECT key, entry FROM ({log.current("")}) WHERE {filters.condition}
            ORDER BY at DESC, key DESC LIMIT {limit:d}"""
        listed = [
            _Candidate(**row, heading="", text="", score=0) for row in await index.database.rows(newest, view)
        ]
        return (await _hits(index, access, listed, limit))[0]
    terms = terms_of(query)[:_MOST_TERMS]
    counts, [vector] = await asyncio.gather(
        index.catch_up(access), index.embedder.vectors([spaced(plain(query))])
    )
    # To an embedder that knows only English, all Chinese looks alike.
    weight = _KEYWORD_WEIGHT + (0.7 * foreign_share(query) if index.embedder.english_only else 0)
    parsed = _Query(terms, counts, vector, weight, limit)
    # Leaving dead versions out costs a pass over the log, so that is done only once one has got in the way.
    for among in (filters.condition, f"{filters.condition} AND {_NOT_DEAD}"):
        hits, met_dead = await _hits(
            index, access, _best_of_each(await _candidates(index, view, parsed, among)), limit
        )
        if not met_dead:
            break
    return hits


async def _hits(index: Index, access: Access, best: list[_Candidate], limit: int) -> tuple[list[Hit], bool]:
    """The candidates that the reader may see, and whether a dead version was among the best."""
    hits: list[Hit] = []
    met_dead = False
    for some in (best[:limit], best[limit : 3 * limit + 10]):
        entries = await log.read(
            index.database, access, [candidate.key for candidate in some] if len(hits) < limit else []
        )
        met_dead |= not hits and any(candidate.entry not in entries for candidate in some)
        for candidate, entry in (
            (candidate, entries[candidate.entry]) for candidate in some if candidate.entry in entries
        ):
            whole = len(entry.text) <= _WHOLE_CHARACTERS
            text = entry.text if whole else f"{entry.heading}\n\n{candidate.text or entry.text[:400]}".strip()
            hits.append(
                Hit(
                    **vars(entry) | {"text": text},
                    score=round(max(min(candidate.score, 1), 0), 3),
                    whole=whole,
                )
            )
    return hits[:limit], met_dead


async def related(index: Index, access: Access, question: str, hops: int) -> list[Lead]:
    mentioning = f"""key IN (
        SELECT key {_LOGGED} AND notEmpty(relations) AND {_NOT_DEAD}
            AND entry IN (SELECT entry {_TERMS} AND term IN {{terms:Array(String)}})
        ORDER BY at DESC LIMIT {_LINKED_ENTRIES}
    )"""

    async def links_of(aliases: list[str]) -> list[Link]:
        view = index.query_parameters(access) | {"terms": [f"@{alias}" for alias in aliases]}
        rows = await index.database.rows(log.current("relations", mentioning), view)
        return [
            Link(**relation, key=row["key"], version=row["version"], shared=row["tenant"] == ALL_TENANTS)
            for row in sorted(rows, key=lambda row: (row["at"], row["key"]), reverse=True)
            for relation in row["relations"]
        ]

    await index.catch_up(access)
    return await leads_from(question, hops, links_of)


async def _candidates(index: Index, view: dict[str, Any], parsed: _Query, condition: str) -> list[_Candidate]:
    terms, counts, limit, weight = parsed.terms, parsed.counts, parsed.limit, parsed.keyword_weight
    rarity = {
        term: math.log(1 + (max(counts[""] - counts[term], 0) + 0.5) / (counts[term] + 0.5)) for term in terms
    }
    rare = [term for term in terms if counts[term] <= _MOST_POSTINGS]
    among = f"SELECT passage {_TERMS} AND {condition}"
    by_keywords = f"""UNION ALL ({among} AND term IN {{rare:Array(String)}} GROUP BY passage
        ORDER BY sum(transform(term, {{rare:Array(String)}}, {{rarity:Array(Float64)}}, 0.)) DESC
        LIMIT {_BY_KEYWORDS + limit:d})"""
    rows = await index.database.rows(
        f"""
        SELECT key, entry, heading, text,
            dotProduct(vector, reinterpret(unhex({{vector:String}}), 'Array(Float32)')) AS cosine,
            arrayIntersect(terms, {{terms:Array(String)}}) AS shared
        FROM memory_passages WHERE shelf = {{shelf:UInt64}} AND passage IN (
            ({among} AND term = '' ORDER BY bitHammingDistance(signs, unhex({{signs:String}}))
                LIMIT {_BY_MEANING + 4 * limit:d})
            {by_keywords if rare else ""}
        ) LIMIT 1 BY passage
        """,
        view
        | {"terms": terms, "rare": rare, "rarity": [rarity[term] for term in rare]}
        | {"signs": signs_of(parsed.vector), "vector": parsed.vector.astype("<f4").tobytes().hex()},
    )
    whole = sum(rarity.values()) or 1
    return [
        _Candidate(
            *(row["key"], row["entry"], row["heading"], row["text"]),
            score=(1 - weight) * row["cosine"] + weight * sum(map(rarity.__getitem__, row["shared"])) / whole,
        )
        for row in rows
    ]


def _best_of_each(candidates: list[_Candidate]) -> list[_Candidate]:
    """Each entry's best passage, with its score raised by the weaker passages under the same heading."""
    support: defaultdict[str | int, float] = defaultdict(float)
    best: dict[int, _Candidate] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.score):
        support[candidate.heading or candidate.entry] += math.exp(candidate.score / _SUPPORT)
        candidate.score = _SUPPORT * math.log(support[candidate.heading or candidate.entry])
        best[candidate.entry] = candidate
    return sorted(best.values(), key=lambda candidate: -candidate.score)
