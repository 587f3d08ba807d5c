"""Between rounds, a conversation takes up the definition that its worker serves, as a new task would."""

from retinue.schemas.limits import DEFAULT_ROUND_TOKENS
from retinue.schemas.payloads.calls import Refresh, Refreshed
from retinue.schemas.secrets import Secrets
from retinue.schemas.team_file.definition import Definition
from retinue.schemas.values.value import NONE
from retinue.workflows.context import history
from retinue.workflows.state.conversation import ConversationState
from retinue.workflows.state.scope import Scope
from retinue.workflows.task import exclusive
from retinue.workflows.task.deadline import halt_if_overdue
from retinue.workflows.task.start import parse_definition


async def take_up_current(scope: Scope, conversation: ConversationState) -> str | None:
    """Returns the reason if the conversation cannot have the current definition. No round may run then."""
    state, old = scope.state, scope.definition
    request = Refresh(version=state.version, model=conversation.model)
    current: Refreshed = await scope.compute_locally(request, Refreshed)
    if current.definition is None:
        return current.refusal
    scope.record("definition_changed", {"team_version": current.version, "from_version": state.version})
    _replace(scope, parse_definition(current.definition, state.revision), current.version)
    halt_if_overdue(scope)
    if (expression := scope.definition.team.exclusive) != old.team.exclusive:
        await exclusive.leave(scope)
        state.place, state.names["input"] = None, NONE
        if expression is not None:
            await exclusive.await_turn(scope, expression)
    await scope.checkpoint()
    return None


def _replace(scope: Scope, new: Definition, version: str) -> None:
    state, old = scope.state, scope.definition
    state.change_budgets(old.team, new.team)
    if new.team.budget.tokens is None:
        state.allow_further(DEFAULT_ROUND_TOKENS)
    state.deadline_is_near &= new.team.deadline == old.team.deadline
    # What was a secret stays one, since the transcripts still have it.
    state.chain.secrets.adopt(Secrets(fields=new.secret_fields))
    history.warn_of_newcomers(scope, new)
    for agent in new.team.agents:
        if agent.states and (now := state.role_states.get(agent.name)) and now not in agent.states:
            state.forget_role_state(agent.name)
            scope.warn(f"`{agent.name}` no longer has the state `{now}`, so it starts again in its first")
    # The outcome of a write may still come in after its tool has gone. No agent or step can call that tool.
    attempts = (it for it in state.journal.unconfirmed.values() if it.tool_in(new) is None)
    gone = {it.tool: it.tool_in(old) for it in attempts}
    state.definition = new.with_team(new.team, tools=new.tools | gone) if gone else new
    state.version = version


def model_of_all(definition: Definition) -> str | None:
    """The `model` with which a task was started, as far as its definition shows. Release 0.1.0 did not keep it."""
    used = {str(model) for it in definition.family() for models in it.models.values() for model in models}
    is_replaced = any(
        (agent.llm.model or it.team.llm.model) not in (None, it.models[agent.name][0].name)
        for it in definition.family()
        for agent in it.team.agents
    )
    return used.pop() if is_replaced and len(used) == 1 else None
