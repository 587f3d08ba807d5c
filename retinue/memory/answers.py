"""The cache of agents' answers. It shares nothing with memory, or with the cache of tools' results."""

from datetime import UTC, datetime, timedelta
from typing import Any

from retinue.analytics.database import Database
from retinue.memory.embedders import Embedder
from retinue.memory.marks import is_in_same_order, marks_of, wording_of
from retinue.schemas.memory import CachedAnswer
from retinue.schemas.payloads.memory_calls import Question
from retinue.schemas.values.value import as_text, digest

# An embedder reads only the start of a longer text, so two that end differently would look the same.
_MEANING_BYTES = 400

_FIND = """
SELECT text, tokens, cost_usd, source_trace_id, wording, multiIf(
    question = {question:String}, NULL, length(vector) != length({vector:Array(Float32)}), 0,
    dotProduct(arrayResize(vector, length({vector:Array(Float32)})), {vector:Array(Float32)})
) AS similarity
FROM cached_answers
WHERE tenant = {tenant:String} AND asker = {asker:String} AND marks = {marks:String} AND expires_at > now64(6)
    AND (similarity IS NULL OR (embedder = {embedder:String} AND similarity >= {least:Float64}))
ORDER BY similarity DESC NULLS FIRST, expires_at DESC LIMIT 5
"""


async def recall(database: Database, embedder: Embedder, question: Question) -> CachedAnswer | None:
    key = await _cache_key(embedder, question)
    rows = await database.rows(_FIND, key | {"least": question.settings.similarity})
    return next(
        (CachedAnswer(**row) for row in rows if is_in_same_order(key["wording"], row["wording"])), None
    )


async def keep(database: Database, embedder: Embedder, question: Question, answer: CachedAnswer) -> None:
    expires_at = datetime.now(UTC) + timedelta(seconds=question.settings.ttl)
    row = await _cache_key(embedder, question) | answer.model_dump(exclude={"similarity"})
    await database.insert("cached_answers", [row | {"expires_at": expires_at}])


async def _cache_key(embedder: Embedder, question: Question) -> dict[str, Any]:
    """The columns that identify a question in the cache. Only questions with the same `marks` are compared."""
    exact, data = digest(question.input.shown), question.input.data
    key = {"tenant": question.tenant, "asker": question.asker, "question": exact}
    prose, rest = _split_prose(data)
    if question.settings.match == "exact" or not 0 < len(prose.encode()) <= _MEANING_BYTES:
        return key | {"marks": exact, "embedder": "", "vector": [], "wording": []}
    [vector] = await embedder.vectors([prose])
    marks = digest(rest, marks_of(prose, english_only=embedder.english_only))
    return key | {
        "marks": marks,
        "embedder": embedder.id,
        "wording": wording_of(prose),
        "vector": vector.astype(float).round(5).tolist(),
    }


def _split_prose(data: Any) -> tuple[str, Any]:
    """Split an input into prose, which may be reworded, and the rest, which has to be equal.

    In a mapping, the prose is the longest text.
    """
    if not isinstance(data, dict):
        return (data, None) if isinstance(data, str) else ("", data)
    name = max(sorted(data), key=lambda key: len(data[key]) if isinstance(data[key], str) else 0, default="")
    is_prose = isinstance(data.get(name), str) and len(data[name].split()) > 2
    return (as_text(data[name]), data | {name: None}) if is_prose else ("", data)
