"""What workflows ask of the activities of memory, and of the cache of answers."""

from retinue.schemas.base import Frozen
from retinue.schemas.memory import Access, CachedAnswer, CacheSettings, Commit, Draft, Shelf
from retinue.schemas.payloads.calls import Request
from retinue.schemas.team_file.definition import Embedding
from retinue.schemas.values.value import Value


class Bookmark(Request):
    """Asks for the number of the last commit of each knowledge base."""

    activity = "bookmark"

    bases: list[str]


class SurveyDrafts(Request):
    activity = "survey_drafts"

    shelf: Shelf
    batches: list[str]


class AppendDrafts(SurveyDrafts):
    activity = "append_drafts"

    commit: Commit


class StoreAnchors(Request):
    activity = "store_anchors"

    access: Access
    batch: str
    drafts: list[Draft]


class ReadAnchors(Request):
    activity = "read_anchors"

    access: Access
    ids: list[str]


class Question(Frozen):
    agent: str
    tenant: str
    asker: str
    """A digest of the agent's definition, its models and its prompt."""
    input: Value
    settings: CacheSettings
    embedding: Embedding


class RecallAnswer(Request):
    activity = "recall_answer"

    question: Question


class KeepAnswer(RecallAnswer):
    activity = "keep_answer"

    answer: CachedAnswer
