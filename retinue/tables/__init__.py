"""Reads rows out of CSV, TSV, Excel and JSON Lines files, as people and spreadsheets save them."""

from retinue.tables.files import JSON_LINES, SEPARATED, SUFFIXES, WORKBOOKS, read, read_all
from retinue.tables.table import Cell, Declared, Options, Row, Table, column_name
from retinue.tables.text import text_of

__all__ = [
    "JSON_LINES",
    "SEPARATED",
    "SUFFIXES",
    "WORKBOOKS",
    "Cell",
    "Declared",
    "Options",
    "Row",
    "Table",
    "column_name",
    "read",
    "read_all",
    "text_of",
]
