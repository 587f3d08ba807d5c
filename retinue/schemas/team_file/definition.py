"""A checked team, with everything that a task needs in order to run the same way for ever."""

import hashlib
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from math import inf
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from retinue.schemas.base import Effect, Frozen, omitted
from retinue.schemas.limits import LONG_REPLY_TOKENS, SHORT_REPLY_TOKENS, UNKNOWN_CONTEXT_TOKENS
from retinue.schemas.memory import DEFAULT_EMBEDDER, Layer
from retinue.schemas.signal import WAIT_TOOL
from retinue.schemas.team_file.agent import Agent
from retinue.schemas.team_file.answers import answering_steps
from retinue.schemas.team_file.budget import Budget
from retinue.schemas.team_file.fields import JsonSchema
from retinue.schemas.team_file.llm import Effort, Price, Provider
from retinue.schemas.team_file.steps import PublishStep, TeamStep, WaitStep
from retinue.schemas.team_file.team import Team
from retinue.schemas.values.document import has_documents
from retinue.schemas.values.image import has_images

LOCAL = "local"
HUMAN_ASK = "human.ask"

# The cap on a reply includes its reasoning, so the default cap grows with the effort.
_LONGER_REPLIES: dict[Effort | None, int] = {"medium": 2, "high": 4, "xhigh": 4, "max": 4}


def defaults_in(parameters: JsonSchema) -> dict[str, Any]:
    return {name: it["default"] for name, it in parameters.get("properties", {}).items() if "default" in it}


class ToolSpec(Frozen):
    """What is known about a tool without its code."""

    name: str
    description: str
    effect: Effect
    parameters: JsonSchema
    returns: JsonSchema
    timeout: float
    retries: int
    sensitive: bool
    key: str | None
    approval: bool = False
    cache: float | None = None
    layer: Layer | None = None
    """Set for the tools of memory."""
    undo: str | None = omitted(None)
    waits: bool = omitted(False)
    """It is one of the engine's tools with which an agent waits."""

    @property
    def acts(self) -> bool:
        """It changes something that outlasts the task, and that others rely on."""
        return self.effect != "read" and self.name != HUMAN_ASK and self.layer in (None, "knowledge")

    @cached_property
    def takes_files(self) -> bool:
        return has_images(self.parameters) or has_documents(self.parameters)

    @property
    def wire_name(self) -> str:
        """The name that models see. Providers allow no dots, and 64 characters."""
        name = re.sub(r"[^A-Za-z0-9_-]", "_", self.name)
        return (
            name if len(name) <= 64 else f"{name[:55]}_{hashlib.sha256(self.name.encode()).hexdigest()[:8]}"
        )

    @property
    def parameter_names(self) -> list[str]:
        return list(self.parameters.get("properties", {}))

    @property
    def required(self) -> list[str]:
        return list(self.parameters.get("required", []))

    @property
    def sole_parameter(self) -> str | None:
        """The parameter that takes a step's input when that input is not a mapping."""
        candidates = self.required or self.parameter_names
        return candidates[0] if len(candidates) == 1 else None

    def arguments_from(self, step_input: Any) -> dict[str, Any]:
        """The part of a step's input that this tool takes."""
        if isinstance(step_input, dict):
            return {name: step_input[name] for name in self.parameter_names if name in step_input}
        return {self.sole_parameter: step_input} if self.sole_parameter and step_input is not None else {}


class Model(Frozen):
    """One model, with its settings merged and its prices looked up."""

    provider_name: str
    provider: Provider | None
    """None for a `local:` model, whose server only the worker knows."""
    name: str
    base_model: str | None = omitted(None)
    reasoning: Effort | None = omitted(None)
    max_tokens: int | None
    """None if the team leaves it to the engine, which sets it for each request."""
    context_tokens: int | None = omitted(None)
    prompt_cache: bool = omitted(True)
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    extra_body: dict[str, Any] | None = None
    rate_limit_wait: float | None = omitted(None)
    prices: dict[int, Price] = Field(default_factory=dict)
    """By the number of input tokens above which each applies. Empty for an unpriced model."""

    def __str__(self) -> str:
        return f"{self.provider_name}:{self.name}"

    @property
    def window(self) -> int:
        return self.context_tokens or UNKNOWN_CONTEXT_TOKENS

    def takes(self, operation: str) -> bool:
        """Whether its server has an API that a function may use: Anthropic's `messages`, or one of OpenAI's."""
        api = self.provider.api if self.provider else "ollama"
        return api not in ("bedrock", "google-cloud") and (api == "anthropic") == (operation == "messages")

    def tokens_within(self, budget: Budget, side: Literal["input", "output"]) -> float:
        """How many tokens of one kind a whole budget pays for."""
        rate = getattr(self.prices.get(0), side, 0)
        return min(budget.tokens or inf, budget.usd * 1e6 / rate if budget.usd and rate else inf)

    def reply_cap(self, budget: Budget, window: int) -> int:
        """Each call reserves its cap, so the default one is never a large part of the budget or the window."""
        affordable = max(self.tokens_within(budget, "output") / 16, SHORT_REPLY_TOKENS)
        usual = LONG_REPLY_TOKENS * _LONGER_REPLIES.get(self.reasoning, 1)
        return self.max_tokens or int(min(usual, affordable, window // 4))


class Embedding(Frozen):
    """The model that turns texts into vectors."""

    provider: Provider | None = None
    """None for one that runs on the worker."""
    name: str = DEFAULT_EMBEDDER.partition(":")[2]
    library: Literal["sentence-transformers"] | None = omitted(None)
    """What runs a local model, if it is not fastembed."""


class Definition(Frozen):
    """What a task pins. It holds the names of secrets and variables, never their values."""

    format: Literal[1] = 1
    team: Team
    models: dict[str, list[Model]]
    """For each role: its model, then its fallbacks. A code step may have none."""
    tools: dict[str, ToolSpec]
    kept: list[str]
    """The steps whose results something reads. A task forgets the others."""
    optional_fields: list[str]
    """Fields that some schema makes optional. Where one is missing, an expression reads `none`."""
    teams: dict[str, "Definition"] = Field(default_factory=dict)
    """Its sub-teams, by their paths as written."""
    embedding: Embedding = Embedding()
    validated: list[str] = omitted([])
    """The agents whose answers have to pass the validators of a pydantic class, which only a worker has."""

    @cached_property
    def version(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]

    @cached_property
    def agents(self) -> dict[str, Agent]:
        """With the role of each code step, under the step's id."""
        return {role.name: role for _, role in self.team.roles()}

    @cached_property
    def has_code_steps(self) -> bool:
        return any(any(it.team.code_steps()) for it in self.family())

    @cached_property
    def has_sensitive_tools(self) -> bool:
        own = any(self.tools[name].sensitive for name in self.team.tools_used())
        return own or any(below.has_sensitive_tools for below in self.teams.values())

    @cached_property
    def has_secrets(self) -> bool:
        return self.has_sensitive_tools or any(it.team.sensitive for it in self.family())

    @cached_property
    def secret_fields(self) -> list[str]:
        return sorted({path[-1] for it in self.family() for path in it.team.secret_paths if len(path) > 1})

    @cached_property
    def secret_names(self) -> dict[str, bool]:
        """For `input` and each step with a mark, whether all of it is secret."""
        paths = self.team.secret_paths
        return {path[0]: path[:1] in paths for path in paths}

    @cached_property
    def has_undo(self) -> bool:
        return any(use.undo or it.tools[use.tool].undo for it in self.family() for use in it.team.tool_uses())

    @cached_property
    def wait_steps(self) -> dict[str, list[WaitStep]]:
        """By the name of a signal, the steps that wait for it, here or in a sub-team."""
        found: dict[str, list[WaitStep]] = {}
        for step in (
            step for it in self.family() for _, step in it.team.steps() if isinstance(step, WaitStep)
        ):
            found.setdefault(step.wait_for, []).append(step)
        return found

    @cached_property
    def signal_schemas(self) -> dict[str, list[JsonSchema]]:
        return {name: [step.data_json_schema for step in steps] for name, steps in self.wait_steps.items()}

    @cached_property
    def lets_agents_wait(self) -> bool:
        """Whether an agent or a function may wait for a signal, which can then have any name."""
        return self.has_code_steps or any(
            WAIT_TOOL in it.tools and it.tools[WAIT_TOOL].waits for it in self.family()
        )

    @cached_property
    def has_contracts(self) -> bool:
        return any(agent.states or agent.evidence for agent in self.team.agents)

    @cached_property
    def streamed_steps(self) -> frozenset[str]:
        """The ids of the steps whose text a caller may be shown before the step has ended."""
        steps = {} if self.has_secrets else answering_steps(self.team)
        return frozenset(id for id, (_, reason) in steps.items() if not reason)

    def why_not_streamed(self) -> Iterator[str]:
        """For each step whose answer comes whole, a sentence that says why."""
        for id, (step, reason) in answering_steps(self.team).items():
            if not self.team.agents and not self.teams:
                return
            if reason := "the team has secrets to mask" if self.has_secrets else reason:
                yield f"The answer of `{id}` is not streamed, because {reason}."
            elif isinstance(step, TeamStep):
                yield from self.teams[step.team].why_not_streamed()

    @cached_property
    def declares_documents(self) -> bool:
        return has_documents([self.team.input_json_schema, *(spec.returns for spec in self.tools.values())])

    @property
    def can_write(self) -> bool:
        """Whether a task can change anything outside itself, by a tool or by a message to other teams."""
        steps = (step for it in self.family() for _, step in it.team.steps())
        uses = (it.tools[name] for it in self.family() for name in it.team.tools_used())
        return any(spec.acts for spec in uses) or any(isinstance(step, PublishStep) for step in steps)

    @property
    def unpriced(self) -> list[Model]:
        return [
            model
            for it in self.family()
            for models in it.models.values()
            for model in models
            if not model.prices
        ]

    @property
    def knowledge_base(self) -> str:
        return self.team.memory.base or self.team.name

    @property
    def reads_knowledge(self) -> bool:
        return any(spec.layer == "knowledge" for spec in self.tools.values())

    def with_team(self, team: Team, **changes: Any) -> "Definition":
        """A copy that has none of this one's cached properties."""
        return Definition(
            **{name: getattr(self, name) for name in Definition.model_fields} | {"team": team} | changes
        )

    def family(self) -> Iterator["Definition"]:
        """Itself, and every team below it."""
        yield self
        for below in self.teams.values():
            yield from below.family()

    def member(self, name: str) -> "Definition | None":
        return next((it for it in self.family() if it.team.name == name), None)

    def acting_tools(self) -> list[ToolSpec]:
        """Its own, and those of every team below it."""
        return [spec for team in self.family() for spec in team.tools.values() if spec.acts]

    def tool_called(self, name: str) -> ToolSpec | None:
        """The tool that a model means by a name."""
        return next((spec for spec in self.tools.values() if name in (spec.name, spec.wire_name)), None)


def _shared(definition: Any) -> Any:
    return _parsed(to_json(definition)) if isinstance(definition, dict) else definition


@lru_cache(maxsize=32)
def _parsed(definition: bytes) -> Definition:
    return Definition.model_validate_json(definition)


SharedDefinition = Annotated[Definition, BeforeValidator(_shared)]
"""A field that holds a definition. That is immutable and slow to validate, so equal ones are validated once."""


def task_queue(team_name: str) -> str:
    return f"retinue.{team_name}"


def served_name(top: str, team: str) -> str:
    """A sub-team is served under its top team's name, since another team may have one of the same name."""
    return team if team == top else f"{top}/{team}"


def top_team_of(served: str) -> str:
    return served.partition("/")[0]


def team_of(queue: str) -> str:
    return queue.removeprefix(task_queue(""))
