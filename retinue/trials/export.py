"""Writes rows to a file, as JSON Lines or for a spreadsheet."""

import csv
import io
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import orjson

from retinue import tables
from retinue.schemas.errors import RetinueError
from retinue.schemas.values.value import as_text

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")


def check_target(path: Path, *sources: Path) -> None:
    """Check the output path before the work starts, so that no result is lost."""
    if path.suffix.lower() not in (*tables.SEPARATED, ".xlsx", *tables.JSON_LINES):
        raise RetinueError(f"{path} is not named .csv, .tsv, .xlsx or .jsonl")
    if not path.parent.is_dir():
        raise RetinueError(f"there is no folder {path.parent}")
    if path.exists() and any(map(path.samefile, sources)):
        raise RetinueError(f"{path} is also the input; choose another name")


def write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    if path.suffix.lower() in tables.JSON_LINES:
        path.write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))
        return
    flat = [_flattened(row) for row in rows]
    names = list(
        dict.fromkeys(
            name
            for key in (rows[0] if rows else ())
            for row in flat
            for name in row
            if name.partition(".")[0] == key
        )
    )
    if path.suffix.lower() == ".xlsx":
        from retinue.tables import workbooks

        workbooks.write(path, names, [[_typed_cell(row.get(name)) for name in names] for row in flat])
        return
    path.write_bytes(as_csv(names, flat, "\t" if path.suffix.lower() == ".tsv" else ","))


def as_csv(names: Sequence[str], rows: Sequence[dict[str, Any]], separator: str = ",") -> bytes:
    """Excel needs the byte order mark to read UTF-8. The quotes keep a cell whole where `;` is the separator."""
    writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
    return text.getvalue().encode("utf-8-sig")


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    """Give each field of a mapping a column of its own."""
    flat: dict[str, Any] = {}
    for name, value in row.items():
        if isinstance(value, dict) and 0 < len(value) <= 100:
            flat |= {f"{name}.{key}": part for key, part in value.items()}
        elif value is not None or name not in ("input", "data", "expected"):
            flat[name] = value
    return flat


def _typed_cell(value: Any) -> Any:
    return as_text(value) if isinstance(value, dict | list) else value


def _cell(value: Any) -> str | int | float | Decimal:
    if type(value) in (int, float, Decimal):
        return value  # type: ignore[no-any-return]
    text = "" if value is None else as_text(value)
    # A program that splits on another separator would start a cell after it.
    return re.sub(r"(?<=[;\t])(?=[=@])", "'", f"'{text}" if _FORMULA.match(text) else text)
