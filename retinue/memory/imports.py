"""Brings a shelf level with some files, changing only what differs."""

import uuid

from pydantic import Field

from retinue.memory import log
from retinue.memory.commits import MOST_DRAFTS, Committer
from retinue.memory.documents import Reading
from retinue.memory.index import Index, Progress
from retinue.schemas.base import Mutable
from retinue.schemas.limits import MIB
from retinue.schemas.memory import Access, Draft

_BATCH_CHARACTERS = 4 * MIB


class Imported(Mutable):
    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    removed: int = 0
    """They have left their file or folder."""
    retracted: int = 0
    """They were retracted and have not changed since, so they stay out."""
    skipped: list[str] = Field(default_factory=list)
    """Files of other kinds."""
    problems: list[str] = Field(default_factory=list)


async def import_reading(
    committer: Committer,
    index: Index,
    access: Access,
    reading: Reading,
    sources: set[str],
    *,
    restore: bool = False,
    progress: Progress | None = None,
) -> Imported:
    """Entries that came from `sources`, or from one of the tables read, are removed if the reading lacks them."""
    report = Imported(skipped=reading.skipped, problems=reading.problems)
    heads = await log.heads(index.database, access)
    changes = []
    for key, draft in reading.drafts.items():
        state = head["state"] if (head := heads.get(key)) else ""
        is_same = head is not None and head["digest"] == log.digest_of(draft)
        if is_same and state == "live":
            report.unchanged += 1
        elif is_same and state == "retracted" and not restore:
            report.retracted += 1
        else:
            report.replaced += state == "live"
            report.added += state != "live"
            changes.append(draft.model_copy(update={"restores": restore}))
    for key, head in heads.items():
        file = key.rpartition("#")[0]
        is_ours = head["source"] in sources or (head["source"] and file in reading.tables)
        if (
            is_ours
            and head["state"] == "live"
            and key not in reading.drafts
            and not {key, file} & reading.spoilt
        ):
            report.removed += 1
            changes.append(Draft(key=key, state="removed"))

    start = characters = 0
    for end, draft in enumerate(changes, 1):
        characters += len(draft.text)
        if end == len(changes) or end - start == MOST_DRAFTS or characters >= _BATCH_CHARACTERS:
            await committer.commit(access, uuid.uuid4().hex, changes[start:end])
            start, characters = end, 0
            if progress is not None:
                progress("storing", end, len(changes))
    await index.catch_up(access, progress)
    return report
