"""The `approval` step: asks a person, and shows what led here and what would follow."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, takewhile

from retinue.schemas.definition import HUMAN_ASK
from retinue.schemas.errors import Failure
from retinue.schemas.steps import AgentStep, ApprovalStep, Step, ToolStep, walk
from retinue.schemas.team import Grant
from retinue.schemas.value import Value, as_text, encode
from retinue.teams.expressions.syntax import names_in
from retinue.workflows import holds
from retinue.workflows.scope import Scope
from retinue.workflows.state import Frame
from retinue.workflows.summaries import MASKED, facts_in, reach_of
from retinue.workflows.values import evaluate


async def seek_approval(step: ApprovalStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    if scope.hold is None:
        question = await evaluate(scope, step.approval, args=frame.args, previous=previous)
        sections = {
            "If approved": await _consequences(step, scope, previous),
            "Why": _grounds(step, scope, frame),
        }
        holds.open_hold(scope, "approval", as_text(question.shown), sections, settings=step)
    answer = await holds.decision(scope)
    return Value.of(answer.model_dump(include={"hold_id", "decision", "by", "note"}))


def _grounds(step: ApprovalStep, scope: Scope, frame: Frame) -> list[str]:
    """The results that the step reads, and its input."""
    definition = scope.definition
    steps = [other for _, other in definition.team.steps()]
    secret = {it.id for it in steps if isinstance(it, ToolStep) and definition.tools[it.tool].sensitive}
    read = {name: scope.names[name] for name in names_in([step.approval, step.when]) if name in scope.names}
    shown = {
        name: MASKED if name in secret else value.shown for name, value in read.items() if name != "input"
    }
    # A sensitive result may have been passed on to here, so then only an author's own `input` is shown.
    if frame.args not in (scope.names["input"], *read.values()) and (step.input is not None or not secret):
        shown[""] = frame.args.shown
    return [line for name, data in shown.items() for line in facts_in(name, data)]


async def _consequences(step: ApprovalStep, scope: Scope, previous: Value) -> list[str]:
    """Each tool that can change something before the next approval. For the next step, with its arguments."""
    team, tools = scope.definition.team, scope.definition.tools
    rests = _rests(step, team.flow) or _rests(step, team.finally_ or ())
    later = takewhile(lambda it: not isinstance(it, ApprovalStep) or it.when, chain(*rests))
    lines = []
    for _, other in walk(list(later)):
        if isinstance(other, AgentStep):
            caller, grants = f"`{other.agent}`", scope.definition.agents[other.agent].tools
        elif isinstance(other, ToolStep):
            caller, grants = "the flow", [Grant(tool=other.tool)]
        else:
            continue
        for grant in grants:
            if tools[grant.tool].effect != "read" and grant.tool != HUMAN_ASK:
                known = await _arguments(scope, other, grant, previous) if other in rests[0][:1] else ""
                lines += [f"{caller} may call {grant.tool}{known}", f"Reach: {reach_of(tools[grant.tool])}"]
    return lines


async def _arguments(scope: Scope, step: AgentStep | ToolStep, grant: Grant, previous: Value) -> str:
    spec = scope.definition.tools[grant.tool]
    reads = set(names_in([step.input, grant.bind] if isinstance(step, AgentStep) else step.input))
    # The approval's own result is not known yet.
    if spec.sensitive or scope.step in reads:
        return ""
    with suppress(Failure):
        args = previous
        if step.input is not None:
            outer = scope.frames[-2].args if len(scope.frames) > 1 else scope.names["input"]
            args = await evaluate(scope, step.input, previous=previous, args=outer)
        if isinstance(step, AgentStep):
            args = await evaluate(scope, grant.bind, previous=previous, args=args)
        if args.ref is None:
            fixed = spec.arguments_from(args.data)
            parts = [f"{name}={encode(value).decode()}" for name, value in fixed.items()]
            if isinstance(step, AgentStep):
                parts += [f"{name}=its own choice" for name in spec.parameter_names if name not in fixed]
            return f"({', '.join(parts)})"
    return ""


def _rests(target: Step, steps: Sequence[Step]) -> list[Sequence[Step]]:
    """What comes after a step in its own list, and then in each list around it."""
    for index, step in enumerate(steps):
        inside = [rest for _, body in step.bodies() for rest in _rests(target, body)]
        if inside or step.id == target.id:
            return [*inside, steps[index + 1 :]]
    return []
