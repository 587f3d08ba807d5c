"""Agent steps that the engine makes up: a subtask, a peer's turn, a judgement, a summary, a fallback."""

from dataclasses import replace
from typing import Any, Self

from pydantic import Field, InstanceOf

from retinue.schemas.team_file.steps import AgentStep
from retinue.schemas.values.value import Value
from retinue.workflows.policy.forms import Form
from retinue.workflows.state.frames import Track
from retinue.workflows.state.journal import Work
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import load_data, make_value


class Assignment(AgentStep):
    duty: str = ""
    """Text that is appended to the agent's instructions."""
    duty_varies: bool = False
    """True if the agent's next assignment may have a different `duty`."""
    note: str = ""
    """Text that the agent is shown after its input."""
    form: InstanceOf[Form] | None = None
    visible: dict[str, Value] = Field(default_factory=dict)
    """The values that the agent's expressions read, where they differ from the input that it is shown."""
    takes_over: list[InstanceOf[Work]] = Field(default_factory=list)
    """Earlier tries at this work. If the agent asks for one of their writes again, it gets that result."""
    receiver: str = ""
    is_consultation: bool = False
    """The agent sees only its input: no anchors, and no history."""
    is_internal: bool = False
    """The answer is for the engine, so it gets no anchor and does not change the agent's state."""

    def sent_by(self, sender: str) -> Self:
        return self.model_copy(update={"sender": sender})


async def assign(scope: Scope, assignment: Assignment, brief: Any, track: Track) -> Any:
    """Run an assignment and return the agent's answer as data.

    It is budgeted and recorded like any step. `track` keeps its progress.
    """
    if track.index == 0 and track.frame is None:
        track.previous = brief if isinstance(brief, Value) else await make_value(scope, brief)
    answer = await scope.run.perform(assignment, scope, track)
    return await load_data(scope, answer, f"the answer of `{assignment.agent}`")


async def ask_aside(scope: Scope, agent: str, brief: Any, track: Track) -> Any:
    """Ask an agent for an answer that the task can do without. Trouble there never opens a hold."""
    assignment = Assignment(id=f"({agent})", agent=agent, is_internal=True)
    return await assign(replace(scope, is_aside=True), assignment, brief, track)
