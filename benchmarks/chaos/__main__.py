import asyncio
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.chaos.run import chaos


def main(
    tasks: int = 1000,
    seed: int = 1,
    without: Annotated[
        list[str] | None,
        typer.Option(help="A safeguard to remove: in_doubt, approvals, budgets or inserts."),
    ] = None,
    keep: Annotated[
        Path | None, typer.Option(help="An empty folder in which to keep the home and the logs.")
    ] = None,
) -> None:
    """Exits 1 if a promise was broken."""
    if keep is not None:
        keep.mkdir(parents=True, exist_ok=True)
    outcome = asyncio.run(chaos(tasks, seed, without=without or (), folder=keep and keep.resolve()))
    for name, figure in outcome.figures.items():
        print(f"{name}: {figure}")
    for promise, cases in outcome.violations.items():
        print(
            f"{'BROKEN' if cases else 'kept  '}  {promise}"
            + (f": {len(cases)}, such as {cases[:5]}" if cases else "")
        )
    raise typer.Exit(bool(outcome.broken))


typer.run(main)
