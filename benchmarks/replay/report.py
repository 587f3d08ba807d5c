"""Writes the figures for a reader."""

from collections.abc import Callable

from benchmarks.replay import usage
from benchmarks.replay.measures import Figures
from benchmarks.replay.tools import Tool


def _stored(store: str) -> Callable[[Figures], str]:
    return lambda it: (
        f"{it.stored_bytes[store] / max(it.model_calls, 1):,.0f}" if store in it.stored_bytes else "-"
    )


_ROWS: dict[str, Callable[[Figures], str]] = {
    "Conversations replayed whole": lambda it: f"{it.whole} of {it.conversations}",
    "Conversations with nothing missing": lambda it: f"{it.nothing_missing} of {it.conversations}",
    "Identifiers present in the prompt": lambda it: f"{it.identifiers_present} of {it.identifiers}",
    "Writes with an argument that the prompt lacked": lambda it: f"{it.blind_writes} of {it.writes}",
    "Share of the messages that repeats the last request's start": lambda it: f"{it.repeated_share:.1%}",
    "The same, by bytes": lambda it: f"{it.repeated_bytes / max(it.message_bytes, 1):.1%}",
    "Model calls": lambda it: f"{it.model_calls:,}",
    "Input tokens": lambda it: f"{it.input_tokens:,}",
    "Of those, cached": lambda it: f"{it.cached_tokens / max(it.input_tokens, 1):.1%}",
    "Bill": lambda it: f"${it.usd:.4f}",
    "Time for each model call, with its tools": lambda it: (
        f"{it.seconds * 1000 / max(it.model_calls, 1):.0f} ms"
    ),
    "Temporal's history, bytes for each model call": _stored("history"),
    "Ledger, uncompressed bytes for each model call": _stored("ledger"),
    "Checkpoints, bytes for each model call": _stored("checkpoint"),
}


def report(figures: dict[str, Figures], tools: list[Tool]) -> str:
    """`figures` is keyed by each system's title."""
    table = [
        f"| | {' | '.join(figures)} |",
        "|---" * (len(figures) + 1) + "|",
        *(f"| {label} | {' | '.join(map(cell, figures.values()))} |" for label, cell in _ROWS.items()),
    ]
    terms = [
        f"A token is {usage.BYTES_PER_TOKEN} bytes of the tools and messages, in one form for all systems.",
        f"A prefix is cached from {usage.CACHE_MINIMUM_TOKENS:,} tokens, in steps of {usage.CACHE_STEP_TOKENS}.",
        f"A million tokens cost ${usage.INPUT_PRICE:.2f} as input, ${usage.CACHED_PRICE:.2f} as cached input"
        f" and ${usage.OUTPUT_PRICE:.2f} as output.",
        f"Writes: {', '.join(it.name for it in tools if it.is_write) or 'none'}.",
        f"Reads: {', '.join(it.name for it in tools if not it.is_write) or 'none'}.",
    ]
    faults = [
        f"{title}, {name}, round {number}: {cause}"
        for title, it in figures.items()
        for name, rounds in it.faults.items()
        for number, cause in rounds.items()
    ]
    return "\n\n".join("\n".join(lines) for lines in (table, terms, faults) if lines)
