"""Builds a team in Python. Each function produces the same data as the matching key of a team file."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, cast, get_type_hints

from retinue.schemas.envelope import Output
from retinue.schemas.team_file.team import Advice
from retinue.schemas.values.instances import has_model

Builder = TypeVar("Builder", bound=Callable[..., Any])

Keys = Mapping[str, Any]
"""A mapping as a team file would have it, such as `{"usd": 1}` for a budget."""
Duration = str | float
"""Such as `"10m"`, or a number of seconds."""
Schema = type | str | Keys | list[Any]
Names = str | Sequence[str]


class Part(Generic[Output]):
    """A mapping of a team file, with the line of Python that made it. `Output` is the type of its result."""

    def __init__(self, keys: dict[str, Any], **renamed: str) -> None:
        """`renamed` has the team file's key for each parameter of another name."""
        self.keys: dict[str, Any] = {}
        self.add(
            {renamed.get(key, key): value for key, value in keys.items() if key not in ("self", "__class__")}
        )
        frame = inspect.currentframe()
        while frame is not None and frame.f_globals is globals():
            frame = frame.f_back
        assert frame is not None
        self.file, self.line = Path(frame.f_code.co_filename), frame.f_lineno

    def add(self, keys: Keys) -> None:
        """Set further keys, spelt as in a team file. A value of None is ignored."""
        self.keys |= {key.removesuffix("_"): value for key, value in keys.items() if value is not None}


def _with_other_keys(build: Builder) -> Builder:
    """Pass on keywords that the signature lacks, such as `**{"from": ...}`. Loading reports any that is wrong."""
    known = inspect.signature(build).parameters

    @wraps(build)
    def building(*given: Any, **keys: Any) -> Any:
        part = build(*given, **{key: value for key, value in keys.items() if key in known})
        (part or given[0]).add({key: value for key, value in keys.items() if key not in known})
        return part

    return cast(Builder, building)


Grants = Sequence[Callable[..., Any] | Part | Keys | str]


class Agent(Part[Output]):
    """An agent. The arguments are the keys of an agent in a [team file](team-file.md).

    Its `output_schema` may be a pydantic class, and a tool may be given as its function.
    """

    @_with_other_keys
    def __init__(
        self,
        name: str,
        description: str | None = None,
        *,
        role: str | None = None,
        instructions: str | None = None,
        llm: str | Keys | None = None,
        tools: Grants | None = None,
        output_schema: type[Output] | str | Keys | list[Any] | None = None,
        checks: Sequence[str] | None = None,
        forbid: Sequence[str] | None = None,
        budget: Keys | None = None,
        retries: int | None = None,
        timeout: Duration | None = None,
        stream_timeout: Duration | None = None,
        max_turns: int | None = None,
        history: bool | None = None,
        breaker: Keys | None = None,
        cache: Keys | None = None,
        rules: Sequence[str | Keys] | None = None,
        states: Keys | None = None,
        evidence: Literal["required"] | None = None,
        accepts_from: "Agents | None" = None,
        vision: bool | None = None,
    ) -> None:
        super().__init__(locals())


AgentOrName = Agent | str
Agents = AgentOrName | Sequence[AgentOrName]

Step = Part | Callable[..., Any] | dict[str, Any]
"""An `Agent`, a tool's function and a `Team` each stand for the plain step that runs them."""

Steps = Step | Sequence["Steps"]


class Team(Part[Output]):
    """A team. The arguments are the keys of a [team file](team-file.md).

    Agents that the flow uses need not be listed. `output_type` is the type of `Envelope.output`. By default it is
    that of the last step, which a type checker can see only if the flow is one step.
    """

    @_with_other_keys
    def __init__(
        self,
        name: str,
        flow: Part[Output] | Callable[..., Any] | dict[str, Any] | Sequence[Steps],
        *,
        description: str | None = None,
        agents: Agent | Sequence[Agent | Keys] = (),
        providers: Keys | None = None,
        llm: str | Keys | None = None,
        tool_files: Sequence[str | Path] | None = None,
        mcp: Keys | None = None,
        memory: Keys | None = None,
        input_schema: Schema | None = None,
        sensitive: Names | None = None,
        budget: Keys | None = None,
        on_failure: Literal["hold", "fail"] | None = None,
        holds: Keys | None = None,
        triage: AgentOrName | None = None,
        conversation: Keys | None = None,
        deadline: Duration | None = None,
        fallback: AgentOrName | None = None,
        subscribe: str | Keys | Sequence[str | Keys] | None = None,
        cancel_on: str | Keys | Sequence[str | Keys] | None = None,
        exclusive: str | None = None,
        silence: Advice | Sequence[Advice] | None = None,
        output: Any = None,
        output_type: type[Output] | None = None,
        finally_: Steps | None = None,
    ) -> None:
        steps = {"flow": chain(flow), "finally_": finally_ and chain(finally_), "output_type": None}
        super().__init__(
            {key: value for key, value in locals().items() if key != "steps"} | steps, name="team"
        )
        self.output_type = output_type


def team(
    name: str | None = None,
    *,
    agents: Agents | None = None,
    tools: Grants | None = None,
    llm: str | Keys | None = None,
    providers: Keys | None = None,
    mcp: Keys | None = None,
    memory: Keys | None = None,
    sensitive: Names | None = None,
    budget: Keys | None = None,
    on_failure: Literal["hold", "fail"] | None = None,
    holds: Keys | None = None,
    deadline: Duration | None = None,
    silence: Advice | Sequence[Advice] | None = None,
) -> Callable[[Callable[..., Awaitable[Output]]], Team[Output]]:
    """Make a team of one async function of `(context, input)`. By default it has the function's name.

    `agents` and `tools` are those of the code step, and the rest are the team's. For any other key, write
    `Team(name, code(function))`.
    """
    keys = {key: value for key, value in locals().items() if key not in ("name", "agents", "tools")}
    if callable(name):
        raise TypeError("write `@team()`, with its brackets")

    def declare(function: Callable[..., Awaitable[Output]]) -> Team[Output]:
        step = code(function, agents=agents, tools=tools)
        about = {"description": inspect.getdoc(function), "input_schema": _input_schema_of(function)}
        return Team(name or function.__name__, step, **about | keys)

    return declare


def _input_schema_of(function: Callable[..., Any]) -> Any:
    """The annotation of the function's input, if a team file could say the same."""
    try:
        hint = get_type_hints(function).get([*inspect.signature(function).parameters][1])
    except (NameError, IndexError):
        return None  # Loading the team reports it.
    return hint if hint in (str, int, float, bool) or (isinstance(hint, type) and has_model(hint)) else None


def chain(*steps: Steps) -> list[Step]:
    """Join steps into a list that runs in order. An agent, a tool or a team stands for the step that runs it."""
    found: list[Step] = []
    for step in steps:
        if isinstance(step, list | tuple):
            found += chain(*step)
        elif isinstance(step, Agent):
            found.append(ask(step))
        elif isinstance(step, Team):
            found.append(subteam(step))
        else:
            found.append(call(step) if callable(step) else step)  # type: ignore[arg-type]
    return found


@_with_other_keys
def ask(
    agent: Agent[Output] | str,
    *,
    requires: Sequence[Callable[..., Any] | str] | None = None,
    from_: AgentOrName | None = None,
    action: str | None = None,
    urgent: str | bool | None = None,
    validator: AgentOrName | None = None,
    review: Keys | None = None,
    id: str | None = None,
    when: str | None = None,
    input: Any = None,
) -> Part[Output]:
    """Build an `agent` step, in which an agent takes one turn.

    `requires` lists tools that must have run before its answer counts. `validator` is an agent that has to pass the
    answer.

    Every step also takes `id`, the name of its result; `when`, an expression that skips the step if false; and
    `input`, a template that replaces the previous step's result.
    """
    return Part(locals())


@_with_other_keys
def call(
    tool: Callable[..., Any] | str,
    *,
    undo: Callable[..., Any] | str | None = None,
    id: str | None = None,
    when: str | None = None,
    input: Any = None,
) -> Part:
    """Build a `tool` step, which calls a tool with no model. `undo` is the tool that reverses it if the work fails."""
    return Part(locals())


@_with_other_keys
def code(
    function: Callable[..., Awaitable[Output]] | str,
    *,
    agents: Agents | None = None,
    tools: Grants | None = None,
    llm: str | Keys | None = None,
    budget: Keys | None = None,
    retries: int | None = None,
    timeout: Duration | None = None,
    idle_timeout: Duration | None = None,
    max_calls: int | None = None,
    id: str | None = None,
    when: str | None = None,
    input: Any = None,
) -> Part[Output]:
    """Build a `run` step, which runs an async function of `(context, input)`.

    Through its `Context`, the function may ask the `agents`, call the `tools` and use the model `llm`. `timeout`
    and `retries` apply to each model request. `idle_timeout` limits how long it may run without using `context`,
    and `max_calls` how often it may use it.
    """
    return Part(locals(), function="run")


@_with_other_keys
def subteam(
    team: Team[Output] | str, *, id: str | None = None, when: str | None = None, input: Any = None
) -> Part[Output]:
    """Build a `team` step, which runs another team as a child task. It can also be one of a supervisor's workers."""
    return Part(locals())


@_with_other_keys
def parallel(
    *branches: Steps,
    tolerate: int | None = None,
    id: str | None = None,
    when: str | None = None,
    input: Any = None,
) -> Part:
    """Build a `parallel` step, which runs branches at once. `tolerate` is how many of them may fail.

    A single list argument is taken as the list of branches.
    """
    if len(branches) == 1 and isinstance(branches[0], list | tuple):
        branches = tuple(branches[0])
    return Part(locals() | {"branches": [chain(branch) for branch in branches]}, branches="parallel")


@_with_other_keys
def switch(
    *cases: tuple[str, Steps],
    otherwise: Steps | None = None,
    id: str | None = None,
    when: str | None = None,
    input: Any = None,
) -> Part:
    """Build a `switch` step from `(condition, steps)` pairs. The first true case runs, or else `otherwise`."""
    listed: list[Any] = [{"when": condition, "then": chain(steps)} for condition, steps in cases]
    listed += [{"else": chain(otherwise)}] if otherwise else []
    return Part({"switch": listed, "id": id, "when": when, "input": input})


@_with_other_keys
def for_each(
    items: Any,
    *do: Steps,
    concurrency: int | None = None,
    tolerate: int | None = None,
    id: str | None = None,
    when: str | None = None,
    input: Any = None,
) -> Part:
    """Build a `for_each` step, which runs the steps `do` for each `item` of the list that `items` gives.

    `concurrency` is how many items run at once, and `tolerate` how many may fail.
    """
    return Part(locals() | {"do": chain(*do)}, items="for_each")


@_with_other_keys
def repeat(
    *steps: Steps,
    until: str,
    max: int,
    on_max: Literal["fail", "continue"] | None = None,
    id: str | None = None,
    when: str | None = None,
    input: Any = None,
) -> Part:
    """Build a `repeat` step, which runs steps in a loop until the expression `until` is true.

    After `max` rounds it fails, or with `on_max="continue"`, gives the last round's result and a warning.
    """
    return Part(locals() | {"steps": chain(*steps)}, steps="repeat")


@_with_other_keys
def approval(
    question: str,
    *,
    approvers: str | Sequence[Names] | None = None,
    notify: str | Keys | Sequence[str | Keys] | None = None,
    timeout: Duration | None = None,
    summarizer: AgentOrName | None = None,
    id: str | None = None,
    when: str | None = None,
    input: Any = None,
) -> Part:
    """Build an `approval` step, which waits for a person to approve. `question` is a template for what they are asked.

    `approvers`, `notify`, `timeout` and `summarizer` override the team's `holds`.
    """
    return Part(locals(), question="approval")


@_with_other_keys
def fail(message: str, *, id: str | None = None, when: str | None = None, input: Any = None) -> Part:
    """Build a `fail` step, which ends the task as `flow_failed`. `message` is a template for the reason."""
    return Part(locals(), message="fail")


@_with_other_keys
def supervisor(
    agent: Agent[Output] | str,
    workers: Sequence[Part | str],
    *,
    max_subtasks: int | None = None,
    max_replans: int | None = None,
    tolerate: int | None = None,
    validator: AgentOrName | None = None,
    review: Keys | None = None,
    id: str | None = None,
    when: str | None = None,
    input: Any = None,
) -> Part[Output]:
    """Build a `supervisor` step, in which `agent` plans subtasks for the `workers` and merges their results.

    A worker is an agent or a team. `tolerate` is how many subtasks may fail.
    """
    workers = [subteam(worker) if isinstance(worker, Team) else worker for worker in as_list(workers)]
    return Part(locals(), agent="supervisor")


@_with_other_keys
def handoff(
    *peers: AgentOrName,
    max_exchanges: int | None = None,
    max_per_pair: int | None = None,
    id: str | None = None,
    when: str | None = None,
    input: Any = None,
) -> Part:
    """Build a `handoff` step, in which agents may pass the task to each other. The first one starts.

    `max_exchanges` limits the handoffs in all, and `max_per_pair` those between the same two agents.
    """
    return Part(locals(), peers="handoff")


@_with_other_keys
def publish(
    topic: str,
    *,
    kind: str | None = None,
    context: Names | None = None,
    deadline: Duration | None = None,
    key: str | None = None,
    id: str | None = None,
    when: str | None = None,
    input: Any = None,
) -> Part:
    """Build a `publish` step, which sends its input as a message on a topic.

    `key` is an expression that makes the message a signal for the tasks that wait for this topic and key.
    """
    return Part(locals(), topic="publish")


@_with_other_keys
def wait_for(
    signal: str,
    *,
    schema: Schema | None = None,
    key: str | None = None,
    timeout: Duration | None = None,
    on_timeout: Literal["fail", "continue"] | None = None,
    id: str | None = None,
    when: str | None = None,
    input: Any = None,
) -> Part:
    """Build a `wait_for` step, which waits for a signal. The signal's data, of the shape `schema`, is its result.

    After `timeout` it fails, or with `on_timeout="continue"`, gives `none`. With a `key`, a published message that
    has this key, and the signal's name as its topic, also reaches the step.
    """
    return Part(locals(), signal="wait_for")


@_with_other_keys
def sleep(
    duration: Duration | None = None,
    *,
    until: str | None = None,
    id: str | None = None,
    when: str | None = None,
    input: Any = None,
) -> Part:
    """Build a `sleep` step, which waits for a duration such as `"3d"`, or `until` a time in ISO 8601."""
    if (duration is None) == (until is None):
        raise TypeError("give `sleep` either a duration or `until`")
    return Part(
        {"sleep": duration if until is None else {"until": until}, "id": id, "when": when, "input": input}
    )


@_with_other_keys
def grant(
    tool: Callable[..., Any] | str,
    *,
    bind: Keys | None = None,
    approval: str | bool | None = None,
    undo: Callable[..., Any] | str | None = None,
    max: Duration | None = None,
) -> Part:
    """Grant a tool with conditions, as an item of `tools`.

    `bind` maps arguments to expressions that the engine computes, so the model cannot set them. `approval` is True,
    or an expression that says which calls a person has to approve. `undo` is the tool that reverses a call if the
    work fails. `max` limits one wait of `task.sleep` or `task.wait_for`.
    """
    return Part(locals())


def as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]
