"""The one event loop on which async tools run, so that they can share a client."""

import asyncio
import logging
import threading
from functools import cache

_starting = threading.Lock()

log = logging.getLogger("retinue")


@cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=_keep_running, args=(loop,), name="async tools", daemon=True).start()
    return loop


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    """A tool can stop the loop, or exit in a task of its own. Every later call would then wait in vain."""
    while True:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt) as error:
            log.warning("An async tool raised %s in the background.", type(error).__name__)
        else:
            log.warning("An async tool stopped the event loop, which starts again.")


def tool_loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _start_loop()
