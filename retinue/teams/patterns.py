"""Users' regular expressions. RE2 runs them, in time linear in the text."""

from functools import lru_cache
from typing import Any

import re2

from retinue.schemas.base import Mistake

_OPTIONS = re2.Options()
_OPTIONS.log_errors = False


@lru_cache(maxsize=512)
def compiled(pattern: str) -> Any:
    try:
        return re2.compile(pattern, _OPTIONS)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise Mistake(
            f"the pattern `{pattern}` is not valid ({reason})",
            "use RE2 syntax, which has no look-around or back-references",
        ) from None


def find(pattern: str, text: str) -> str | None:
    """The first match in the text."""
    match = compiled(pattern).search(text)
    return None if match is None else str(match.group())
