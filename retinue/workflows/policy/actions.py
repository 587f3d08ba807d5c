"""Chooses which of an agent's declared actions a request asks for."""

from dataclasses import dataclass

from retinue.schemas.team_file.agent import Agent
from retinue.schemas.team_file.contract import Action, is_triggered


@dataclass(frozen=True)
class UnclearRequest:
    question: str
    is_vague: bool
    """False if the request is clear, but the agent's current state does not allow that action."""


def choose_action(agent: Agent, state: str, request: str, clarification: str) -> str | UnclearRequest:
    legal = agent.states[state].actions
    if request.strip() in legal:
        return request.strip()
    for words in [clarification, request]:
        named = list(dict.fromkeys(name for _, name, it in agent.actions() if is_triggered(name, it, words)))
        asked = [name for name, action in legal.items() if is_triggered(name, action, words)]
        if len(asked) == 1 and named == asked:
            return asked[0]
    options = "; ".join(_describe(name, action) for name, action in legal.items()) or "nothing"
    if (illegal := [name for name in named if name not in legal]) and not asked:
        return UnclearRequest(
            f"`{agent.name}` cannot `{illegal[0]}` while it is `{state}`. It can: {options}.", False
        )
    return UnclearRequest(f"What should `{agent.name}` do? It can: {options}.", True)


def _describe(name: str, action: Action) -> str:
    words = [it for it in action.triggers if it != name]
    return name + (f" ({', '.join(words)})" if words else "")
