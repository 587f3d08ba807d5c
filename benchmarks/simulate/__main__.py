import gc
import os
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from math import ceil
from traceback import format_exception
from typing import Annotated

import typer

from benchmarks.simulate.sabotage import SABOTAGE
from benchmarks.simulate.scenario import TASKS_PER_SEED, Outcome, simulate

_SEEDS_SHOWN = 20
_SEEDS_PER_LINE = 100


def play(without: str | None, seed: int) -> Outcome:
    with SABOTAGE[without]() if without else nullcontext():
        try:
            return simulate(seed)
        except Exception as error:
            return Outcome(seed, [("the scenario ends", "".join(format_exception(error)))], Counter(), "")


def main(
    tasks: int = 100_000,
    seed: Annotated[
        int, typer.Option(help=f"The first. Each seed is one team with {TASKS_PER_SEED} tasks.")
    ] = 1,
    without: Annotated[
        str | None, typer.Option(help=f"A safeguard to remove: {', '.join(SABOTAGE)}.")
    ] = None,
    processes: int = os.cpu_count() or 1,
) -> None:
    """Exits 1 if a promise was broken."""
    if without not in (None, *SABOTAGE):
        raise typer.BadParameter(f"there is no `{without}`; --help lists the choices")
    started, figures, failed = time.monotonic(), Counter[str](), 0
    # Or the collector would spend much of the time on the modules' own objects.
    gc.freeze()
    with ProcessPoolExecutor(processes) as pool:
        for outcome in pool.map(partial(play, without), range(seed, seed + ceil(tasks / TASKS_PER_SEED))):
            figures += outcome.figures
            failed += bool(outcome.violations)
            if (outcome.seed - seed + 1) % _SEEDS_PER_LINE == 0:
                print(f"Up to seed {outcome.seed}, in {time.monotonic() - started:.0f} s.", flush=True)
            if outcome.violations and failed <= _SEEDS_SHOWN:
                promise, case = outcome.violations[0]
                print(f"BROKEN  {promise}: {case}", flush=True)
                print(
                    f'        Run it again: make simulate ARGS="--seed {outcome.seed} --tasks {TASKS_PER_SEED}"'
                )
    for name, figure in sorted(figures.items()):
        print(f"{name}: {figure:,}")
    print(f"{failed} seeds broke a promise, in {time.monotonic() - started:.0f} s.")
    raise typer.Exit(bool(failed))


if __name__ == "__main__":
    typer.run(main)
