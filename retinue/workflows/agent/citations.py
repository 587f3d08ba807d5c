"""Keeps track of the anchors and images that an agent has been shown, which are all that it may cite."""

from retinue.schemas.payloads.calls import ToolReply
from retinue.schemas.team_file.contract import anchors_in
from retinue.schemas.team_file.definition import ToolSpec
from retinue.schemas.values.document import attachments_in
from retinue.schemas.values.image import images_in
from retinue.schemas.values.value import Value, as_text
from retinue.teams.expressions.syntax import names_in
from retinue.workflows.context import history
from retinue.workflows.memory import anchors
from retinue.workflows.state.assignments import Assignment
from retinue.workflows.state.frames import Frame, Turn
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import load_data


async def add_input(
    scope: Scope, step: Assignment, frame: Frame, turn: Turn, visible: dict[str, Value]
) -> None:
    """Choose the anchors that the turn begins with, and note the images and documents in its input."""
    # A judge sees only the work, and so does whoever else the engine consults.
    if scope.state.has_anchors and not (scope.is_aside or step.is_consultation):
        names = {**scope.names, **visible}
        shown = await anchors.select_for_turn(
            scope,
            frame.args,
            [names[name] for name in names_in(step.input) if name in names],
            with_answers=scope.state.revision == 1 or history.is_given_the_message(scope, step, frame),
        )
        turn.anchors, turn.shown = anchors.format_for_prompt(scope, shown), [anchor.id for anchor in shown]
    agent = scope.definition.agents[step.agent]
    if agent.deals_in_images or scope.definition.declares_documents or frame.args.ref is None:
        text = as_text(await load_data(scope, frame.args, "an input with images or documents"))
        turn.images = images_in(text) if agent.deals_in_images else []
        turn.documents = attachments_in(text, has_vision=agent.vision) if scope.state.revision > 1 else []


def add_result(scope: Scope, turn: Turn, spec: ToolSpec, reply: ToolReply, excerpt: str) -> str:
    """Note a result's images, and give the result an anchor. Returns the label that shows the anchor."""
    if scope.definition.agents[scope.agent].deals_in_images:
        turn.images = list(dict.fromkeys([*turn.images, *images_in(excerpt)]))
    if not scope.state.has_anchors:
        return ""
    anchor = anchors.add(scope, "DATA", spec.name, reply.result, spec.name)
    read = [seen.key for seen in reply.saw if spec.layer == "case" and anchors_in(seen.key) == [seen.key]]
    turn.shown = list(dict.fromkeys([*turn.shown, *read, anchor.id]))
    return f"[{anchor.id}] "
