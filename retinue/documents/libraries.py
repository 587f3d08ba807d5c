"""Turns what goes wrong in a format's library into an error that a user can act on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from retinue.schemas.errors import clip

INSTALL = "pip install 'retinue[documents]'"

# pypdf warns of each flaw that it has worked around, and few real files have none.
logging.getLogger("pypdf").setLevel(logging.ERROR)


class Unreadable(ValueError):
    pass


class NotInstalled(Unreadable):
    pass


@contextmanager
def reading(format: str) -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except ImportError:
        raise NotInstalled(f"reading {format} needs an extra: {INSTALL}") from None
    except Exception as error:
        said = clip(str(error) or type(error).__name__, 100)
        raise Unreadable(f"it cannot be read as {format} ({said})") from None
