"""The time, from the running event loop. In the simulator, it is virtual."""

import asyncio
import time
from datetime import UTC, datetime


def monotonic() -> float:
    return asyncio.get_running_loop().time()


def now() -> datetime:
    wall_time = getattr(asyncio.get_running_loop(), "wall_time", time.time)
    return datetime.fromtimestamp(wall_time(), UTC)
