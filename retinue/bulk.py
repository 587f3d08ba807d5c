"""Runs work on many items, a few at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")

OnProgress = Callable[[str, int, int], None]
"""A callback that takes what is being done, how much is done, and the total."""


async def each(items: Sequence[Item], work: Callable[[Item], Awaitable[None]], concurrency: int) -> None:
    pending = iter(items)

    async def work_through() -> None:
        for item in pending:
            await work(item)

    workers = [asyncio.create_task(work_through()) for _ in range(min(concurrency, len(items)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
