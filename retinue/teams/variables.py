"""Reads the variables that a team file names. Their values never enter a definition."""

import os
import re
from collections.abc import Iterable

from retinue.schemas.base import VARIABLE
from retinue.schemas.errors import RetinueError


def variables(names: list[str], owner: str) -> dict[str, str]:
    values = {name: os.environ.get(name, "").strip() for name in names}
    if unset := [name for name, value in values.items() if not value]:
        raise RetinueError(f"{owner} needs the variable {unset[0]}; set it for the worker")
    return values


def filled(text: str, values: dict[str, str]) -> str:
    return VARIABLE.sub(lambda variable: values[variable[1]], text)


def redacted(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "[hidden]") if len(secret) >= 4 else text
    return text


def credentials(named: Iterable[str]) -> list[str]:
    """The values that no tool may pass on: those of the named variables, and of any that is named like a key.

    Short values are left out, since they may be ordinary words.
    """
    names = {*named, *(name for name in os.environ if re.search("(^|_)(KEY|TOKEN|SECRET|PASSWORD)$", name))}
    values = {value for name in names for value in re.split(r"[,\s]+", os.environ.get(name, ""))}
    return sorted((value for value in values if len(value) >= 12), key=len, reverse=True)
