"""Reads JSON without changing a number. orjson reads a long integer as a float, and loses its last digits."""

import json
import math
import re
from decimal import Decimal
from typing import Any

import orjson

from retinue.schemas.errors import clip

INTEGERS = range(-(2**63), 2**64)
"""Those that a payload carries exactly."""

# Any float can be written in this many digits.
_FLOAT_DIGITS = 17
_LONG_NUMBER = re.compile(rb"[\d.]{%d}" % (_FLOAT_DIGITS + 1))


class Inexact(ValueError):
    def __init__(self, number: str) -> None:
        super().__init__(f"the number {clip(number, 40)} cannot be kept exactly; give it as text")


def loads(text: str, *, nan_is_null: bool = False) -> Any:
    """Raises a `ValueError` for what is not JSON, and `Inexact` for a number that would change."""

    def constant(name: str) -> None:
        if not (nan_is_null and name == "NaN"):
            raise Inexact(name)

    try:
        return json.loads(text, parse_int=_integer, parse_float=_float, parse_constant=constant)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def loads_strictly(text: str | bytes) -> Any:
    """As `loads`, but it also refuses half a character, and what is not JSON raises orjson's `JSONDecodeError`."""
    data = orjson.loads(text)
    encoded = text.encode() if isinstance(text, str) else text
    return loads(encoded.decode()) if _LONG_NUMBER.search(encoded) else data


def _integer(digits: str) -> int:
    if len(digits) > 20 or (number := int(digits)) not in INTEGERS:
        raise Inexact(digits)
    return number


def _float(digits: str) -> float:
    number = float(digits)
    is_long = (
        len(digits) > _FLOAT_DIGITS
        and len(digits.lower().partition("e")[0].replace(".", "").strip("-0")) > _FLOAT_DIGITS
    )
    if math.isinf(number) or (is_long and Decimal(digits) != Decimal(number)):
        raise Inexact(digits)
    return number
