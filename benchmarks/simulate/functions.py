"""Draws the function of a code step. It uses each part of `context`, and catches whatever it can."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from retinue import Context

FUNCTIONS_CALLS = {("pay", "p"), ("ship", "s"), ("refund", "r"), ("look", "l")}
"""Each tool that a function calls, with the last part of the reference that it gives it."""


def draw_function(
    seed: str, worker: str, runs: Counter[str], *, may_sleep: bool
) -> Callable[..., Awaitable[Any]]:
    """`runs` counts how often each function has begun. Some put that in a call, as others would the time."""

    async def work(context: Context, ref: str) -> str:
        dice = random.Random(f"{seed} {ref}")
        runs[ref] += 1
        memo = f"run {runs[ref]}" if dice.random() < 0.3 else ""

        async def request() -> None:
            messages: Any = [{"role": "user", "content": f"{ref} {memo}"}]
            await context.openai().chat.completions.create(model=context.model, messages=messages)

        async def refund() -> None:
            await context.approval(f'May it refund(ref="{ref}/r")?')
            await context.call("refund", ref=f"{ref}/r")

        parts: list[Callable[[], Awaitable[Any]]] = [
            request,
            refund,
            lambda: context.call("pay", ref=f"{ref}/p", memo=memo),
            lambda: context.call("look", ref=f"{ref}/l"),
            lambda: context.tools[-1](ref=f"{ref}/s"),
            lambda: context.ask(worker, f"{ref}/a"),
            lambda: context.sleep("20m" if may_sleep else "10s"),
        ]
        chosen = dice.sample(parts, 4)
        for group in (chosen[:1], chosen[1:3], chosen[3:]):
            await asyncio.gather(*(part() for part in group), return_exceptions=True)
        return "done"

    return work
