"""The `retinue` command. Heavy libraries are imported inside commands, so that `--help` answers at once."""

import atexit
import gc
import sys
from typing import Annotated, Any

import typer

from retinue.cli.commands import (
    agents,
    bus,
    chat,
    console,
    files,
    holds,
    ledger,
    login,
    mcp,
    memory,
    processes,
    schedules,
    services,
    tasks,
    teams,
    worker,
)
from retinue.cli.output import complain, hide_download_bars, show_logs
from retinue.cli.trials import batch, evaluation, stress

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_PANELS: dict[str, list[Any]] = {
    "Teams": [teams.new, teams.check, teams.graph, teams.schema, login.login],
    "Tasks": [
        tasks.run,
        chat.chat,
        worker.worker,
        processes.signal,
        tasks.cancel,
        processes.undo,
        bus.publish,
        mcp.mcp,
    ],
    "Debugging and evaluating": [tasks.fork, batch.batch, evaluation.eval, stress.stress, chat.anchors],
    "People": [holds.holds, holds.approve, holds.reject, holds.retry, holds.resolve, console.serve],
    "The ledger": [ledger.tasks, ledger.trace, ledger.cost, ledger.sql, ledger.verify, ledger.expire],
    "Embedded services": [services.up, services.down, services.status],
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_command)
app.add_typer(bus.routes_app, name="routes", rich_help_panel="Tasks")
app.add_typer(schedules.app, name="schedule", rich_help_panel="Tasks")
app.add_typer(memory.app, name="memory", rich_help_panel="Teams")
app.add_typer(files.image_app, name="image", rich_help_panel="Tasks")
app.add_typer(files.document_app, name="document", rich_help_panel="Tasks")
app.add_typer(console.token_app, name="token", rich_help_panel="People")
app.add_typer(agents.app, name="agents", rich_help_panel="People")
app.add_typer(agents.tools_app, name="tools", rich_help_panel="People")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"retinue {version('retinue')}")
        raise typer.Exit


@app.callback()
def _retinue(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Runs teams of LLM agents as durable, budgeted Temporal workflows, with a ledger in ClickHouse.

    Start with: retinue new myteam
    """


def main() -> None:
    # A command is mostly imports, which create objects and no garbage. Collecting at the usual threshold, and
    # at exit, would take much of its time. Full collections have to stay frequent, since only those free a
    # workflow that a worker has kept for a while and then evicted.
    gc.set_threshold(50_000, 10, 1)
    atexit.register(gc.freeze)

    from retinue.schemas.base import Mistake
    from retinue.schemas.errors import RetinueError

    # A character that the terminal cannot encode is written as its escape.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    show_logs()
    hide_download_bars()
    try:
        app(prog_name="retinue")
    except (RetinueError, Mistake) as error:
        complain(str(error))
        sys.exit(2)
    except KeyError as error:
        from retinue.temporal.encryption import ENCODING, NO_KEY

        if ENCODING.decode() not in str(error):
            raise
        complain(NO_KEY)
        sys.exit(2)
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        sys.exit(2)
