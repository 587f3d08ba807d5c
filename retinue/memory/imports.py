"""Brings a shelf up to date with a set of files, changing only the entries that differ."""

import re
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import Field

from retinue.bulk import OnProgress
from retinue.memory import log
from retinue.memory.commits import MOST_DRAFTS, Committer
from retinue.memory.files import ParsedFiles
from retinue.memory.index import Index
from retinue.schemas.base import Mutable
from retinue.schemas.limits import MIB
from retinue.schemas.memory import Access, Draft, text_part

_BATCH_CHARACTERS = 4 * MIB


class Imported(Mutable):
    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    removed: int = 0
    """Entries that are no longer in their file or folder."""
    retracted: int = 0
    """Entries that were retracted and have not changed since, so they stay out."""
    kept: int = 0
    """Entries that are missing from a file that has a problem, so they were not removed."""
    columns: dict[str, list[str]] = Field(default_factory=dict)
    """The header that was read from each table."""
    skipped: list[str] = Field(default_factory=list)
    """Files of a kind that cannot be imported."""
    left_out: list[str] = Field(default_factory=list)
    """The parts of files that were not imported, such as a title or a page that is a picture, and why."""
    problems: list[str] = Field(default_factory=list)


async def import_files(
    committer: Committer,
    index: Index,
    access: Access,
    files: ParsedFiles,
    sources: set[str],
    *,
    restore: bool = False,
    progress: OnProgress | None = None,
) -> Imported:
    """Commit what differs. An entry that came from one of `sources` is removed if `files` lacks it."""
    report = Imported(
        **{name: getattr(files, name) for name in ("skipped", "problems", "columns", "left_out")}
    )
    heads = await log.heads(index.database, access)
    banned = {} if restore else await log.retractions(index.database, access)
    changes = _changes(files, sources, heads, banned.keys(), report)
    changes = [draft.model_copy(update={"restores": True}) for draft in changes] if restore else changes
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


def _changes(
    files: ParsedFiles,
    sources: set[str],
    heads: dict[str, dict[str, Any]],
    banned: Collection[str],
    report: Imported,
) -> list[Draft]:
    live = {key: head for key, head in heads.items() if head["state"] == "live"}
    ours = {
        source
        for source in {head["source"] for head in live.values()}
        if source in sources or _has_moved(source, sources)
    }
    others = {
        _file_of(key, files): head["source"]
        for key, head in live.items()
        if head["source"] not in ("", *ours)
    }
    changes, clashes = [], {}
    for key, draft in files.drafts.items():
        digest, old = log.digest_of(draft), live[key]["digest"] if key in live else ""
        if digest == old:
            report.unchanged += 1
        elif (file := _file_of(key, files)) in others:
            clashes[file] = (
                f"{file}: a file of this name has been imported from {others[file]}; rename this one"
            )
        elif text_part(digest) in banned and text_part(digest) != text_part(old):
            report.retracted += 1
        else:
            report.replaced += key in live
            report.added += key not in live
            changes.append(draft)
    report.problems += clashes.values()
    for key in (key for key, head in live.items() if head["source"] in ours and key not in files.drafts):
        if _file_of(key, files) in files.incomplete:
            report.kept += 1
        else:
            report.removed += 1
            changes.append(Draft(key=key, state="removed"))
    return changes


def _has_moved(source: str, sources: set[str]) -> bool:
    """Whether a source no longer exists, and a file or folder of the same name is being imported."""
    path = Path(source)
    return (
        path.is_absolute()
        and not path.exists()
        and any(Path(source).name == path.name for source in sources if Path(source).is_absolute())
    )


def _file_of(key: str, files: ParsedFiles) -> str:
    """The file that a key came from. Both a file's name and a row's own key may contain a `#`."""
    starts = (key[: mark.start()] for mark in re.finditer("#", key))
    return next((start for start in starts if start in files.divided), key)
