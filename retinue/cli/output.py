"""Prints results to standard output, and all else to standard error.

Control characters in outside text are escaped.
"""

import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TextIO, TypeVar

import orjson
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from retinue.display import ACTIVE, usd

Node = TypeVar("Node")

out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

MOST_LISTED = 50
"""The most faults of one file that are listed."""

_WIDEST_PADDING = 60


def inert(text: str) -> str:
    """Escape the characters that would act on a terminal. The escapes are JSON's, so JSON keeps its meaning."""
    return ACTIVE.sub(lambda active: f"\\u{ord(active[0]):04x}", text)


def line(text: str, style: str = "") -> Text:
    return Text(inert(text).replace("\n", "\\n").replace("\t", " "), style)


def say(message: str, style: str = "dim") -> None:
    err.print(Text(inert(message), style))


def complain(message: str) -> None:
    say(message, "red")


def print_text(text: str) -> None:
    print(inert(text), flush=True)


def print_json(data: Any) -> None:
    print_text(orjson.dumps(data, option=orjson.OPT_INDENT_2).decode())


def print_rows(rows: Sequence[dict[str, Any]], *, empty: str) -> None:
    """A table in which no cell is cut or wrapped, so that ids can be copied and lines searched."""
    if not rows:
        say(empty)
        return
    columns = []
    for name in rows[0]:
        cells = [line(name, "bold"), *(line(_cell(row.get(name))) for row in rows)]
        numeric = any(type(row.get(name)) in (int, float) for row in rows)
        width = min(max(cell_len(cell.plain) for cell in cells), _WIDEST_PADDING)
        for cell in cells:
            (cell.pad_left if numeric else cell.pad_right)(max(width - cell_len(cell.plain), 0))
        columns.append(cells)
    for row in zip(*columns, strict=True):
        text = Text("  ").join(row)
        text.rstrip()
        out.print(text)


def _cell(value: Any) -> str:
    if isinstance(value, float) and 1e-12 <= abs(value) < 1e-4:
        return f"{value:.12f}".rstrip("0")
    return "-" if value is None else value if isinstance(value, str) else orjson.dumps(value).decode()


def print_tree(root: Node, label: Callable[[Node], Text], children: Callable[[Node], Sequence[Node]]) -> None:
    def draw(node: Node, own: str, below: str) -> None:
        out.print(Text.assemble((own, "dim"), label(node)))
        inside = children(node)
        for index, child in enumerate(inside, 1):
            last = index == len(inside)
            draw(child, below + ("└─ " if last else "├─ "), below + ("   " if last else "│  "))

    draw(root, "", "")


def figures(latency_ms: int | None, tokens: int | None, cost_usd: float | None) -> str:
    """Format whichever of time, tokens and cost are known."""
    parts = []
    if latency_ms is not None:
        parts.append(f"{latency_ms} ms" if latency_ms < 1000 else f"{latency_ms / 1000:.1f} s")
    if tokens:
        parts += [f"{tokens:,} tokens", usd(cost_usd)]
    return ", ".join(parts)


@contextmanager
def protect_stdout() -> Iterator[TextIO]:
    """Redirect whatever users' tools and their subprocesses print to standard error.

    Yields the real standard output.
    """
    sys.stdout.flush()
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        with os.fdopen(real, "w", errors="backslashreplace", closefd=False) as results:
            yield results
    finally:
        sys.stdout.flush()
        os.dup2(real, 1)
        os.close(real)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function that takes what is being done, how much is done, and the total.

    Without a terminal, it prints a line every few seconds.
    """
    from rich.progress import MofNCompleteColumn, Progress

    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=err,
        transient=True,
        disable=not err.is_terminal,
    )
    tasks: dict[str, Any] = {}
    said_at = time.monotonic()

    def advance(doing: str, done: int, total: int) -> None:
        nonlocal said_at
        if doing not in tasks:
            tasks[doing] = bar.add_task(doing)
        bar.update(tasks[doing], completed=done, total=total)
        if not err.is_terminal and time.monotonic() - said_at > 3:
            said_at = time.monotonic()
            say(f"{doing}: {done:,} of {total:,}")

    with bar if err.is_terminal else nullcontext():
        yield advance


class _Logs(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record), "dim" if record.levelno < logging.WARNING else "yellow")


def show_logs() -> None:
    """Show Retinue's own progress, and the warnings of other libraries."""
    logging.basicConfig(format="%(message)s", handlers=[_Logs()])
    logging.getLogger("retinue").setLevel(logging.INFO)
    # The driver logs each error that it also raises.
    logging.getLogger("clickhouse_connect").setLevel(logging.CRITICAL)


def hide_download_bars() -> None:
    """Without a terminal, hide the hub's progress bars. Call this before a team's tools are imported."""
    if not sys.stderr.isatty():
        # fastembed turns the bars on again. Only this variable overrides that, and the hub then warns.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        warnings.filterwarnings("ignore", "Cannot enable progress bars")
