import asyncio
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.chaos.run import MIX, chaos
from benchmarks.chaos.sabotage import SABOTAGE


def main(
    tasks: int = 1000,
    seed: int = 1,
    without: Annotated[
        list[str] | None, typer.Option(help=f"A safeguard to remove: {', '.join(SABOTAGE)}.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(help=f"A kind of task to run: {', '.join(dict.fromkeys(MIX))}.")
    ] = None,
    keep: Annotated[
        Path | None, typer.Option(help="An empty folder in which to keep the home and the logs.")
    ] = None,
) -> None:
    """Exits 1 if a promise was broken."""
    if unknown := (set(without or ()) - set(SABOTAGE)) | (set(only or ()) - set(MIX)):
        raise typer.BadParameter(f"there is no `{min(unknown)}`; --help lists the choices")
    if keep is not None:
        keep.mkdir(parents=True, exist_ok=True)
    outcome = asyncio.run(
        chaos(tasks, seed, mix=only or MIX, without=without or (), folder=keep and keep.resolve())
    )
    for name, figure in outcome.figures.items():
        print(f"{name}: {figure}")
    for promise, cases in outcome.violations.items():
        print(
            f"{'BROKEN' if cases else 'kept  '}  {promise}"
            + (f": {len(cases)}, such as {cases[:5]}" if cases else "")
        )
    raise typer.Exit(bool(outcome.broken))


typer.run(main)
