"""Decides when an agent's answer may come from the cache, and when one may go into it."""

from contextlib import suppress
from dataclasses import dataclass

from temporalio.exceptions import ActivityError

from retinue.schemas.ledger.facts import CacheHit
from retinue.schemas.memory import CachedAnswer
from retinue.schemas.payloads.calls import ModelReply
from retinue.schemas.payloads.child_protocol import RunMode
from retinue.schemas.payloads.memory_calls import KeepAnswer, Question, RecallAnswer
from retinue.schemas.team_file.agent import Agent
from retinue.schemas.team_file.steps import AgentStep
from retinue.schemas.values.value import Value, digest
from retinue.teams.expressions.syntax import names_in
from retinue.workflows.runtime.scheduler import ONCE
from retinue.workflows.state.assignments import Assignment
from retinue.workflows.state.frames import Turn
from retinue.workflows.state.scope import Scope, load_of

# The cache is never worth waiting for.
_SECONDS = 10


def question_for(scope: Scope, agent: Agent, step: AgentStep, prompt: str, args: Value) -> Question | None:
    """The cache lookup for this turn, or None if the turn may not use the cache."""
    if (settings := agent.cache) is None or step.review or scope.state.mode != RunMode():
        return None
    if scope.definition.has_secrets or scope.state.chain.secrets:
        return None
    if isinstance(step, Assignment) and (step.form or step.note):
        return None
    state = scope.state
    from_input = not state.parent and (args == state.names["input"] or names_in(step.input) == ["input"])
    # Whatever else it is shown may hold the result of any call that the task has made.
    sources = [] if from_input and set(names_in(agent.instructions)) <= {"input", "args"} else state.tool_use
    if "live" in sources or "write" in sources:
        return None
    definition = scope.definition
    models = [model.model_dump(mode="json") for model in definition.models[agent.name]]
    tools = [definition.tools[grant.tool].model_dump() for grant in agent.tools]
    return Question(
        agent=agent.name,
        tenant=state.chain.tenant,
        asker=digest(state.chain.team, agent.model_dump(mode="json"), models, tools, prompt)[:32],
        input=args,
        # An input that quotes memory changes when an entry is retracted, though perhaps not by much.
        settings=settings.model_copy(update={"match": "exact"}) if sources else settings,
        embedding=definition.embedding,
    )


@dataclass(frozen=True)
class AnswerCache:
    """One turn's use of the cache."""

    scope: Scope
    turn: Turn
    question: Question | None
    """None if the turn may not use the cache."""

    async def look_up(self) -> ModelReply | None:
        """A cached answer, which is then judged like any other. The turn looks only once."""
        scope, turn = self.scope, self.turn
        if self.question is None or turn.has_recalled:
            return None
        request = RecallAnswer(question=self.question)
        await scope.checkpoint(load_of(request, "the input"))
        with suppress(ActivityError):
            found: list[CachedAnswer] = await scope.run.scheduler.execute(
                request,
                list[CachedAnswer],
                seconds=_SECONDS,
                summary=f"{scope.path}: look in the cache",
                retry=ONCE,
            )
            turn.recalled = next(iter(found), None)
        turn.has_recalled = True
        return ModelReply(text=turn.recalled.text) if turn.recalled else None

    def discard_hit(self) -> bool:
        """If the refused answer came from the cache, have the model asked instead. That uses no attempt."""
        if self.turn.recalled is None:
            return False
        self.turn.recalled = None
        self.turn.begin_again()
        return True

    async def accept(self, text: str) -> None:
        """After an answer is accepted, record the cache hit, or store the answer if it may be reused."""
        turn = self.turn
        if turn.recalled is not None:
            self._record_hit(turn.recalled)
        elif self.question and not (turn.ran or turn.tool_rounds or turn.model_index or turn.was_told_more):
            await self._store(self.question, text)

    def _record_hit(self, hit: CachedAnswer) -> None:
        facts = CacheHit(
            cache="model",
            match="exact" if hit.similarity is None else "meaning",
            source_trace_id=hit.source_trace_id,
            saved_tokens=hit.tokens,
            saved_usd=hit.cost_usd,
        )
        if hit.similarity is not None:
            facts["similarity"] = hit.similarity
        self.scope.record("cache_hit", facts)

    async def _store(self, question: Question, text: str) -> None:
        scope, spend = self.scope, self.turn.spend
        answer = CachedAnswer(
            text=text,
            tokens=spend.tokens,
            cost_usd=spend.cost_usd,
            source_trace_id=scope.state.chain.trace_id,
        )
        request = KeepAnswer(question=question, answer=answer)
        await scope.run.scheduler.make_room(load_of(request, "the answer"))
        with suppress(ActivityError):
            await scope.run.scheduler.execute(
                request, type(None), seconds=_SECONDS, summary=f"{scope.path}: cache the answer", retry=ONCE
            )
