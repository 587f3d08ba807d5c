"""Reads rows out of CSV, TSV and JSON Lines files, as people and spreadsheets save them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import orjson

from retinue.schemas import exact_json
from retinue.schemas.errors import RetinueError
from retinue.schemas.limits import DATA_FILE_BYTES, in_units

SEPARATED = (".csv", ".tsv")
JSON_LINES = (".jsonl", ".ndjson")

_SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 50
_LONE_COLUMN = re.compile("text|input|question|message|ticket|prompt|query|问题|文本|内容", re.IGNORECASE)
_FIGURE = re.compile(r"[\d\s:/.-]{5,}")


@dataclass(frozen=True)
class Row:
    line: int
    data: Any = None
    """A table's row is a mapping of text. A JSON line is whatever it holds."""
    problem: str = ""


def text_of(path: Path, encoding: str | None = None) -> str:
    if path.stat().st_size > DATA_FILE_BYTES:
        raise RetinueError(f"{path} is over {in_units(DATA_FILE_BYTES)}, which is the limit; split it")
    content = path.read_bytes()
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise RetinueError(f"{path} is a workbook or an archive, and not text; save it as CSV UTF-8")
    try:
        text = content.decode(encoding or json.detect_encoding(content))
    except LookupError:
        raise RetinueError(f"there is no encoding `{encoding}`; try utf-8, cp1252 or gb18030") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        remedy = "save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding gb18030"
        raise RetinueError(f"{path}:{line}: this is not {error.encoding.upper()} text; {remedy}") from None
    return re.sub("\r\n?", "\n", text.removeprefix("\ufeff"))


def rows_of(path: Path, encoding: str | None = None) -> list[Row]:
    """A file's rows, without the empty ones. A row that cannot be read has a `problem`, and affects no other."""
    if path.suffix.lower() in JSON_LINES:
        if re.match(r"\s*\[\s*(\n|\{)", text := text_of(path, encoding)):
            raise RetinueError(
                f"{path} is one JSON list; write each item on a line of its own, as `jq -c '.[]'` does"
            )
        return list(_json_lines(text))
    if path.suffix.lower() not in (*SEPARATED, ".txt"):
        raise RetinueError(f"{path} is not named .csv, .tsv or .jsonl; save it as one of those")
    return list(_table(path, text_of(path, encoding)))


def column_name(name: str) -> str:
    """Normalise a column's name, so that `Order ID`, `order-id` and `order_id` are equal."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _json_lines(text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                # orjson is the stricter of the two: it refuses half a character, for one.
                orjson.loads(line.strip())
                yield Row(number, exact_json.loads(line.strip()))
        except orjson.JSONDecodeError as error:
            yield Row(number, problem=f"this is not JSON ({error.msg})")
        except ValueError as error:
            yield Row(number, problem=str(error))


def _table(path: Path, text: str) -> Iterator[Row]:
    csv.field_size_limit(DATA_FILE_BYTES)
    if hint := re.match(r'"?sep=(.)"?\n', text):
        text, separator = text[hint.end() - 1 :], hint[1]
    else:
        separator = _separator_of(text)
    sample = [cells for _, cells in islice(_records(text, separator), _SAMPLE_ROWS) if cells]
    records = islice(_records(text, separator), _header_among(sample), None)
    if (first := next(records, None)) is None:
        return
    line, header = first
    if header is None:
        raise RetinueError(f"{path}:{line}: a quote in the header is never closed")
    if len(header) > 1 and any(re.search(r"\w[.!。]$|^.{120}", name) and len(name) > 12 for name in header):
        raise RetinueError(f"{path}:{line}: this row looks like data; add a first row that names the columns")
    if len(header) == 1 and (len(header[0].split()) > 3 or re.search("[?？!。]$", header[0])):
        raise RetinueError(
            f"{path}:{line}: this row looks like data; add a first row that names the column, `text`"
        )
    if twice := [
        name for name, count in Counter(map(column_name, filter(None, header))).items() if count > 1
    ]:
        raise RetinueError(f"{path}:{line}: two columns are named `{twice[0]}`; rename one, or add a header")
    names = [name for name in header if name]
    for line, cells in records:
        if cells is None:
            yield Row(line, problem="a quote is never closed, or is followed by more text in its cell")
        elif any(cell and not "".join(header[place : place + 1]) for place, cell in enumerate(cells)):
            remedy = f"put quotes around text that holds `{separator}`, or name the column"
            yield Row(line, problem=f"it has a cell under no column's name; {remedy}")
        elif cells != header:
            yield Row(
                line,
                dict.fromkeys(names, "") | {n: value for n, value in zip(header, cells, strict=False) if n},
            )


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str] | None]]:
    """Each record with its first line's number. After an unreadable record, parsing restarts at the next line."""
    source, line = io.StringIO(text), 1
    while (start := source.tell()) < len(text):
        reader = csv.reader(
            iter(source.readline, ""), delimiter=separator, skipinitialspace=True, strict=True
        )
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error:
            source.seek(start)
            alone = source.readline()
            # Much TSV is written with no quoting at all.
            yield line, [cell.strip() for cell in alone.split("\t")] if separator == "\t" else None
            line += 1
        else:
            while cells and not cells[-1]:
                cells.pop()
            yield from [(line, cells)] if cells else []
            line += reader.line_num


def _separator_of(text: str) -> str:
    """The separator that gives a header which the most rows fit. If none does, the file has one column."""

    def fit(separator: str) -> tuple[float, int]:
        read = [cells for _, cells in islice(_records(text[:200_000], separator), _SAMPLE_ROWS)]
        sample = [cells for cells in read if cells]
        start = _header_among(sample)
        width = len(sample[start]) if sample else 0
        fitting = sum(1 < len(cells) <= width for cells in sample[start:])
        return (fitting / len(read), width) if width > 1 else (0, 0)

    best, first = max(_SEPARATORS, key=fit), text.strip().partition("\n")[0].strip('" ')
    return best if fit(best)[0] and not _LONE_COLUMN.fullmatch(first) else "\x1f"


def _header_among(sample: list[list[str]]) -> int:
    """The index of the header row. A title or a note above it is narrower than most rows, or has a date in it."""
    widths = [sum(map(bool, cells)) for cells in sample]
    usual = max(set(widths), key=lambda width: (widths.count(width), width), default=0)
    for place, cells in enumerate(sample[:10]):
        if widths[place] > 1 and all(re.fullmatch(r"[a-z_]+", cell) for cell in cells):
            return place
        is_a_note = len(cells) == 2 and _FIGURE.fullmatch(cells[1])
        if widths[place] >= usual and not is_a_note:
            return place
    return 0
