"""The `agent` step: admits the agent, puts its loop together, and offers the result for review."""

from retinue.schemas.team_file.steps import AgentStep
from retinue.schemas.values.value import Value, as_text
from retinue.workflows.agent import citations, reviews, roles
from retinue.workflows.agent.agent_loop import AgentLoop
from retinue.workflows.agent.grants import tool_offers
from retinue.workflows.agent.output_schemas import OutputSchemas, build_schemas
from retinue.workflows.agent.tool_round import ToolRound
from retinue.workflows.calls import revision1
from retinue.workflows.context.instructions import Paragraph, join_paragraphs, paragraphs_for
from retinue.workflows.context.revision1 import ShortContext
from retinue.workflows.context.turn_context import Context, WholeContext
from retinue.workflows.memory import caching
from retinue.workflows.state.assignments import Assignment
from retinue.workflows.state.frames import Frame, Turn
from retinue.workflows.state.journal import Work
from retinue.workflows.state.scope import Scope
from retinue.workflows.state.values import evaluate, load_data

_SHARED_KEYS = ("id", "agent", "input", "requires", "validator", "review")


async def take_turn(step: AgentStep, scope: Scope, frame: Frame, previous: Value) -> Value:
    agent, assignment = scope.definition.agents[step.agent], _as_assignment(step)
    turn = frame.progress = frame.progress or _new_turn(scope, assignment)
    assert isinstance(turn, Turn)
    work = Work(scope.path, frame.started_at, turn.writes if step.review else None)
    scope = scope.within(work)
    visible = {"args": frame.args, "previous": previous} | assignment.visible
    if not turn.is_admitted:
        await roles.admit(step, scope, frame, turn, visible)
        await citations.add_input(scope, assignment, frame, turn, visible)
        turn.is_admitted = True

    schemas = await build_schemas(scope, assignment, turn, visible)
    paragraphs = await _write_instructions(scope, assignment, turn, visible, schemas)
    make_context = ShortContext if scope.state.revision == 1 else WholeContext
    context: Context = make_context(
        scope, assignment, frame, turn, paragraphs, tool_offers(scope.definition, agent)
    )
    tools = ToolRound(scope, agent, turn, context, visible, step.requires, assignment.takes_over, work)
    question = None
    if not (turn.anchors or context.remembers):
        question = caching.question_for(scope, agent, step, join_paragraphs(paragraphs), frame.args)
    cache = caching.AnswerCache(scope, turn, question)
    result = await AgentLoop(scope, assignment, agent, turn, context, tools, schemas, cache).run()

    if step.review is not None:
        await reviews.sample_for_review(scope, step.review, visible, result, work)
    return result


def _as_assignment(step: AgentStep) -> Assignment:
    if isinstance(step, Assignment):
        return step
    return Assignment(**{key: value for key, value in step if key in _SHARED_KEYS})


def _new_turn(scope: Scope, step: Assignment) -> Turn:
    return Turn(record=revision1.first_record(step.takes_over)) if scope.state.revision == 1 else Turn()


async def _write_instructions(
    scope: Scope, step: Assignment, turn: Turn, visible: dict[str, Value], schemas: OutputSchemas
) -> list[Paragraph]:
    agent, dispatch = scope.definition.agents[step.agent], scope.frames[-1].dispatch
    assert dispatch is not None
    text = await load_data(scope, await evaluate(scope, agent.instructions, **visible), "`instructions`")
    return paragraphs_for(
        agent,
        as_text(text),
        [*roles.duties(agent, turn, dispatch), Paragraph(step.duty, step.duty_varies)],
        [scope.definition.tools[name].wire_name for name in step.requires],
        schemas.asked_for,
        schema_varies=step.duty_varies or agent.schema_varies,
    )
