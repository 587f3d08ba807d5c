"""Draws a checked flow: as an outline for a terminal, or as a Mermaid flowchart."""

from collections.abc import Iterator, Sequence

from retinue.schemas.errors import clip
from retinue.schemas.team_file.definition import Definition
from retinue.schemas.team_file.steps import (
    AgentStep,
    ApprovalStep,
    FailStep,
    ForEachStep,
    HandoffStep,
    Judged,
    ParallelStep,
    PublishStep,
    RepeatStep,
    RunStep,
    SleepStep,
    Step,
    SupervisorStep,
    SwitchStep,
    TeamStep,
    ToolStep,
    Until,
    WaitStep,
)
from retinue.schemas.values.value import as_text
from retinue.teams.expressions.syntax import bare

Outline = tuple[str, list["Outline"]]
"""A label, and the outlines nested under it."""

_Exit = tuple[str, str]
"""A node that the flow leaves, and the label of that edge."""


def outline(definition: Definition) -> Outline:
    def of_steps(steps: Sequence[Step]) -> list[Outline]:
        return [(label_of(step, definition), list(inside(step))) for step in steps]

    def inside(step: Step) -> Iterator[Outline]:
        for _, path in step.teams():
            below = outline(definition.teams[path])
            yield from below[1] if isinstance(step, TeamStep) else [below]
        for title, body in titled_bodies(step):
            if isinstance(step, SwitchStep) or (isinstance(step, ParallelStep) and len(body) > 1):
                yield title or "in order", of_steps(body)
            else:
                yield from of_steps(body)

    team = definition.team
    ending = [("finally", of_steps(team.finally_))] if team.finally_ else []
    fallback: list[Outline] = [(f"if that fails: agent {team.fallback}", [])] if team.fallback else []
    return team.name, [*of_steps(team.flow), *fallback, *ending]


def mermaid(definition: Definition) -> str:
    chart = _Chart(definition)
    start = chart.node("input", "([{}])", [])
    exits = chart.sequence(definition.team.flow, [(start, "")])
    if fallback := definition.team.fallback:
        exits.append((chart.node(f"agent {fallback}", "({})", [(start, "if the flow fails")]), ""))
    result = chart.node("result", "([{}])", exits)
    chart.sequence(definition.team.finally_ or (), [(result, "finally")])
    return "\n    ".join(["flowchart TD", *chart.lines])


class _Chart:
    def __init__(self, definition: Definition) -> None:
        self.lines: list[str] = []
        self._definition = definition

    def node(self, label: str, shape: str, entries: list[_Exit]) -> str:
        name = f"n{len(self.lines)}"
        self.lines.append(name + shape.format(_quoted(label)))
        self._link(entries, name)
        return name

    def sequence(self, steps: Sequence[Step], exits: list[_Exit]) -> list[_Exit]:
        for step in steps:
            skipped = [(node, label or "skipped") for node, label in exits] if step.when else []
            exits = self._step(step, exits) + skipped
        return exits

    def _step(self, step: Step, entries: list[_Exit]) -> list[_Exit]:
        bodies = list(titled_bodies(step))
        shape = "{{{{{}}}}}" if bodies else "({})" if isinstance(step, AgentStep) else "[{}]"
        node = self.node(label_of(step, self._definition), shape, entries)
        if not bodies:
            return [] if isinstance(step, FailStep) else [(node, "")]
        exits = [way for title, body in bodies for way in self.sequence(body, [(node, title)])]
        if isinstance(step, RepeatStep):
            self._link([(last, "again") for last, _ in exits], node)
        if isinstance(step, SwitchStep) and step.switch[-1].when:
            exits.append((node, "else"))
        # Branches meet in a node, or a chart's edges would grow with the square of its steps.
        return [(self.node(" ", "(({}))", exits), "")] if len(exits) > 1 else exits

    def _link(self, entries: list[_Exit], target: str) -> None:
        self.lines += [f"{node} -->{label and f'|{_quoted(label)}|'} {target}" for node, label in entries]


def titled_bodies(step: Step) -> Iterator[tuple[str, Sequence[Step]]]:
    if isinstance(step, SwitchStep):
        return ((f"when {_short(case.when)}" if case.when else "else", case.steps) for case in step.switch)
    return (("", body) for _, body in step.bodies())


def label_of(step: Step, definition: Definition) -> str:
    subject = step.subject
    match step:
        case AgentStep():
            granted = ", ".join(grant.tool for grant in definition.agents[subject].tools)
            text = f"agent {subject}" + (granted and f", granted {granted}")
        case RunStep():
            text = f"run {step.run}" + (f", asking {', '.join(step.may_ask)}" if step.may_ask else "")
            text += f", granted {', '.join(grant.tool for grant in step.tools)}" if step.tools else ""
        case ToolStep():
            text = f"tool {subject} ({definition.tools[subject].effect})"
            text += f", undone by {undo}" if (undo := step.undo or definition.tools[subject].undo) else ""
        case WaitStep():
            text = f"wait for {subject}" + (f", at most {_duration(step.timeout)}" if step.timeout else "")
        case SleepStep(sleep=Until(until=until)):
            text = f"sleep until {_short(until)}"
        case SleepStep(sleep=float(seconds)):
            text = f"sleep {_duration(seconds)}"
        case SupervisorStep():
            workers = [
                worker if isinstance(worker, str) else f"team {definition.teams[worker.team].team.name}"
                for worker in step.workers
            ]
            text = f"supervisor {subject} of {', '.join(workers)}"
        case HandoffStep():
            text = f"handoff among {', '.join(step.handoff)}, at most {step.max_exchanges} times"
        case TeamStep():
            text = f"team {definition.teams[step.team].team.name}"
        case PublishStep():
            text = f"publish on {step.publish}"
        case ForEachStep():
            text = f"for each of {_short(step.for_each)}"
        case RepeatStep():
            text = f"repeat until {_short(step.until)}, at most {step.max} times"
        case ApprovalStep():
            text = f"approval: {_short(step.approval)}"
        case FailStep():
            text = f"fail: {_short(step.fail)}"
        case _:
            text = step.kind
    if isinstance(step, Judged):
        text += f", validated by {step.validator}" if step.validator else ""
        text += f", reviewed by {' and '.join(step.review.agent)}" if step.review else ""
    if step.id.partition("#")[0] != subject:
        text = f"{step.id}: {text}"
    return f"{text}, when {_short(step.when)}" if step.when else text


def _duration(seconds: float) -> str:
    units = {"d": 86400, "h": 3600, "m": 60}
    return next(
        (f"{seconds / size:g}{unit}" for unit, size in units.items() if not seconds % size), f"{seconds:g}s"
    )


def _short(template: object) -> str:
    return clip(" ".join(bare(as_text(template)).split()), 120)


def _quoted(label: str) -> str:
    """Quote a label.

    Mermaid reads HTML, Markdown and its own directives in one, unless they are written as codes.
    """
    return '"' + "".join(c if c.isalnum() or c in " _.,:()-" else f"#{ord(c)};" for c in label) + '"'
