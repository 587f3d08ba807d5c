"""The one event loop on which async tools run, so that they can share a client."""

import asyncio
import threading
from functools import cache

_starting = threading.Lock()


@cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async tools", daemon=True).start()
    return loop


def tool_loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _start_loop()
