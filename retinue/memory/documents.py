"""Turns files into drafts: a document is one entry, and so is each row of a table."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson
from pydantic import ValidationError
from ruamel.yaml import ScalarNode

from retinue import tables
from retinue.schemas.base import first_fault
from retinue.schemas.errors import RetinueError
from retinue.schemas.limits import ENTRY_BYTES, in_units
from retinue.schemas.memory import Draft, Relation
from retinue.schemas.value import as_text, canonical, digest
from retinue.teams.document import Document
from retinue.teams.problems import TeamError

_PROSE = (".md", ".markdown", ".txt", ".text", ".rst", "")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)", re.DOTALL)
_TITLE = re.compile(r"\s*#+[^\S\n]*(.+)")
_TRIPLE = ("subject", "verb", "object")
_LABEL_CHARACTERS = 80


@dataclass
class ParsedFiles:
    """The drafts and problems found in a set of files."""

    drafts: dict[str, Draft] = field(default_factory=dict)
    tables: set[str] = field(default_factory=set)
    incomplete: set[str] = field(default_factory=set)
    """The files that could not be read completely. Their earlier entries are not treated as removed."""
    problems: list[str] = field(default_factory=list)
    columns: dict[str, list[str]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)


class _FrontMatter(Document):
    """Read with a team file's bounds, since aliases can make a few lines stand for gigabytes."""

    def _scalar(self, node: ScalarNode, line: int) -> str:
        """Without types, so that numbers and dates stay as they were typed."""
        return self._text(node, line)


def read_files(paths: dict[Path, str], encoding: str | None = None) -> ParsedFiles:
    """Read files and folders.

    `paths` maps each to its `source`. An entry's key is its file's path, starting with the folder's name.
    """
    files, origins = ParsedFiles(), dict[str, Path]()
    for path, source in paths.items():
        if not path.exists():
            raise RetinueError(f"there is no file or folder {path}")
        for file, name in _files_in(path):
            if not origins.setdefault(name, file).samefile(file):
                raise RetinueError(f"{origins[name]} and {file} would both have the key `{name}`; rename one")
            try:
                _read(files, file, name, source, encoding)
            except (RetinueError, OSError) as error:
                files.incomplete.add(name)
                files.problems.append(
                    f"{file}: {error.strerror}" if isinstance(error, OSError) else str(error)
                )
    return files


def _files_in(path: Path) -> Iterator[tuple[Path, str]]:
    if not path.is_dir():
        yield path, path.name
    for file in sorted(path.rglob("*")):
        inside = file.relative_to(path)
        if file.is_file() and not any(part.startswith((".", "~$", "__")) for part in inside.parts):
            yield file, (path.resolve().name / inside).as_posix()


def _read(files: ParsedFiles, file: Path, name: str, source: str, encoding: str | None) -> None:
    suffix = file.suffix.lower()
    if suffix in (*tables.SEPARATED, *tables.JSON_LINES):
        files.tables.add(name)
        if not (rows := tables.rows_of(file, encoding)):
            raise RetinueError(f"{file} has no rows")
        if suffix in tables.SEPARATED:
            files.columns[name] = next((list(row.data) for row in rows if row.data), [])
    elif suffix in _PROSE:
        rows = [tables.Row(1, text)] if (text := tables.text_of(file, encoding)).strip() else []
        files.incomplete |= set() if rows else {name}
    else:
        files.skipped.append(str(file))
        return
    keys = set[str]()
    for row in rows:
        try:
            if row.problem:
                raise ValueError(row.problem)
            draft = (
                _draft_of_row(name, row.data) if name in files.tables else _draft_of_document(name, row.data)
            )
            if len(draft.text.encode()) + len(canonical(draft.data)) > ENTRY_BYTES:
                raise ValueError(
                    f"it is over {in_units(ENTRY_BYTES)}, which is the limit for an entry; split it"
                )
            draft = draft.model_copy(update={"source": source})
            if draft.key in keys and files.drafts[draft.key] != draft:
                raise ValueError(f"an earlier row has the key `{draft.key}`")
        except (ValueError, TypeError) as error:
            files.incomplete.add(name)
            reason = first_fault(error) if isinstance(error, ValidationError) else error
            files.problems.append(f"{file}:{row.line}: {reason}")
        else:
            keys.add(draft.key)
            files.drafts[draft.key] = draft


def _draft_of_document(name: str, text: str) -> Draft:
    if "\0" in text:
        raise ValueError("this is not text")
    data: dict[str, Any] = {}
    if matter := _FRONT_MATTER.match(text):
        try:
            fields = _FrontMatter(Path(name), matter[1].expandtabs().encode()).data
        except TeamError:
            fields = None  # It then stays in the entry's text.
        if isinstance(fields, dict):
            data, text = (
                {tables.column_name(str(key)): value for key, value in fields.items()},
                text[matter.end() :],
            )
    title = _TITLE.match(text)
    heading = " ".join((title[1] if title else as_text(data.get("title", ""))).split())
    return _draft(name, text.strip() or matter[1] if matter else text.strip(), heading[:200], data)


def _draft_of_row(name: str, row: Any) -> Draft:
    given = row if isinstance(row, dict) else {"text": row}
    fields = {tables.column_name(key): value for key, value in given.items() if value not in ("", None)}
    own_key = as_text(fields.get("key") or fields.get("id", "")) or digest(fields)[:12]
    if all(part in fields for part in _TRIPLE):
        triple = [as_text(fields.pop(part)) for part in _TRIPLE]
        fields = {"text": " ".join(triple), "relations": [triple]} | fields
    if "text" not in fields and "text" in map(tables.column_name, given):
        raise ValueError("its `text` is empty")
    if "text" not in fields:
        lines = [
            f"{key}: {as_text(value)}"
            for key, value in fields.items()
            if key not in ("entities", "relations")
        ]
        return _draft(f"{name}#{own_key}", "\n".join(lines), "", fields)
    text = as_text(fields.pop("text"))
    labels = [
        value
        for key, value in fields.items()
        if key not in ("key", "id", "entities") and isinstance(value, str) and len(value) <= _LABEL_CHARACTERS
    ]
    return _draft(
        f"{name}#{own_key}",
        text,
        ", ".join(label for label in labels if re.search(r"[^\W\d]", label))[:200],
        fields,
    )


def _draft(key: str, text: str, heading: str, data: dict[str, Any]) -> Draft:
    if not text.strip():
        raise ValueError("it has no text")
    entities = data.pop("entities", [])
    relations = [
        Relation.model_validate(
            dict(zip(_TRIPLE, relation, strict=False)) if isinstance(relation, list) else relation
        )
        for relation in (data.pop("relations") if isinstance(data.get("relations"), list) else [])
    ]
    names = (
        [entity for entity in re.split("[;,，、]", entities) if entity.strip()]
        if isinstance(entities, str)
        else entities
    )
    data = orjson.loads(canonical(data))
    return Draft(key=key, text=text, heading=heading, data=data, entities=names, relations=relations)
