"""Reads and writes Excel's .xlsx files."""

import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from datetime import datetime, time
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils import column_index_from_string

from retinue.schemas.errors import RetinueError, clip
from retinue.schemas.limits import DATA_FILE_BYTES, in_units
from retinue.tables.table import Cell, Record, record_of

# These three are Excel's limits.
_DIGITS = 15
_CELL_CHARACTERS = 32_767
_SHEET_ROWS = 1_048_576

# XML has no control characters, so a workbook spells them as `_x000D_`.
_ESCAPED = re.compile("_x(00[01][0-9A-F]|FFF[EF])_")
_TO_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_NOT_CALCULATED = "holds a formula that has not been calculated; open the file in a spreadsheet, and save it"
_FORMULA_ALONE = re.compile(
    rb'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>'
)
_MERGED = re.compile(rb'<mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')
_ID_FORMAT = re.compile(r'(?=.*00)(?:"[^"0]*"|\\[^0]|[0 ()-])*0')
_UNCALCULATED = re.compile(rb'fullCalcOnLoad="(1|true)"')


def sheets_in(path: Path) -> dict[str, tuple[list[Record], bool]]:
    """Each sheet's records, and whether the sheet is visible."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > DATA_FILE_BYTES:
                raise RetinueError(f"{path} unpacks to over {in_units(DATA_FILE_BYTES)}, which is the limit")
            # A program that writes formulas leaves their values to Excel, and stores nothing or 0 meanwhile.
            has_values = not _UNCALCULATED.search(archive.read("xl/workbook.xml"))
            with warnings.catch_warnings(), path.open("rb") as file:
                warnings.simplefilter("ignore")  # They are about styles and extensions, which are not read.
                with closing(openpyxl.load_workbook(file, read_only=True, data_only=has_values)) as workbook:
                    return {
                        it.title: (
                            list(_records(it, archive.read(it._worksheet_path))),
                            it.sheet_state == "visible",
                        )
                        for it in workbook.worksheets
                    }
    except (RetinueError, OSError):
        raise
    except Exception as error:
        raise RetinueError(
            f"{path} cannot be read as a workbook ({clip(str(error), 100)}); save it as .xlsx, with no password"
        ) from None


def _records(sheet: Any, xml: bytes) -> Iterator[Record]:
    """In read-only mode, openpyxl shows neither merged cells nor formulas with no value, so `xml` gives those."""
    no_value = {int(row): f"{column.decode()}{int(row)}" for column, row in _FORMULA_ALONE.findall(xml)}
    merged = {
        (int(top), column_index_from_string(column.decode()) - 1): int(end)
        for column, top, end in _MERGED.findall(xml)
    }
    carried: dict[int, tuple[Cell, int]] = {}
    # Some programs state a wrong size, and the rows past it would be lost.
    sheet.reset_dimensions()
    for line, row in enumerate(sheet.iter_rows(), 1):
        cells = list(map(_value_of, row))
        faults = [
            f"{it.coordinate} {fault}" for it in row if it.value is not None and (fault := _fault_of(it))
        ]
        if line in no_value:
            cells, faults = [*cells, "="], [f"{no_value[line]} {_NOT_CALCULATED}"]
        if any(cell != "" for cell in cells):
            carried = {place: it for place, it in carried.items() if it[1] >= line}
            for place, (value, _) in carried.items():
                cells += [""] * (place + 1 - len(cells))
                cells[place] = value
            if merged:
                carried |= {
                    at: (cell, merged[line, at]) for at, cell in enumerate(cells) if (line, at) in merged
                }
            record = record_of(line, cells, f"the cell {faults[0]}" if faults else "")
            record.empty_at_end = 0
            yield record


def _fault_of(cell: Any) -> str:
    if cell.data_type == "e":
        return f"holds the error {cell.value}"
    if cell.data_type == "f":
        return _NOT_CALCULATED
    if cell.data_type == "n" and abs(cell.value) >= 10**_DIGITS:
        return f"holds a number of over {_DIGITS} digits, of which a spreadsheet drops the rest; enter it as text"
    return ""


def _value_of(cell: Any) -> Cell:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str) or cell.data_type == "f":
        text = _ESCAPED.sub(lambda found: chr(int(found[1], 16)), str(value))
        return text.replace("\r\n", "\n").strip()
    if isinstance(value, datetime):
        return value.date() if value.time() == time() else value
    if type(value) is float:
        # Excel shows 15 digits, so that 0.1 + 0.2 is 0.3.
        value = float(f"{value:.{_DIGITS}g}")
        value = int(value) if value.is_integer() else value
    if type(value) is int and value >= 0 and _ID_FORMAT.fullmatch(cell.number_format or ""):
        return _as_formatted(value, cell.number_format)
    return value  # type: ignore[no-any-return]


def _as_formatted(number: int, format: str) -> str:
    """A postcode or an invoice number, whose leading zeros and dashes are part of it and only in its format."""
    places = format.count("0")
    digits = str(number).zfill(places)
    parts = iter([digits[: len(digits) - places + 1], *digits[len(digits) - places + 1 :]])
    return re.sub(r'0|["\\]', lambda found: next(parts) if found[0] == "0" else "", format)


def write(path: Path, names: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Write numbers, booleans and text. No text becomes a formula, and none is cut.

    A text that is too long for a cell goes on in further columns, and too many rows on further sheets.
    """
    pieces = [[_pieces(value) for value in row] for row in rows]
    widths = [max((len(row[place]) for row in pieces), default=1) for place in range(len(names))]
    header = [
        f"{name} ({part + 1})" if part else name
        for name, width in zip(names, widths, strict=True)
        for part in range(width)
    ]
    workbook = openpyxl.Workbook(write_only=True)
    for start in range(0, len(rows) or 1, _SHEET_ROWS - 1):
        sheet = workbook.create_sheet()
        sheet.freeze_panes = "A2"
        sheet.append(_cells(sheet, (_pieces(name)[0] for name in header)))
        for row in pieces[start : start + _SHEET_ROWS - 1]:
            padded = ([*own, *[None] * (width - len(own))] for own, width in zip(row, widths, strict=True))
            sheet.append(_cells(sheet, (piece for own in padded for piece in own)))
    workbook.save(path)


def _pieces(value: Any) -> list[Any]:
    if type(value) in (int, float) and abs(value) >= 10**_DIGITS:
        return [str(value)]
    if not isinstance(value, str) or not value:
        return [value]
    # Excel counts an emoji as two characters, and an escape takes seven.
    size = _CELL_CHARACTERS // (7 if _TO_ESCAPE.search(value) else 1 if max(value) <= "\uffff" else 2)
    return [
        _TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", value[start : start + size])
        for start in range(0, len(value), size)
    ]


def _cells(sheet: Any, values: Iterable[Any]) -> list[Any]:
    cells = []
    for value in values:
        cells.append(cell := WriteOnlyCell(sheet, value))
        if isinstance(value, str):
            cell.data_type = "s"
    return cells
