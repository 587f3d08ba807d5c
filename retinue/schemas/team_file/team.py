"""A team, as its file declares it."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from retinue.schemas.base import (
    Expression,
    Location,
    Name,
    OrOne,
    Seconds,
    Section,
    Template,
    omitted,
)
from retinue.schemas.bus import Subscriptions
from retinue.schemas.memory import MemorySettings
from retinue.schemas.team_file.agent import Agent, Grant
from retinue.schemas.team_file.budget import TeamBudget
from retinue.schemas.team_file.fields import JsonSchema, Schema, json_schema
from retinue.schemas.team_file.llm import Llm, LlmOrName, Provider
from retinue.schemas.team_file.mcp import McpServer
from retinue.schemas.team_file.steps import (
    ApprovalStep,
    HoldSettings,
    Judged,
    RunStep,
    Step,
    Steps,
    ToolStep,
    walk,
)

Advice = Literal[
    "unapproved_write",
    "unused",
    "no_validator",
    "wide_supervisor",
    "overlap",
    "small_flow",
    "cycle",
    "wrong_type",
    "secret_in_prompt",
    "retired_model",
    "mcp_hints",
    "shared_key",
]


class ConversationSettings(Section):
    gate: str | None = None
    """An agent that keeps small talk from starting the flow."""
    idle: Seconds = 7 * 86400
    """How long the conversation waits for the next message."""
    anchors: bool = omitted(False)
    """Gives each message and answer an id, and resolves words such as "the above". `states` or `evidence` imply it."""
    waiting_text: str | None = omitted(None)
    """What a customer is told while their request waits for a person."""


class Team(Section):
    name: Name = Field(alias="team")
    """The team's name. Its workers poll the task queue `retinue.<team>`."""
    description: str = ""
    """What the team does. A supervisor that can assign work to the team is shown this."""
    providers: dict[Name, Provider] = Field(default_factory=dict)
    """The servers that answer model requests, by name."""
    llm: LlmOrName = Field(default_factory=Llm)
    """The agents' model, as `provider:name` or as settings."""
    tool_files: list[str] = Field(default_factory=list)
    """Python files that declare tools."""
    mcp: dict[Name, McpServer] = Field(default_factory=dict)
    """MCP servers that offer tools, by name."""
    memory: MemorySettings = Field(default_factory=MemorySettings)
    """The team's knowledge base, and how long entries live."""
    input_schema: Schema = None
    """The shape of a task's input. Further fields are allowed."""
    sensitive: Annotated[list[str], OrOne] = Field(default_factory=list)
    """The paths of values to mask in what is recorded, such as `input.card`."""
    budget: TeamBudget = Field(default_factory=TeamBudget)
    """The most that tasks may spend. It is checked before each call."""
    on_failure: Literal["hold", "fail"] = "hold"
    """What a failed step does: `hold` asks a person, and `fail` ends the task."""
    holds: HoldSettings = Field(default_factory=HoldSettings)
    """Who answers holds, and how they hear of them."""
    triage: str | None = None
    """An agent that says why another has failed: a passing fault, missing information, or a task beyond its model."""
    conversation: ConversationSettings = Field(default_factory=ConversationSettings)
    """Settings for tasks that take one message after another."""
    deadline: Seconds | None = None
    """The time limit for the whole task, holds included."""
    fallback: str | None = None
    """An agent that takes the task when the flow fails."""
    subscribe: Subscriptions = Field(default_factory=list)
    """Topics whose messages start a task."""
    cancel_on: Subscriptions = Field(default_factory=list)
    """Topics whose messages cancel a running task."""
    exclusive: Expression | None = None
    """An expression. Tasks for which it gives the same value run one at a time."""
    silence: Annotated[list[Advice], OrOne] = Field(default_factory=list)
    """Kinds of advice that `retinue check` should not print."""
    agents: list[Agent] = Field(default_factory=list)
    """The team's agents."""
    flow: Steps
    """Steps that run in order."""
    output: Template = None
    """A template for the task's result. By default, the last step's."""
    finally_: Steps | None = Field(None, alias="finally")
    """Steps that run however the task ends. They can read its envelope as `outcome`."""

    def steps(self) -> Iterator[tuple[Location, Step]]:
        yield from walk(self.flow, ("flow",))
        yield from walk(self.finally_ or (), ("finally",))

    def code_steps(self) -> Iterator[tuple[Location, RunStep]]:
        return ((at, step) for at, step in self.steps() if isinstance(step, RunStep))

    def roles(self) -> Iterator[tuple[Location, Agent]]:
        """All that have a model, a budget and grants of their own: the agents, and the code steps."""
        yield from ((("agents", index), agent) for index, agent in enumerate(self.agents))
        yield from ((at, step.role) for at, step in self.code_steps())

    @property
    def input_json_schema(self) -> JsonSchema:
        """`input_schema` as JSON Schema, which allows further fields. Empty if the team takes any input."""
        return {} if self.input_schema is None else json_schema(self.input_schema, closed=False)

    @property
    def secret_paths(self) -> list[list[str]]:
        """The `sensitive` paths as lists of keys, without list indexes.

        Each starts with `input` or a step's id.
        """
        return [re.sub(r"\[[\d*]*]", "", path).strip().split(".") for path in self.sensitive]

    def tool_uses(self) -> list[Grant | ToolStep]:
        grants = [grant for _, role in self.roles() for grant in role.tools]
        return [*grants, *(step for _, step in self.steps() if isinstance(step, ToolStep))]

    def tools_used(self) -> list[str]:
        return [name for use in self.tool_uses() for name in (use.tool, use.undo) if name]

    def hold_settings(self) -> Iterator[tuple[Location, HoldSettings]]:
        yield ("holds",), self.holds
        yield from ((at, step) for at, step in self.steps() if isinstance(step, ApprovalStep))

    def workers(self) -> Iterator[tuple[Location, str]]:
        """Each place where an agent is given work."""
        yield from (((*at, *key), name) for at, step in self.steps() for key, name in step.agents())
        if self.fallback is not None:
            yield ("fallback",), self.fallback

    def judges(self) -> Iterator[tuple[Location, str]]:
        for at, step in self.steps():
            if isinstance(step, Judged):
                yield from (((*at, *key), name) for key, name in step.judges())

    def consulted_agents(self) -> Iterator[tuple[Location, str]]:
        """The agents that the engine consults outside the flow: summarizers, triage and the gate."""
        named = [((*at, "summarizer"), settings.summarizer) for at, settings in self.hold_settings()]
        return (
            (at, name)
            for at, name in [
                *named,
                (("triage",), self.triage),
                (("conversation", "gate"), self.conversation.gate),
            ]
            if name is not None
        )
