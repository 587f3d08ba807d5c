"""Consults an agent that is not a step of the flow: one that sums a hold up, or sorts a failure."""

from dataclasses import replace
from typing import Any

from retinue.schemas.steps import AgentStep
from retinue.workflows.scope import Scope
from retinue.workflows.state import Track
from retinue.workflows.values import carried, data_of


async def aside(scope: Scope, agent: str, brief: Any, track: Track) -> Any:
    """It is budgeted and recorded like any step, and never holds. `track` keeps its progress."""
    if track.index == 0 and track.frame is None:
        track.previous = await carried(scope, brief)
    step = AgentStep(id=f"({agent})", agent=agent)
    answer = await scope.run.follow([step], replace(scope, is_aside=True), track)
    return await data_of(scope, answer, f"the answer of `{agent}`")
