"""Reads text files and JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import orjson

from retinue.schemas.errors import RetinueError
from retinue.schemas.limits import DATA_FILE_BYTES, in_units
from retinue.schemas.values import exact_json
from retinue.tables.table import Row


def bytes_of(path: Path) -> bytes:
    if path.stat().st_size > DATA_FILE_BYTES:
        raise RetinueError(f"{path} is over {in_units(DATA_FILE_BYTES)}, which is the limit; split it")
    return path.read_bytes()


def text_of(path: Path, encoding: str | None = None) -> str:
    content = bytes_of(path)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise RetinueError(f"{path} is a workbook or an archive, and not text; save it as .xlsx or as CSV")
    try:
        text = content.decode(encoding or json.detect_encoding(content))
    except LookupError:
        raise RetinueError(f"there is no encoding `{encoding}`; try utf-8, cp1252 or gb18030") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        remedy = "save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding gb18030"
        raise RetinueError(f"{path}:{line}: this is not {error.encoding.upper()} text; {remedy}") from None
    return re.sub("\r\n?", "\n", text.removeprefix("\ufeff"))


def json_lines(path: Path, text: str) -> Iterator[Row]:
    if re.match(r"\s*\[\s*(\n|\{)", text):
        raise RetinueError(
            f"{path} is one JSON list; write each item on a line of its own, as `jq -c '.[]'` does"
        )
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        try:
            if line:
                yield Row(number, exact_json.loads_strictly(line))
        except orjson.JSONDecodeError as error:
            yield Row(number, problem=f"this is not JSON ({error.msg})")
        except ValueError as error:
            yield Row(number, problem=str(error))
