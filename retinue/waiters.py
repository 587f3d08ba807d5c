"""For a task that sends the requests of others in batches, while they wait."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

log = logging.getLogger("retinue")


@contextmanager
def answering(waiters: Sequence[asyncio.Future[Any]], name: str) -> Iterator[None]:
    """However the block ends, no waiter is left waiting. An error goes to them, and the sender goes on."""
    try:
        yield
    except Exception as error:
        log.exception("A batch of %s has failed.", name)
        for waiter in waiters:
            if not waiter.done():
                waiter.set_exception(error)
    finally:
        for waiter in waiters:
            waiter.cancel()
