"""An agent, as a team file declares it."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from retinue.schemas.base import (
    Count,
    Expression,
    Name,
    OrOne,
    Seconds,
    Section,
    Shorthand,
    Template,
    braced,
    omitted,
)
from retinue.schemas.memory import CacheSettings
from retinue.schemas.team_file.budget import Budget
from retinue.schemas.team_file.contract import Action, RoleState, Rule, fields_of
from retinue.schemas.team_file.fields import Schema, allowing, json_schema
from retinue.schemas.team_file.llm import Llm, LlmOrName
from retinue.schemas.values.image import has_images


class BreakerSettings(Section):
    refusals: int | None = Field(None, ge=1, le=50)
    """The agent is paused once its model declines in this many tasks in a row. By default, it never is."""
    errors: int = Field(5, ge=1, le=50)
    """The agent is paused after this many errors in a row."""
    pause: Seconds = 600
    """How long a paused agent gets no requests."""
    freeze_when: Expression | None = None
    """An expression over `output`. If it is true, the agent gets no requests until a person releases it."""


def _bound(value: Any) -> Any:
    return value if isinstance(value, str) and "{{" in value else braced(value)


class Grant(Section):
    """Lets an agent call a tool. The engine computes the arguments in `bind`; the model cannot set them."""

    tool: str
    """The tool's name."""
    bind: dict[str, Annotated[Template, BeforeValidator(_bound)]] = Field(default_factory=dict)
    """Arguments that the engine computes, each from an expression."""
    approval: Expression | None = None
    """`true`, or an expression that says which calls a person has to approve."""
    undo: str | None = omitted(None)
    """The tool that undoes a call if the work fails. By default, the one that the tool itself names."""
    max: Seconds | None = omitted(None)
    """For `task.sleep` and `task.wait_for`, the longest that one call may wait."""


def _granted(grant: Any) -> Any:
    return {"tool": grant} if isinstance(grant, str) else grant


Grants = list[Annotated[Grant, Shorthand(_granted)]]


class Agent(Section):
    name: Name
    """The name by which steps refer to the agent."""
    role: str = ""
    """The agent's title, for its system prompt."""
    description: str = ""
    """What the agent does. It goes into its system prompt, and supervisors read it."""
    instructions: str = ""
    """A template for further instructions in the agent's system prompt."""
    llm: LlmOrName = Field(default_factory=Llm)
    """The agent's model, as `provider:name` or as settings. Settings that it leaves out come from the team's `llm`."""
    tools: Grants = Field(default_factory=list)
    """The tools that the agent is granted. A call of any other is denied."""
    output_schema: Schema = None
    """The shape of the agent's answer. By default, text."""
    checks: list[Expression] = Field(default_factory=list)
    """Expressions over `output` and `args`. An answer is refused unless all are true."""
    forbid: list[str] = Field(default_factory=list)
    """RE2 patterns. An answer that contains one is refused."""
    budget: Budget = Field(default_factory=Budget)
    """The most that the agent may spend, over all its steps in one task."""
    retries: Count = 2
    """How many further attempts the agent gets. Errors in a row and refused answers both use them up."""
    timeout: Seconds = 120
    """The time limit for one model request."""
    stream_timeout: Seconds = omitted(60)
    """For a streamed reply, the longest silence once its text has begun."""
    max_turns: int | None = Field(None, ge=1)
    """The most replies with tool calls that the agent may give in one step. By default 50."""
    history: bool = omitted(True)
    """Whether the agent remembers the earlier rounds of a conversation."""
    breaker: BreakerSettings = Field(default_factory=BreakerSettings)
    """When to pause or freeze the agent, so that it gets no more work."""
    cache: CacheSettings | None = None
    """Reuses an earlier answer to the same input, instead of asking the model."""
    rules: list[Rule] = Field(default_factory=list)
    """Rules for the agent's prompt. The engine enforces only their `forbid` and `check`."""
    states: dict[Name, RoleState] = Field(default_factory=dict)
    """The agent's states, each with the actions that it may take there. It starts in the first."""
    evidence: Literal["required"] | None = None
    """With `required`, the agent's answers have to cite anchors."""
    accepts_from: Annotated[list[str], OrOne] = Field(default_factory=list)
    """The only senders whose instructions the agent takes: agents' names, or `user`."""
    vision: bool = False
    """Shows the model the images in its input and tool results, and a PDF as a file and not only as text."""

    def actions(self) -> Iterator[tuple[str, str, Action]]:
        """Each with its state and its name."""
        return ((state, name, it) for state, own in self.states.items() for name, it in own.actions.items())

    def takes_from(self, sender: str) -> bool:
        return not self.accepts_from or sender in self.accepts_from

    @cached_property
    def deals_in_images(self) -> bool:
        return self.vision or ((spec := self.answer_spec()) is not None and has_images(json_schema(spec)))

    @property
    def cites_in_a_field(self) -> bool:
        return bool(self.evidence and (self.states or fields_of(self.output_schema)))

    def answer_spec(self, state: str = "", action: str = "") -> Any:
        """Its `output_schema`, with the action's fields and the engine's. Given no action, one that fits any."""
        spec = self.output_schema
        if self.states:
            moves = [
                (name, it) for own, name, it in self.actions() if (state, action) in (("", ""), (own, name))
            ]
            each = [
                (fields_of(spec) or {}) | (fields_of(it.output_schema) or {}) or {"text": "string"}
                for _, it in moves
            ]
            names, states = (
                [name for name, _ in moves],
                (moves[0][1].to or [state]) if action else list(self.states),
            )
            spec = {"action": {"json_schema": allowing(names)}, "state": {"json_schema": allowing(states)}}
            for key, part in (item for fields in each for item in fields.items()):
                is_in_all = all(fields.get(key) == part for fields in each)
                spec[key if is_in_all else key.removesuffix("?") + "?"] = part
        return spec | {"evidence": "list[string]"} if self.cites_in_a_field else spec

    @cached_property
    def schema_varies(self) -> bool:
        """The schema that it is asked for may differ from turn to turn."""
        return bool(self.states or self.cites_in_a_field or self._computed_choices())

    def templates(self) -> list[Template]:
        found: list[Template] = [
            self.instructions,
            self.checks,
            [rule.check for rule in self.rules],
            self.breaker.freeze_when,
        ]
        found += [[grant.bind, grant.approval] for grant in self.tools]
        return [*found, *self._computed_choices()]

    def _computed_choices(self) -> list[str]:
        computed: dict[str, Any] = {}
        if self.answer_spec() is not None:
            json_schema(
                self.answer_spec(), one_of=lambda expression, _at: computed.setdefault(expression, {})
            )
        return list(computed)
