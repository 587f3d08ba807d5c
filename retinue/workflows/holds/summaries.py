"""Writes the summary that a person reads about a hold, from recorded facts and in the engine's own layout."""

from collections.abc import Iterator
from typing import Any

from retinue.schemas.errors import clip
from retinue.schemas.limits import SUMMARY_BYTES
from retinue.schemas.secrets import MASKED
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.values.value import Value, as_text, encode
from retinue.workflows.state.scope import Scope

_LINES_PER_SECTION = 16
_CUT = "[Cut. `retinue holds HOLD` shows a call's arguments whole.]"


def summary_of(scope: Scope, headline: str, sections: dict[str, list[str]]) -> str:
    spent = scope.state.account.spent
    cost = "" if spent.cost_usd is None else f", ${spent.cost_usd:.6f}".rstrip("0").rstrip(".")
    tenant = scope.state.chain.tenant
    given = None if is_secretive(scope) else scope.state.chain.secrets.masked(scope.names["input"].shown)
    about = [] if given is None else [f"Input: {one_line(as_text(given), 300)}"]
    about += [] if tenant == "default" else [f"Tenant: {one_line(tenant)}"]
    ending = "\n".join(
        [f"Step: {one_line(scope.path)}", *about, f"Spent so far: {spent.tokens:,} tokens{cost}"]
    )

    parts = [one_line(scope.masked(headline), 1000)]
    for title, lines in sections.items():
        left_out = len(lines) - _LINES_PER_SECTION
        shown = lines[:_LINES_PER_SECTION] + ([f"and {left_out} more"] if left_out > 0 else [])
        parts += (
            ["\n  ".join([f"{title}:", *(one_line(scope.masked(line)) for line in shown)])] if lines else []
        )
    text = "\n\n".join(parts)
    if (cut := clip(text, SUMMARY_BYTES - len(ending.encode()))) != text:
        text = f"{cut}\n{_CUT}"
    return f"{text}\n\n{ending}"


def one_line(text: str, limit_bytes: int = 500) -> str:
    """Flatten and clip text, so that nothing a model or a ticket says can pose as another line of a summary."""
    return clip(" ".join(clip(text, 4 * limit_bytes).split()), limit_bytes)


def facts_in(name: str, data: Any) -> Iterator[str]:
    """A line for each field, such as `diagnosis.confidence: 0.7`."""
    if isinstance(data, dict) and data and name.count(".") < 2:
        for key, part in data.items():
            yield from facts_in(f"{name}.{key}".removeprefix("."), part)
    elif data is not None:
        yield f"{name}: {as_text(data)}" if name else as_text(data)


def handles_secrets(scope: Scope) -> bool:
    """Whether a sensitive tool's result may have been passed on to any of the task's steps."""
    return scope.definition.has_sensitive_tools or is_secretive(scope)


def is_secretive(scope: Scope) -> bool:
    """Whether the task is a child of a team that handles secrets."""
    return scope.state.parent is not None and scope.state.parent.secretive


def describe_input(scope: Scope, args: Value) -> list[str]:
    if handles_secrets(scope) and (args != scope.names["input"] or is_secretive(scope)):
        return [f"{MASKED}: it may hold a sensitive tool's result"]
    return list(facts_in("", scope.state.chain.secrets.masked(args.shown)))


def describe_call(
    scope: Scope, spec: ToolSpec, arguments: Value, undo: str | None = None
) -> dict[str, list[str]]:
    """The sections of a summary that show a call's exact arguments and what the tool can affect."""
    if spec.sensitive:
        lines = [f"{MASKED}; `retinue holds HOLD` shows them"]
    else:
        shown = scope.state.chain.secrets.masked_fields(arguments.shown)
        lines = [f"{name} = {encode(part).decode()}" for name, part in shown.items()]
        if len(lines) > _LINES_PER_SECTION or any(one_line(line) != line for line in lines):
            lines.insert(0, "(not shown exactly; `retinue holds HOLD` shows them whole)")
    return {f"Arguments of {spec.name}": lines, "Reach": [reach_of(spec), *undo_of(scope, spec, undo)]}


def undo_of(scope: Scope, spec: ToolSpec, undo: str | None) -> list[str]:
    """A line that says whether a call can be undone, unless that does not apply."""
    if scope.state.revision == 1 or scope.is_undo or not spec.acts:
        return []
    is_undone = undo and scope.state.outcome is None  # Nothing undoes what `finally` does.
    return [f"If the task fails, `{undo}` undoes it." if is_undone else "It cannot be undone."]


def reach_of(spec: ToolSpec) -> str:
    purpose = spec.description.partition("\n\n")[0]
    return f"{spec.name} ({spec.effect})" + (purpose and f": {purpose}")
