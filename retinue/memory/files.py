"""Turns files into drafts. A text file is one entry, and so is each row, each page and each section."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from retinue import tables
from retinue.documents.libraries import NotInstalled, Unreadable
from retinue.documents.pdf import pages_of
from retinue.documents.sections import Section, sections_of_docx, sections_of_html
from retinue.memory.drafts import draft_of_document, draft_of_part, draft_of_row
from retinue.schemas.base import first_fault
from retinue.schemas.errors import RetinueError
from retinue.schemas.limits import ENTRY_BYTES, in_units
from retinue.schemas.memory import Draft
from retinue.schemas.values.value import canonical
from retinue.tables.text import bytes_of

_PROSE = (".md", ".markdown", ".txt", ".text", ".rst", "")
_DOCUMENTS = (".pdf", ".docx", ".html", ".htm")

_Parts = Iterator[tuple[str, Callable[[], Draft]]]
"""A file's entries. Each has its place, for messages, and a function that makes its draft or raises."""


@dataclass
class ParsedFiles:
    """The drafts and problems found in a set of files."""

    drafts: dict[str, Draft] = field(default_factory=dict)
    divided: set[str] = field(default_factory=set)
    """The files that have many entries, whose keys are the file's, `#`, and their own."""
    incomplete: set[str] = field(default_factory=set)
    """The files that could not be read completely. Their earlier entries are not treated as removed."""
    problems: list[str] = field(default_factory=list)
    columns: dict[str, list[str]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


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
    if suffix in _PROSE:
        parts = _whole(files, file, name, encoding)
    elif suffix in tables.SUFFIXES:
        parts = _rows(files, file, name, encoding)
    elif suffix in _DOCUMENTS:
        parts = _pages_or_sections(files, file, name, encoding)
    else:
        files.skipped.append(str(file))
        return
    files.divided |= set() if suffix in _PROSE else {name}
    keys = set[str]()
    for place, make in parts:
        try:
            draft = make().model_copy(update={"source": source})
            if len(draft.text.encode()) + len(canonical(draft.data)) > ENTRY_BYTES:
                raise ValueError(
                    f"it is over {in_units(ENTRY_BYTES)}, which is the limit for an entry; split it"
                )
            if draft.key in keys and files.drafts[draft.key] != draft:
                raise ValueError(f"an earlier row has the key `{draft.key}`")
        except (ValueError, TypeError) as error:
            files.incomplete.add(name)
            files.problems.append(
                f"{place}: {first_fault(error) if isinstance(error, ValidationError) else error}"
            )
        else:
            keys.add(draft.key)
            files.drafts[draft.key] = draft


def _whole(files: ParsedFiles, file: Path, name: str, encoding: str | None) -> _Parts:
    if (text := tables.text_of(file, encoding)).strip():
        yield f"{file}:1", partial(draft_of_document, name, text)
    else:
        files.incomplete.add(name)


def _rows(files: ParsedFiles, file: Path, name: str, encoding: str | None) -> _Parts:
    def draft_of(prefix: str, row: tables.Row) -> Draft:
        if row.problem:
            raise ValueError(row.problem)
        return draft_of_row(prefix, row.data)

    found = tables.read_all(file, encoding)
    if not any(table.rows for table in found):
        raise RetinueError(f"{file} has no rows")
    for table in found:
        if table.columns:
            files.columns[f"{name}[{table.sheet}]" if table.sheet else name] = table.columns
        files.left_out += [f"{table.place}:{line}: {reason}" for line, reason in table.left_out.items()]
        files.left_out += [f"{table.place}: {reason}" for reason in table.unread]
        prefix = f"{name}#{table.sheet}/" if table.sheet else f"{name}#"
        yield from ((f"{table.place}:{row.line}", partial(draft_of, prefix, row)) for row in table.rows)


def _pages_or_sections(files: ParsedFiles, file: Path, name: str, encoding: str | None) -> _Parts:
    content, suffix = bytes_of(file), file.suffix.lower()
    try:
        if suffix == ".pdf":
            yield from _pages(files, file, name, content)
        else:
            sections = sections_of_docx(content) if suffix == ".docx" else sections_of_html(content, encoding)
            yield from _sections(file, name, sections)
    except NotInstalled as error:
        # Another machine may have imported it.
        files.incomplete.add(name)
        files.left_out.append(f"{file}: {error}")
    except Unreadable as error:
        raise RetinueError(f"{file}: {error}") from None


def _pages(files: ParsedFiles, file: Path, name: str, content: bytes) -> _Parts:
    pages = pages_of(content)
    if not any(page.text for page in pages):
        raise Unreadable("it has no text, so it may be a scan; run OCR on it first")
    if pictures := [str(page.number) for page in pages if not (page.text or page.is_blank)]:
        files.left_out.append(f"{file}: these pages have no text, and may be scans: {', '.join(pictures)}")
    for page in (page for page in pages if page.text):
        key, heading = f"{name}#page={page.number}", f"{file.stem}, page {page.number}"
        yield (
            f"{file}, page {page.number}",
            partial(draft_of_part, key, page.text, heading, {"page": page.number}),
        )


def _sections(file: Path, name: str, sections: list[Section]) -> _Parts:
    if not sections:
        raise Unreadable("it has no text")
    seen = Counter[str]()
    for section in sections:
        own = (section.headings or [file.stem])[-1][:150]
        seen[own] += 1
        key = f"{name}#{own}" + (f" #{seen[own]}" if seen[own] > 1 else "")
        heading = " > ".join(section.headings) or file.stem
        yield f"{file}, under `{own}`", partial(draft_of_part, key, section.text, heading, {})
