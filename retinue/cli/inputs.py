"""Reads the INPUT of a command: JSON, text, `@file` or `-`."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import orjson

from retinue.schemas.errors import RetinueError
from retinue.schemas.hold import Hold
from retinue.schemas.limits import TASK_INPUT_BYTES, in_units
from retinue.schemas.values import exact_json

if TYPE_CHECKING:
    from retinue.client import Client
    from retinue.teams.load import LoadedTeam

# Indentation and UTF-16 make a file larger than the input in it.
_FILE_BYTES = 16 * TASK_INPUT_BYTES
_MEANT_AS_JSON = re.compile(r"""\s*(\{\s*["']|\[\s*[{"'])""")


def read_input(argument: str | None) -> Any:
    return None if argument is None else _parse(_text_in(argument), argument, as_text=False)


async def read_input_for(client: "Client", team: "str | LoadedTeam", argument: str | None) -> Any:
    """Parse a team's input. For a team that takes text, `42` is not a number.

    The team's schema is looked up only if the input's meaning depends on it.
    """
    if argument is None:
        return None
    text = _text_in(argument)
    with suppress(RetinueError):
        if isinstance(data := _parse(text, argument, as_text=False), str):
            return data
    takes_text = False
    # A task can be started while ClickHouse is down, or before any worker has served its team.
    with suppress(RetinueError):
        takes_text = (await client.definition(team)).team.input_schema == "string"
    return _parse(text, argument, as_text=takes_text)


def read_line(line: str, *, as_text: bool) -> Any:
    """Parse a line of `chat`, where a leading `@` does not name a file."""
    return line if as_text else _parse(line, "", as_text=False)


def read_data(argument: str, hold: Hold) -> Any:
    """Parse the data of `resolve`.

    For a step that gives text, `1.10` is text, and a person's answer keeps its spelling.
    """
    text = _text_in(argument)
    data = _parse(text, argument, as_text=(hold.data_schema or {}).get("type") == "string")
    return text if hold.kind == "question" and isinstance(data, float) and str(data) != text else data


def _text_in(argument: str) -> str:
    if argument == "-":
        return _text_of(sys.stdin.buffer, "standard input")
    if not argument.startswith("@"):
        return argument
    try:
        with Path(argument[1:]).expanduser().open("rb") as file:
            return _text_of(file, argument[1:])
    except OSError as error:
        raise RetinueError(
            f"cannot read {argument[1:201]} ({error.strerror}); text that starts with @ can be piped"
        ) from None


def _parse(text: str, argument: str, *, as_text: bool) -> Any:
    try:
        data = exact_json.loads_strictly(text)
    except exact_json.Inexact as error:
        if as_text:
            return text
        raise RetinueError(str(error)) from None
    except orjson.JSONDecodeError as error:
        is_meant = _MEANT_AS_JSON.match(text) or re.fullmatch(r"@.*\.json", argument, re.IGNORECASE)
        if is_meant and not as_text:
            raise RetinueError(f"the input looks like JSON, but is not: {error}") from None
        return text
    return text if as_text and not isinstance(data, str) else data


def _text_of(file: BinaryIO, name: str) -> str:
    content = file.read(_FILE_BYTES + 1)
    if content.startswith(b"%PDF-"):
        raise RetinueError(f"{name} is a PDF; `retinue document put` stores it, and prints the input to give")
    if len(content) > _FILE_BYTES:
        raise RetinueError(f"{name} is over the limit for an input, which is {in_units(TASK_INPUT_BYTES)}")
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").strip()
    except UnicodeDecodeError:
        raise RetinueError(f"{name} is not UTF-8 text; save it as UTF-8") from None
