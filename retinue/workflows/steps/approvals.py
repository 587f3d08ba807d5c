"""The `approval` step: asks a person, and shows what led here and what would follow."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, takewhile
from typing import Any

from retinue.schemas.errors import Failure
from retinue.schemas.secrets import MASKED
from retinue.schemas.team_file.agent import Grant
from retinue.schemas.team_file.definition import Definition, ToolSpec, defaults_in
from retinue.schemas.team_file.steps import (
    AgentStep,
    ApprovalStep,
    PublishStep,
    RunStep,
    Step,
    ToolStep,
    walk,
)
from retinue.schemas.values.value import Value, as_text, encode
from retinue.teams.expressions.syntax import names_in
from retinue.workflows.holds import holds
from retinue.workflows.holds.summaries import facts_in, handles_secrets, one_line, reach_of, undo_of
from retinue.workflows.state.frames import Frame
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import evaluate


async def seek_approval(step: ApprovalStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    if scope.hold is None:
        question = await evaluate(scope, step.approval, args=frame.args, previous=previous)
        lines, calls = await _describe_consequences(step, scope, previous)
        sections = {"If approved": lines, "Why": _describe_grounds(step, scope, frame)}
        holds.open_hold(
            scope, "approval", as_text(question.shown), sections, settings=step, arguments=calls or None
        )
    answer = await holds.await_decision(scope)
    return Value.of(answer.model_dump(include={"hold_id", "decision", "by", "note"}))


def _describe_grounds(step: ApprovalStep, scope: Scope, frame: Frame) -> list[str]:
    """Lines for the approver that show the results that the step reads, and its input."""
    definition, masked = scope.definition, scope.state.chain.secrets.masked
    steps = [other for _, other in definition.team.steps()]
    secret = {it.id for it in steps if isinstance(it, ToolStep) and definition.tools[it.tool].sensitive}
    read = {name: scope.names[name] for name in names_in([step.approval, step.when]) if name in scope.names}
    shown = {
        name: MASKED if name in secret else masked(value.shown)
        for name, value in read.items()
        if name != "input"
    }
    # A sensitive result may have been passed on to here, so then only an author's own `input` is shown.
    if frame.args not in (scope.names["input"], *read.values()) and (
        step.input is not None or not handles_secrets(scope)
    ):
        shown[""] = masked(frame.args.shown)
    return [line for name, data in shown.items() for line in facts_in(name, data)]


async def _describe_consequences(
    step: ApprovalStep, scope: Scope, previous: Value
) -> tuple[list[str], dict[str, Any]]:
    """Describe each tool that can change something before the next approval.

    Also returns the arguments of the next step's calls, by tool, where they are known already.
    """
    team = scope.definition.team
    rests = _steps_after(step, team.flow) or _steps_after(step, team.finally_ or ())
    later = takewhile(lambda it: not isinstance(it, ApprovalStep) or it.when, chain(*rests))
    lines, calls = [], {}
    for _, other in walk(list(later)):
        for caller, grant, spec in _calls_of(other, scope.definition):
            if spec.acts:
                fixed = None
                if isinstance(other, AgentStep | ToolStep) and other in rests[0][:1]:
                    fixed = await _predict_arguments(scope, other, grant, previous)
                if fixed is not None:
                    calls[grant.tool] = fixed
                free = spec.parameter_names if isinstance(other, AgentStep) else []
                lines += _describe_call(
                    f"{caller} may call {grant.tool}",
                    None if spec.sensitive else fixed and scope.state.chain.secrets.masked_fields(fixed),
                    free,
                )
                lines.append(f"Reach: {reach_of(spec)}")
                lines += undo_of(scope, spec, grant.undo or spec.undo)
        lines += [f"A message goes out on `{other.publish}`"] if isinstance(other, PublishStep) else []
    return lines, calls


def _describe_call(call: str, fixed: dict[str, Any] | None, free: list[str]) -> list[str]:
    if fixed is None:
        return [call]
    parts = [f"{name}={encode(value).decode()}" for name, value in fixed.items()]
    parts += [f"{name}=its own choice" for name in free if name not in fixed]
    whole = f"{call}({', '.join(parts)})"
    return (
        [whole] if one_line(whole) == whole else [f"{call}; `retinue holds HOLD` shows these whole:", *parts]
    )


def _calls_of(step: Step, definition: Definition) -> Iterator[tuple[str, Grant, ToolSpec]]:
    if isinstance(step, ToolStep):
        yield "the flow", Grant(tool=step.tool, undo=step.undo), definition.tools[step.tool]
    for name in [step.id] * isinstance(step, RunStep) + [name for _, name in step.agents()]:
        yield from ((f"`{name}`", it, definition.tools[it.tool]) for it in definition.agents[name].tools)
    for _, path in step.teams():
        below = definition.teams[path]
        calls = [call for _, inner in below.team.steps() for call in _calls_of(inner, below)]
        yield from ((f"the sub-team `{below.team.name}`", grant, spec) for _, grant, spec in calls)


async def _predict_arguments(
    scope: Scope, step: AgentStep | ToolStep, grant: Grant, previous: Value
) -> dict[str, Any] | None:
    spec = scope.definition.tools[grant.tool]
    reads = set(names_in([step.input, grant.bind] if isinstance(step, AgentStep) else step.input))
    # The approval's own result is not known yet.
    if scope.step in reads:
        return None
    with suppress(Failure):
        args = previous
        if step.input is not None:
            outer = replace(scope, frames=scope.frames[:-1]).args
            args = await evaluate(scope, step.input, previous=previous, args=outer)
        if isinstance(step, AgentStep):
            args = await evaluate(scope, grant.bind, previous=previous, args=args)
        if args.ref is None:
            # An agent may choose the rest. A step gets the pinned defaults, whatever is deployed meanwhile.
            has_defaults = isinstance(step, ToolStep) and scope.state.revision > 1
            given = spec.arguments_from(args.data)
            return given | defaults_in(spec.parameters) | given if has_defaults else given
    return None


def _steps_after(target: Step, steps: Sequence[Step]) -> list[Sequence[Step]]:
    """What comes after a step in its own list, and then in each list around it."""
    for index, step in enumerate(steps):
        inside = [rest for _, body in step.bodies() for rest in _steps_after(target, body)]
        if inside or step.id == target.id:
            return [*inside, steps[index + 1 :]]
    return []
