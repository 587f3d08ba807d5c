"""The steps of a flow. A step's kind is the key that only it has."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from retinue.schemas.base import (
    Count,
    Expression,
    Location,
    Mistake,
    Name,
    OrOne,
    Seconds,
    Section,
    Shorthand,
    Template,
    braced,
    listed,
    omitted,
)
from retinue.schemas.bus import Topic
from retinue.schemas.errors import suggest
from retinue.schemas.notice import ChannelOrUrl
from retinue.schemas.team_file.agent import Agent, Grants
from retinue.schemas.team_file.budget import Budget
from retinue.schemas.team_file.fields import JsonSchema, Schema, json_schema
from retinue.schemas.team_file.llm import Llm, LlmOrName
from retinue.schemas.team_file.verdict import Review


class Step(Section):
    """The keys that every step takes. In a definition, each step has an `id`."""

    kind: ClassVar[str]

    id: str = ""
    """The name by which later steps read this step's result."""
    when: Expression | None = None
    """An expression. If it is false, the step is skipped."""
    input: Template = None
    """A template for the step's input. By default, the input is the previous step's result."""

    def bodies(self) -> Iterator[tuple[Location, Sequence["Step"]]]:
        """The lists of steps inside this one."""
        return iter(())

    def agents(self) -> Iterator[tuple[Location, str]]:
        """The agents that do this step's own work."""
        return iter(())

    def teams(self) -> Iterator[tuple[Location, str]]:
        """The paths of this step's sub-teams."""
        return iter(())

    @property
    def subject(self) -> str:
        """What the step runs, such as its agent or tool. This is also its default id."""
        return self.kind

    @property
    def identity(self) -> str:
        """A description that has to be unchanged for a fork to reuse the step's result."""
        return f"{self.kind} {self.subject}"

    @property
    def names(self) -> list[str]:
        """The names that the step defines for later expressions."""
        return [self.id]


class Judged(Section):
    validator: str | None = None
    """An agent that has to pass each result before the flow uses it."""
    review: Review | None = None
    """Has agents review a sample of the results, after the flow has used them."""

    def judges(self) -> Iterator[tuple[Location, str]]:
        if self.validator is not None:
            yield ("validator",), self.validator
        for index, name in enumerate(self.review.agent if self.review else ()):
            yield ("review", "agent", index), name


class AgentStep(Step, Judged):
    kind = "agent"

    agent: str
    """The agent that takes one turn."""
    requires: list[str] = Field(default_factory=list)
    """The tools that must have run before the agent's answer counts."""
    sender: str = Field("", alias="from")
    """The agent whose instruction this step carries out. By default, whoever gave the task."""
    action: str | None = None
    """The one action, of those in its `states`, that the agent has to take."""
    urgent: Expression | None = None
    """If true, the agent's calls get the highest priority."""

    def agents(self) -> Iterator[tuple[Location, str]]:
        yield ("agent",), self.agent

    @property
    def subject(self) -> str:
        return self.agent


class ToolStep(Step):
    kind = "tool"

    tool: str
    """The tool to call, with no model."""
    undo: str | None = omitted(None)
    """The tool that undoes the call if the work fails. By default, the one that the tool itself names."""

    @property
    def subject(self) -> str:
        return self.tool


class ParallelStep(Step):
    kind = "parallel"

    parallel: list["Steps"] = Field(min_length=1)
    """Branches that run at once: each a step, or a list of steps."""
    tolerate: Count = 0
    """How many branches may fail."""

    def bodies(self) -> Iterator[tuple[Location, Sequence[Step]]]:
        for index, branch in enumerate(self.parallel):
            yield ("parallel", index), branch

    @property
    def members(self) -> list[str]:
        """The keys of the result: the ids of the steps that make up the branches."""
        return [step.id for branch in self.parallel for step in branch]


class Case(Section):
    when: Expression | None = None
    """The expression that has to be true for this case to run."""
    then: "Steps | None" = None
    """The steps to run if `when` is true."""
    otherwise: "Steps | None" = Field(None, alias="else")
    """The steps to run if no other case is true."""

    @model_validator(mode="after")
    def _check_when_or_else(self) -> Self:
        given = (self.when is not None, self.then is not None, self.otherwise is not None)
        if given not in [(True, True, False), (False, False, True)]:
            raise Mistake("this is not a case", "give `when` and `then`, or `else` alone in its own item")
        return self

    @property
    def steps(self) -> Sequence[Step]:
        return self.then or self.otherwise or ()


class SwitchStep(Step):
    kind = "switch"

    switch: list[Case] = Field(min_length=1)
    """A list of cases. The first whose `when` is true runs."""

    def bodies(self) -> Iterator[tuple[Location, Sequence[Step]]]:
        for index, case in enumerate(self.switch):
            yield ("switch", index, "then" if case.when else "else"), case.steps


class ForEachStep(Step):
    kind = "for_each"

    for_each: Annotated[Template, BeforeValidator(braced)]
    """An expression that gives a list."""
    do: "Steps"
    """Steps that run for each `item`."""
    concurrency: int = Field(8, ge=1)
    """How many items run at once."""
    tolerate: Count = 0
    """How many items may fail."""

    def bodies(self) -> Iterator[tuple[Location, Sequence[Step]]]:
        yield ("do",), self.do


class RepeatStep(Step):
    kind = "repeat"

    repeat: "Steps"
    """Steps that run in a loop."""
    until: Expression
    """An expression that is checked after each round. If it is true, the loop ends."""
    max: int = Field(ge=1)
    """The most rounds to run. Reaching it fails the step with `loop_limit`, unless `on_max` is `continue`."""
    on_max: Literal["fail", "continue"] = omitted("fail")
    """With `continue`, reaching `max` gives the last round's result and a warning."""

    def bodies(self) -> Iterator[tuple[Location, Sequence[Step]]]:
        yield ("repeat",), self.repeat


_NAMES = {"type": ["string", "array"], "items": {"type": "string"}}
_TIERS = ({"type": ["string", "array"], "items": _NAMES},)


def _expand_tiers(approvers: Any) -> Any:
    """A name, or a plain list of names, is one tier."""
    tiers = [approvers] if isinstance(approvers, str) else approvers
    if not (isinstance(tiers, list) and tiers):
        return tiers
    return [tiers] if all(isinstance(tier, str) for tier in tiers) else [listed(tier) for tier in tiers]


class HoldSettings(Section):
    """The team's `holds`, any of which an approval may override."""

    approvers: (
        Annotated[list[Annotated[list[str], Field(min_length=1)]], Shorthand(_expand_tiers, _TIERS)] | None
    ) = None
    """Who may answer: a list of names, or several lists that are asked in turn. Only the current tier may answer."""
    notify: Annotated[list[ChannelOrUrl], OrOne] | None = None
    """The channels or URLs that are told when a hold opens."""
    timeout: Seconds | None = None
    """How long each tier has to answer. After the last tier, the hold is rejected."""
    summarizer: str | None = None
    """An agent that adds two sentences to the summary that approvers read."""


class ApprovalStep(Step, HoldSettings):
    kind = "approval"

    approval: str
    """A template for what a person is asked to approve."""


class FailStep(Step):
    kind = "fail"

    fail: str
    """A template for why the task ends as `flow_failed`."""


class TeamWorker(Section):
    team: str
    """The path of a team that works for the supervisor."""


def _expand_worker(worker: Any) -> Any:
    """No agent's name has a `/`, so a path can be recognised without `team:`."""
    is_path = isinstance(worker, str) and ("/" in worker or worker.endswith((".yaml", ".yml", ".py")))
    return {"team": worker} if is_path else worker


Worker = Annotated[
    Annotated[str, Tag("<name>")] | Annotated[TeamWorker, Tag("<team>")],
    Discriminator(lambda worker: "<team>" if isinstance(worker, dict | TeamWorker) else "<name>"),
    BeforeValidator(_expand_worker),
]


class SupervisorStep(Step, Judged):
    kind = "supervisor"

    supervisor: str
    """The agent that plans subtasks and merges their results."""
    workers: list[Worker] = Field(min_length=1)
    """Who may be given subtasks: agents by name, and sub-teams by path."""
    max_subtasks: int = Field(10, ge=1, le=50)
    """The most subtasks that the supervisor may plan."""
    max_replans: int = Field(1, ge=0, le=10)
    """How many times the supervisor may plan again."""
    tolerate: Count = 0
    """How many failed subtasks are reported to the supervisor before one opens a hold."""

    def agents(self) -> Iterator[tuple[Location, str]]:
        yield ("supervisor",), self.supervisor
        yield from (
            (("workers", n), worker) for n, worker in enumerate(self.workers) if isinstance(worker, str)
        )

    def teams(self) -> Iterator[tuple[Location, str]]:
        return (
            (("workers", n), worker.team)
            for n, worker in enumerate(self.workers)
            if not isinstance(worker, str)
        )

    @property
    def subject(self) -> str:
        return self.supervisor

    @property
    def names(self) -> list[str]:
        return [self.id, self.subtasks_name]

    @property
    def subtasks_name(self) -> str:
        return f"{self.id}_subtasks"


class HandoffStep(Step):
    kind = "handoff"

    handoff: list[str] = Field(min_length=2)
    """The agents that may pass the task to each other. The first one starts."""
    max_exchanges: int = Field(6, ge=1, le=100)
    """The most handoffs in this step."""
    max_per_pair: int = Field(3, ge=1)
    """The most handoffs between the same two agents."""

    def agents(self) -> Iterator[tuple[Location, str]]:
        return ((("handoff", index), name) for index, name in enumerate(self.handoff))


class TeamStep(Step):
    kind = "team"

    team: str
    """The path of a team to run as a child task."""

    def teams(self) -> Iterator[tuple[Location, str]]:
        yield ("team",), self.team

    @property
    def subject(self) -> str:
        words = re.findall(r"\w[\w-]*", re.sub(r"(/team)?\.(yaml|yml|py)$", "", self.team))
        return words[-1] if words else self.kind


class PublishStep(Step):
    kind = "publish"

    publish: Topic
    """The topic to which the step's input is sent."""
    message_kind: Name = Field("event", alias="kind")
    """A label for the sort of message, which goes in its header."""
    context: Annotated[list[str], OrOne] = Field(default_factory=list)
    """References for the receivers, such as a ticket's id."""
    deadline: Seconds | None = None
    """How long the message stays deliverable."""
    key: Expression | None = omitted(None)
    """Makes the message a signal for the tasks that wait for its topic and this key."""

    @property
    def identity(self) -> str:
        return f"{self.kind} {self.publish}"


class WaitStep(Step):
    kind = "wait_for"

    wait_for: Topic
    """The name of the signal to wait for. Its data is the step's result."""
    data_schema: Schema = Field(None, alias="schema")
    """The shape of the signal's data. Further fields are allowed."""
    key: Expression | None = None
    """Lets a message on the bus reach the step, if it has this key and the signal's name as its topic."""
    timeout: Seconds | None = None
    """How long to wait. By default, until the task's deadline."""
    on_timeout: Literal["fail", "continue"] = "fail"
    """With `continue`, a timeout gives the result `none`."""

    @property
    def subject(self) -> str:
        return self.wait_for

    @property
    def data_json_schema(self) -> JsonSchema:
        return {} if self.data_schema is None else json_schema(self.data_schema, closed=False)


class Until(Section):
    until: str
    """A template for a time in ISO 8601, with its offset from UTC."""


class SleepStep(Step):
    kind = "sleep"

    sleep: Annotated[
        Annotated[Seconds, Tag("<duration>")] | Annotated[Until, Tag("<until>")],
        Discriminator(lambda given: "<until>" if isinstance(given, dict | Until) else "<duration>"),
    ]
    """How long to wait: a duration, or `{until: TIME}`. The step passes its input on."""


def _check_function(run: str) -> str:
    if not re.fullmatch(r".+\.py:[^\W\d]\w*(#\d+)?", run):
        raise Mistake(f"`{run}` does not name a function", "write FILE.py:NAME, such as agent.py:main")
    return run


class RunStep(Step):
    kind = "run"

    run: Annotated[str, AfterValidator(_check_function)]
    """An async function of `(context, input)`, as FILE.py:NAME."""
    may_ask: Annotated[list[str], OrOne] = Field(default_factory=list, alias="agents")
    """The agents that the function may ask."""
    tools: Grants = Field(default_factory=list)
    """The tools that the function is granted. It can call no others through `context`."""
    llm: LlmOrName = Field(default_factory=Llm)
    """The model behind `context.openai()` and `context.anthropic()`. Merged over the team's."""
    budget: Budget = Field(default_factory=Budget)
    """The most that the function's own model requests may spend in one task."""
    retries: Count = 2
    """How many further attempts a model request gets if it fails."""
    timeout: Seconds = 120
    """The time limit for one model request."""
    idle_timeout: Seconds = 600
    """The longest that the function may run without using `context`."""
    max_calls: int = Field(10_000, ge=1)
    """The most calls that the function may make through `context`."""

    def agents(self) -> Iterator[tuple[Location, str]]:
        return ((("agents", index), name) for index, name in enumerate(self.may_ask))

    @property
    def file(self) -> str:
        return self.run.rpartition(":")[0]

    @property
    def subject(self) -> str:
        return self.run.rpartition(":")[2].partition("#")[0]

    @property
    def role(self) -> Agent:
        """The function as the engine sees it: an agent that is named after the step."""
        keys = {key: getattr(self, key) for key in ("tools", "llm", "budget", "retries", "timeout")}
        return Agent.model_construct(name=self.id, **keys)


KINDS: dict[str, type[Step]] = {kind.kind: kind for kind in Step.__subclasses__()}


def _kind_of(step: Any) -> str:
    if isinstance(step, Step):
        return step.kind
    return next(kind for kind in KINDS if kind in step)


def _check_one_kind(step: Any) -> Any:
    if isinstance(step, Step):
        return step
    if not isinstance(step, dict):
        raise Mistake("this is not a step", "write a mapping, such as `agent: NAME` or `tool: NAME`")
    kinds = [key for key in step if key in KINDS]
    if len(kinds) > 1:
        raise Mistake(f"one step is both `{kinds[0]}` and `{kinds[1]}`", "start each step with its own `-`")
    if not kinds:
        known = {key for kind in KINDS.values() for key in kind.known_keys()}
        for key in step:
            if key not in known:
                raise Mistake(f"unknown kind of step `{key}`", suggest(key, KINDS), at=(key,))
        raise Mistake("this step does not say what to do", suggest("", KINDS))
    return step


AnyStep = Annotated[
    Annotated[AgentStep, Tag("<agent>")]
    | Annotated[ToolStep, Tag("<tool>")]
    | Annotated[ParallelStep, Tag("<parallel>")]
    | Annotated[SwitchStep, Tag("<switch>")]
    | Annotated[ForEachStep, Tag("<for_each>")]
    | Annotated[RepeatStep, Tag("<repeat>")]
    | Annotated[ApprovalStep, Tag("<approval>")]
    | Annotated[FailStep, Tag("<fail>")]
    | Annotated[SupervisorStep, Tag("<supervisor>")]
    | Annotated[HandoffStep, Tag("<handoff>")]
    | Annotated[TeamStep, Tag("<team>")]
    | Annotated[PublishStep, Tag("<publish>")]
    | Annotated[WaitStep, Tag("<wait_for>")]
    | Annotated[SleepStep, Tag("<sleep>")]
    | Annotated[RunStep, Tag("<run>")],
    Discriminator(lambda step: f"<{_kind_of(step)}>"),
    BeforeValidator(_check_one_kind),
]
Steps = Annotated[list[AnyStep], Field(min_length=1), OrOne]

Case.model_rebuild()
for _section in KINDS.values():
    _section.model_rebuild()


def walk(steps: Sequence[Step], at: Location = ()) -> Iterator[tuple[Location, Step]]:
    """Every step, nested ones too, in the order written."""
    for index, step in enumerate(steps):
        yield (*at, index), step
        for key, body in step.bodies():
            yield from walk(body, (*at, index, *key))


def visible_ids(steps: Sequence[Step]) -> Iterator[str]:
    """The ids that later steps can read. Those inside a `for_each` are visible only within one item."""
    for step in steps:
        yield from step.names
        if not isinstance(step, ForEachStep):
            for _, body in step.bodies():
                yield from visible_ids(body)
